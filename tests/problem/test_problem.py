import copy
import subprocess
import sys
import warnings
from dataclasses import replace

import dill
import numpy as np
import pytest
import torch
from scipy import stats
from simple import Y_ERR, X, Y, comparison, exact, line, normal, problem

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf


def test_importing_the_core_is_light():
    heavy = "{'lightning', 'gpytorch', 'matplotlib', 'arviz'}"
    core = set(tc.__all__) - {"Emulator", "LightningFit", "plot"}
    code = f"import sys; from torchcal import {', '.join(core)}; print(*sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_kinds_and_shapes_in_are_kinds_and_shapes_out():
    p = problem()
    assert (p.names, p.ndim) == (["m", "b"], 2)
    assert p.chi2([1.9, 0.2]) == pytest.approx((((Y - 1.9 * X - 0.2) / Y_ERR) ** 2).sum(), rel=1e-14)
    assert type(p.log_posterior(np.ones(2))) is float
    assert p.log_posterior(np.ones((3, 4, 2))).shape == (3, 4)
    assert p.log_posterior(np.ones((0, 2))).shape == (0,)
    theta = torch.ones(3, 2, dtype=torch.float64)
    torch.testing.assert_close(torch.func.vmap(p.log_posterior)(theta), p.log_posterior(theta))


def test_a_problem_says_what_was_declared():
    params = [tc.Parameter("m", stats.uniform(1, 5)), tc.Parameter("b", stats.lognorm(1, scale=2))]
    model = tc.Model(lambda x, m, b: m * x + b, params)
    first, second = comparison(model=model, space=tf.log, label="run 1"), comparison(model=model, norm_err=0.1)
    constraint = tc.Constraint([first, second], T.offset(magnitude=0.2, on=first), weight=0.5)
    assert str(tc.Problem(constraint.masked_where(lambda x: x > 1))).splitlines()[:9] == [
        "Problem with 2 unknowns",
        "  m ~ uniform from 1 to 6",
        "  b ~ lognorm(1, scale=2)",
        "Constraint 0: 6 of 8 points, likelihood Gaussian(), weight 0.5",
        "  compares 'run 1' with <lambda>(m, b), in the space log",
        "  compares 4 points with <lambda>(m, b)",
        "  error    y_err",
        "  error    offset(magnitude=0.2) on run 1",
        "  leaves out the norm_err or offset_err of 4 points, which comparison.reported_terms() would add",
    ]


def test_reported_systematics_count_in_a_bare_comparison_and_in_a_constraint_when_asked():
    comp = comparison(norm_err=0.05, offset_err=0.02)
    ym = 0.2 + 1.9 * X
    sigma = np.diag(Y_ERR**2) + 0.02**2 + 0.05**2 * np.outer(ym, ym)
    assert [term.name for term in comp.reported_terms()] == ["offset", "normalization"]
    assert problem(comp, *comp.reported_terms()).log_likelihood([1.9, 0.2]) == pytest.approx(
        stats.multivariate_normal(ym, sigma).logpdf(Y)
    )
    np.testing.assert_allclose(tc.Problem(comp).covariance([1.9, 0.2]), sigma)
    np.testing.assert_allclose(problem(comp).covariance([1.9, 0.2]), np.diag(Y_ERR**2))


@pytest.mark.parametrize("count", [1, 2])
def test_a_huge_mode_loses_no_precision(count):
    # Directions of unbounded variance are simply projected out.
    basis = np.column_stack([np.ones(4), X])[:, :count]
    p = problem(comparison(), *(tc.Term(1e8 * v, kind="mode") for v in basis.T))
    expected = np.linalg.lstsq(basis / Y_ERR[:, None], (Y - 30 * X - 1000) / Y_ERR)[1][0]
    assert p.chi2([30.0, 1000.0]) == pytest.approx(expected, rel=1e-9)


def test_a_point_covered_by_a_mode_alone():
    errors, size = np.array([0.0, 0.1, 0.2, 0.3]), normal("size", -1, 1)
    p = problem(comparison(y_err=errors), T.offset(size))
    assert p.log_likelihood([2, 0, -1]) == pytest.approx(
        stats.multivariate_normal(2 * X, np.diag(errors**2) + np.exp(-2)).logpdf(Y)
    )


def test_sums_products_and_transforms():
    f, g, rho = line(), tc.Model(lambda x, c: c * x**2, [normal("c")]), normal("rho")
    for model, expected in [
        ((f + g) | tf.scale(rho), lambda m, b, c, rho: (m * X + b + c * X**2) * np.exp(rho)),
        ((f | tf.scale(rho, log=False)) * g, lambda m, b, rho, c: (m * X + b) * rho * c * X**2),
        (f + (f | torch.sin), lambda m, b: m * X + b + np.sin(m * X + b)),
    ]:
        p = problem(comparison(model=model))
        theta = p.sample_prior(1, seed=0)[0]
        np.testing.assert_allclose(p.predict(theta)[0], expected(**dict(zip(p.names, theta, strict=True))))
        np.testing.assert_allclose(model(X, *theta), expected(*theta))


def test_like_calls_are_stacked_and_meta_is_data():
    calls = []

    def power(x, a, meta):
        calls.append(1)
        return a * meta["E"] * x / x.max()

    model = tc.Model(power, [normal("a")])
    comps = [
        comparison(model=model | tf.scale(normal(f"rho{i}")), meta={"E": i + 1.0, "id": str(i)}) for i in range(20)
    ]
    p = tc.Problem([tc.Constraint([c], [T.noise(normal(f"s{i}"))]) for i, c in enumerate(comps)])
    calls.clear()
    prediction = p.predict(np.ones((7, p.ndim)))
    assert len(calls) == 1
    assert "3 Python call(s)" in repr(p)
    np.testing.assert_allclose(prediction[4][0], 5 * X / 4 * np.e)


@pytest.mark.parametrize(("pointwise", "expected_calls"), [(False, 3), (True, 1)])
def test_ragged_grids_join_only_if_pointwise(pointwise, expected_calls):
    model = tc.Model(lambda x, a: a * x, [normal("a")], pointwise=pointwise)
    p = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(X[:n], Y[:n], 1), model) for n in (2, 3, 4)])])
    assert f"{expected_calls} Python call(s)" in repr(p)
    np.testing.assert_allclose(p.predict([2.0])[0], 2 * np.r_[X[:2], X[:3], X])


def test_functions_of_the_data_run_once_and_may_use_numpy():
    calls = []

    def basis(c):
        value = c.x - np.mean(c.x)
        calls.append(1)
        return value

    p = problem(comparison(), T.systematic(normal("s"), basis))
    np.testing.assert_allclose(p.covariance([0, 0, 0]), np.diag(Y_ERR**2) + np.outer(X - 2.5, X - 2.5))
    assert len(calls) == 1


def test_log_space():
    comp = comparison(space=tf.log)
    p = problem(comp)
    np.testing.assert_allclose(comp.y_err, Y_ERR / Y)
    assert p.log_jacobian() == pytest.approx(-np.log(Y).sum())
    assert (p.log_likelihood([-1, 0]), p.chi2([-1, 0])) == (-np.inf, np.inf)


def test_masked_points_may_lie_outside_the_space():
    comp = comparison(y=[-1.0, 3.9, 6.2, 7.8], space=tf.log)
    p = tc.Problem([tc.Constraint([comp], [T.model_error(normal("s"))]).masked_where(lambda x: x > 1)])
    theta = torch.tensor([3.0, -4.0, 0.0], dtype=torch.float64, requires_grad=True)  # predicts -1 at the masked point
    expected = stats.norm(np.log(3 * X[1:] - 4), np.hypot(1, Y_ERR[1:] / Y[1:])).logpdf(np.log(Y[1:])).sum()
    assert p.log_likelihood(theta).item() == pytest.approx(expected)
    assert torch.autograd.gradcheck(p.log_likelihood, theta)


class Root(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x, a):
        return self.weight * (a * x).sqrt()


def test_an_invalid_row_spares_the_other_rows_and_shared_weights():
    network = Root()
    p = problem(comparison(model=tc.Model(network, [normal("a")])))
    theta = torch.tensor([[-1.0], [4.0]], dtype=torch.float64, requires_grad=True)
    values = p.log_posterior(theta)
    assert values[0] == -np.inf
    with_bad_row = torch.autograd.grad(values[1], (theta, network.weight))
    alone = torch.autograd.grad(p.log_posterior(theta[1]), (theta, network.weight))
    torch.testing.assert_close(with_bad_row, alone)
    assert any(weight is network.weight for weight in p.parameters())


def test_the_model_is_not_called_where_the_prior_is_zero():
    seen = []
    record = tc.batched(lambda a: seen.append(a.min().item()) or a)
    p = problem(comparison(model=tc.Model(lambda x, a: record(a) * x, [tc.Parameter("a", bounds=(0, 3))])))
    seen.clear()
    assert np.isfinite(p.log_posterior([[-1.0], [2.0], [np.nan]])).tolist() == [False, True, False]
    assert seen == [2.0]


def test_an_optimiser_finds_the_mode_and_cannot_leave_the_bounds():
    def optimised(p):
        optimiser = torch.optim.LBFGS(p.parameters(), max_iter=200, line_search_fn="strong_wolfe")
        optimiser.step(lambda: (optimiser.zero_grad(), loss := p(), loss.backward())[1])
        return [parameter.value.item() for parameter in p.params]

    np.testing.assert_allclose(optimised(problem()), exact()[0], atol=1e-5)
    (slope,) = optimised(problem(comparison(model=tc.Model(lambda x, m: m * x, [tc.Parameter("m", bounds=(0, 1))]))))
    assert 0.999 < slope <= 1


def test_terms_work_alone():
    comp, size = comparison(), normal("size", value=-2.0)
    mode = T.normalization(size)(comp.context(2.0, 0.0))
    np.testing.assert_allclose(mode.detach(), np.exp(-2) * 2 * X)
    assert torch.autograd.grad(mode.sum(), size.raw)[0] > 0


def test_copies_keep_sharing_and_values():
    size = normal("size")
    comp = comparison(space=tf.log)
    p = problem(comp, T.noise(size), T.offset(size, on=comp))
    expected = p.log_posterior([2, 0, -1])
    for clone in (copy.deepcopy(p), dill.loads(dill.dumps(p, recurse=True))):
        assert clone.log_posterior([2, 0, -1]) == expected
        first, second = clone.constraints[0].terms
        assert first.params[0] is second.params[0] is clone.params[2] is not size
        clone.params[2].assign(1.5)
    p.load_state_dict(clone.state_dict())
    assert size.value.item() == pytest.approx(1.5)
    assert p.log_posterior([2, 0, -1]) == expected


def test_moving_one_problem_leaves_another_alone():
    comp = comparison()
    constraint = tc.Constraint([comp], [tc.Term(0.1 * np.eye(4) + 0.01)])
    moved, other = tc.Problem([constraint]), tc.Problem([constraint])
    expected = other.log_posterior([2, 0.1])
    assert moved.float().log_posterior(torch.tensor([2, 0.1])).dtype == torch.float32
    assert moved.log_posterior([2, 0.1]) == pytest.approx(expected, rel=1e-5)
    assert other.log_posterior([2, 0.1]) == tc.Problem([constraint]).log_posterior([2, 0.1]) == expected


def test_replace_shares_the_parts():
    constraint = tc.Constraint([comparison()], [T.noise(normal("s"))]).masked_where(lambda x: x < 4)
    half = replace(constraint, weight=0.5)
    assert half.terms[0] is constraint.terms[0]
    assert tc.Problem([half]).log_likelihood([2, 0, 0]) == tc.Problem([constraint]).log_likelihood([2, 0, 0]) / 2
    np.testing.assert_array_equal(replace(constraint.comparisons[0].data, y=Y + 1).y, Y + 1)


def test_large_batches_are_chunked():
    p = problem(comparison(), T.noise(normal("s")))
    theta = p.sample_prior(11, seed=0)
    expected = p.log_likelihood(theta)
    p.density.chunk_rows = 3
    np.testing.assert_allclose(p.log_likelihood(theta), expected)


def test_a_copied_network_is_not_taken_for_its_original():
    first = comparison(model=tc.Model(Root(), [normal("a")]))
    second = copy.deepcopy(first, {id(first.params[0]): first.params[0]})
    second.model.fn.weight.data *= 2
    np.testing.assert_allclose(
        tc.Problem([tc.Constraint([first, second])]).predict([1.0])[0], np.r_[X**0.5, 2 * X**0.5]
    )


def test_an_operator_that_vmap_cannot_batch_brings_no_warning():
    with pytest.warns(UserWarning, match="performance drop"):
        torch.vmap(torch.special.log_ndtr)(torch.ones(2))
    model = tc.Model(lambda x, a: torch.special.log_ndtr(a * x), [normal("a")]) | torch.special.log_ndtr
    expected = stats.norm.logcdf(stats.norm.logcdf(np.outer([1, 2], X)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        np.testing.assert_allclose(problem(comparison(model=model)).predict([[1.0], [2.0]])[0], expected)
        np.testing.assert_allclose(model(X, np.array([1.0, 2.0])), expected)
        assert warnings.filters == filters
    assert not caught


def test_a_transform_with_an_if_can_be_called_on_its_own():
    gain = tf.Transform(lambda y, g: g * y if g > 0 else 0 * y, [normal("g")])
    np.testing.assert_array_equal((line() | gain)([1.0, 2.0], 1.0, 0.0, np.array([3.0, -1.0])), [[3, 6], [0, 0]])

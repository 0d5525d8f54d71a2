import copy
import math

import dill
import numpy as np
import pytest
import torch
from scipy import stats

import torchcal as tc
from torchcal.reactions import ChapelHill89, ElasticXS, KoningDelaroche, Reaction, WhiteheadLimHolt, potentials
from torchcal.reactions.observables import equations, stacking
from torchcal.reactions.solvers import radial as solver

SYSTEMS = [((40, 20), 14.0), ((40, 20), 26.0), ((58, 28), 17.0), ((90, 40), 20.0)]


def plain(w, V, W):
    R = 1.2 * w.reaction.target.A ** (1 / 3)
    return (V - 0.3 * w.kinematics.Elab, R, 0.65, 1.0, R, 0.65, W, R, 0.55), (6.0, 0.9 * R, 0.6)


def with_math(w, V, W):
    return plain(w, V, W * math.exp(-w.kinematics.Elab / 100))


def with_a_lookup(w, V, W):
    """On a workspace of tensors this would not fail, but silently take the default."""
    return plain(w, V + {40: 3.0}.get(w.reaction.target.A, 0.0), W)


def comparisons(arguments, projectile=(1, 0), systems=SYSTEMS, **options):
    params, found = [tc.Parameter("V", stats.norm(52, 1)), tc.Parameter("W", stats.norm(7, 0.5))], []
    quantities = ("dXS/dRuth", "Ay") if projectile[1] else ("dXS/dA", "Ay", "sigma_total")
    for i, (target, Elab) in enumerate(systems):
        for j, quantity in enumerate(quantities):
            x = [Elab] if quantity.startswith("sigma") else np.linspace(0.2, 2.9, 5 + 11 * i + j)
            data = tc.Dataset(x, np.ones(len(x)), 1.0, meta={"reaction": Reaction(target, projectile), "Elab": Elab})
            model = ElasticXS(quantity, potentials.central, potentials.spin_orbit, arguments, params, **options)
            found.append(tc.Comparison(data, model))
    return found


def assert_agree(problem, found, tolerance):
    theta = torch.tensor([[52.0, 7.0], [51.0, 7.5], [53.0, 6.4]], dtype=torch.float64, requires_grad=True)
    together = problem.predict(theta)[0]
    alone = torch.cat([c.predictor(*theta.T) for c in found], 1)
    scale = torch.cat(
        [torch.ones(3, len(c)) if c.model.quantity == "Ay" else c.predictor(*theta.detach().T) for c in found], 1
    )
    assert ((together - alone) / scale).abs().max() < tolerance
    first, second = (torch.autograd.grad((ym / scale).sum(), theta)[0] for ym in (together, alone))
    torch.testing.assert_close(first, second, rtol=0, atol=20 * tolerance * float(second.abs().max()))


@pytest.mark.parametrize(("arguments", "python_calls"), [(plain, 1), (with_math, 4), (with_a_lookup, 4)])
def test_one_solver_call_serves_all(monkeypatch, arguments, python_calls):
    found = comparisons(arguments)
    problem, shapes = tc.Problem([tc.Constraint(found)]), []
    assert_agree(problem, found, 2e-3)

    def counted(central, *rest, solve=solver.radial_ratio):
        shapes.append(central.shape[:-1])
        return solve(central, *rest)

    for module in (solver, equations):
        monkeypatch.setattr(module, "radial_ratio", counted)
    problem.log_likelihood(problem.sample_prior(5, 0))
    assert shapes == [(len(SYSTEMS), 5)]  # three quantities to a solve
    assert sum(getattr(m, "call_count", 0) for m in problem.density.predictions.models.modules()) == python_calls


def with_every_argument(w, V, W):
    return (V, 5.0, 0.65, 2.0, 5.3, 0.7, W, 5.2, 0.55, 0.3 * W), (6.0, 4.4, 0.6, -0.1 * W, 4.0, V / 100)


def with_a_complex_depth(w, V, W):
    return plain(w, V, W)[0], (6 - 0.1j * W, 4.4, 0.6)


@pytest.mark.parametrize("arguments", [plain, with_every_argument, with_a_complex_depth])
def test_given_grids_are_kept_exactly(arguments):
    found = comparisons(arguments, (1, 1), step=0.1, matching_radius=18.0, lmax=25)
    assert_agree(tc.Problem([tc.Constraint(found)]), found, 1e-9)


@pytest.mark.parametrize(
    ("form", "free"),
    [(KoningDelaroche, ["v1_0", "rc_0"]), (ChapelHill89, ["Ws0", "rw"]), (WhiteheadLimHolt, ["rv0_p", "us0_p"])],
)
def test_a_published_form_is_one_program_with_two_derivatives(form, free):
    params = form.form.parameters(free)
    model = form("dXS/dRuth", params, step=0.1, matching_radius=22.0, lmax=25)
    metas = [{"reaction": Reaction(target, (1, 1)), "Elab": E} for target, E in (((58, 28), 25.0), ((120, 50), 16.0))]
    found = [tc.Comparison(tc.Dataset([0.5, 1.5], [1.0, 1.0], 1.0, meta=meta), model) for meta in metas]
    problem = copy.deepcopy(tc.Problem([tc.Constraint(found)]))
    assert not any(getattr(module, "fallbacks", ()) for module in problem.modules())

    def together(theta):
        return problem.predict(theta)[0].sum()

    def alone(theta):
        return sum(c.predictor(*theta).sum() for c in found)

    theta = 1.01 * torch.stack([p.value.detach() for p in params])
    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        torch.testing.assert_close(derivative(together, theta), derivative(alone, theta))


def test_unlike_sizes_projectiles_and_parameters(monkeypatch):
    monkeypatch.setattr(stacking, "_USUAL_CALL_COST", 1000)
    systems = [((40, 20), 12.0), ((208, 82), 65.0), ((44, 20), 12.0)]
    found = comparisons(plain, (1, 1), systems)
    params = found[0].params
    for c in comparisons(plain, (1, 0), systems[:1]):
        model = ElasticXS(c.model.quantity, potentials.central, None, lambda w, W, V: plain(w, V, W), params[::-1])
        found.insert(1, tc.Comparison(c.data, model))
    problem = tc.Problem([tc.Constraint(found)])
    alone = np.concatenate([c.predictor(*({"V": 52.0, "W": 7.0}[p.name] for p in c.params)) for c in found])
    np.testing.assert_allclose(problem.predict([52.0, 7.0])[0], alone, rtol=2e-3, atol=2e-3)
    assert problem.verify([52.0, 7.0]) == []


def test_copies_single_precision_and_bad_rows():
    problem, theta = tc.Problem([tc.Constraint(comparisons(plain, systems=SYSTEMS[:2]))]), [52.0, 7.0]
    expected = problem.log_likelihood(theta)
    assert dill.loads(dill.dumps(problem, recurse=True)).log_likelihood(theta) == expected
    assert copy.deepcopy(problem).float().log_likelihood(theta) == pytest.approx(expected, rel=1e-4)
    assert problem.log_likelihood([theta, [np.nan, 7.0]]) == pytest.approx([expected, -np.inf])

"""The recipes check each workflow's answer. These check what they do beyond that, and what they refuse."""

import numpy as np
import pytest
from scipy import stats
from simple import Y_ERR, X, Y, comparison, exact, line, normal, problem

import torchcal as tc
from torchcal import terms as T
from torchcal import workflows

DESIGN = np.column_stack([X, np.ones(4)])


def test_fits_in_one_batch_are_each_their_own_posterior():
    model, weights = line(), [1.0, 0.1, 1.0]
    first, second = problem(comparison(model=model)), problem(comparison(2 * Y, model=model))
    posteriors = tc.sample_together([first, second, second], seed=0, ess=2000, weights=weights)
    for posterior, weight, y in zip(posteriors, weights, (Y, 2 * Y, 2 * Y), strict=True):
        covariance = np.linalg.inv(weight * DESIGN.T @ (DESIGN / Y_ERR[:, None] ** 2) + np.eye(2) / 25)
        mean, sd = weight * covariance @ DESIGN.T @ (y / Y_ERR**2), np.diag(covariance) ** 0.5
        assert np.abs((posterior.samples.mean(0) - mean) / sd).max() < 5 / 2000**0.5
        assert np.abs(posterior.samples.std(0) / sd - 1).max() < 5 / 2000**0.5
    assert abs(posteriors[0].log_z - exact()[2]) < 5 * posteriors[0].log_z_err


def test_leaving_out_keeps_masked_points_out_and_spans_constraints():
    model = line()
    first, second = comparison(model=model), comparison([2.0, 4.1, 5.9, 99.0], model=model)
    p = tc.Problem([tc.Constraint([first]), tc.Constraint([second]).masked_where(lambda x: x < 4)])
    design, y, errors = np.vstack([DESIGN, DESIGN[:3]]), np.r_[Y, 2.0, 4.1, 5.9], np.r_[Y_ERR, Y_ERR[:3]]
    together = stats.multivariate_normal(cov=25 * design @ design.T + np.diag(errors**2)).logpdf(y)
    case = workflows.leave_one_experiment_out(p, seed=0)[1]
    assert case.y.tolist() == [2.0, 4.1, 5.9]
    assert abs(case.log_score - (together - exact()[2])) < 5 * case.log_score_error < 0.2


def test_calibration_catches_a_sampler_that_ignores_the_data():
    result = workflows.simulation_based_calibration(
        problem(), 40, sampler=lambda p, seed: p.sample_prior(63, seed), seed=0
    )
    assert result.p_values[:2].min() > 1e-3
    assert not result.passed


def test_simulated_data_keep_their_errors_in_log_space():
    comp = comparison(space=tc.transforms.log)
    simulated = workflows.calibration.simulated(
        problem(comp, T.noise(normal("s"), on=comp.data)), np.array([3, 1, -9.0]), 0
    )
    new = simulated.constraints[0].comparisons[0]
    np.testing.assert_allclose(new.y_err, Y_ERR / Y)
    np.testing.assert_allclose(new.data.y, 3 * X + 1, rtol=5 * (Y_ERR / Y).max())


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
def test_an_evidence_that_the_budget_cut_short_is_marked():
    table = workflows.evidence_table({"a": problem()}, seed=0, max_seconds=1e-9)
    assert not table.converged and repr(table).endswith("NOT CONVERGED")


REFUSED = {
    "do not score the same data": lambda: workflows.evidence_table(
        {"a": problem(), "b": problem(comparison(1000 * Y))}
    ),
    "same points, units, masks and weights": lambda: workflows.evidence_table(
        {"a": problem(), "b": problem(weight=0.5)}
    ),
    "Chi2 is not a normalised": lambda: workflows.evidence_table({"a": problem(likelihood=tc.Chi2())}),
    "not a Problem": lambda: workflows.evidence_table({"a": lambda: None}),
    "at least two comparisons": lambda: workflows.leave_one_experiment_out(problem()),
    "share some Parameter": lambda: workflows.cut_posterior(problem(), problem()),
    "depends on the measured y": lambda: workflows.simulation_based_calibration(
        problem(None, T.model_error(normal("s", -1, 0.1)))
    ),
    "permutation": lambda: workflows.safe_bayes(problem(), orderings=[[0, 0, 1, 2]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tc.InputError, match=message):
        REFUSED[message]()

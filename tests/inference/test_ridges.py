"""Thin curved ridges and funnels: the survey of what the chains would miss, and the handover to trajectories."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import ridges
import torch
from scipy import special, stats
from simple import comparison, normal, problem

import torchcal as tc
from torchcal.inference import checkpoint, runner, strategy
from torchcal.inference.convergence import Mixing, Run
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered import sampler as tempered
from torchcal.inference.tempered.mixture import Mixture
from torchcal.inference.tempered.outskirts import Survey
from torchcal.inference.tempered.phases import Surveying

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]


def assert_exact(ridge, posterior, ess=4000):
    assert posterior.converged
    assert np.abs(ridge.pulls(posterior, ess)).max() < 4.5
    assert abs(posterior.log_z - ridge.log_z) < 4.5 * posterior.log_z_err


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "ridge",
    [lambda: ridges.non_centred(4, 0.01), lambda: ridges.parabola(0.002), lambda: ridges.product(0.001)],
    ids=["funnel", "parabola", "product"],
)
def test_the_ends_of_a_ridge_have_their_mass(ridge, seed):
    ridge = ridge()
    assert_exact(ridge, tc.sample(ridge.problem, seed=seed))


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_black_box_on_a_ridge_is_right_or_says_that_it_is_not(seed):
    ridge = ridges.non_centred(3, 0.01, box=True)
    posterior = tc.sample(ridge.problem, seed=seed, progress=False)
    assert not posterior.converged or np.abs(ridge.pulls(posterior)).max() < 4.5


def test_mass_that_cannot_be_covered_fails_the_verdict(monkeypatch):
    monkeypatch.setattr(tempered, "SCHEDULE", replace(tempered.SCHEDULE, most_covers=0, most_catch_ups=0))
    with pytest.warns(tc.ConvergenceWarning, match="The tails of (spread|unit...) go on beyond the chains' reach"):
        assert not tc.sample(ridges.non_centred(6, 0.003).problem, "tempered", seed=0).converged


def test_a_survey_measures_the_mass_where_a_mixture_is_too_thin():
    """The posterior is a unit normal in the plane, and the mixture a t distribution that is too narrow for it."""

    def model():
        pyro.sample("z", pyro.distributions.Normal(torch.zeros(2, dtype=torch.float64), 1).to_event(1))

    sampler = tempered.Tempered(FitBatch([Target(PyroSubject(model, (), {}))]), 4000, None, 0, tempered.SCHEDULE)
    phase = sampler.begin()
    while not isinstance(phase, Surveying):
        phase = sampler.step(phase)
    root = torch.tensor([[0.1, 0], [0, 1]], dtype=torch.float64)
    narrow = Mixture(root.new_zeros(2, 1), root.new_zeros(2, 1, 2), root.expand(2, 1, 2, 2))
    populations = phase.populations.guided_by(narrow)
    survey = Survey.begun(sampler.moves, populations, 512)
    for _ in range(8):
        survey = survey.swept(sampler.moves, populations)

    z = np.random.default_rng(0).normal(size=(200_000, 2))
    log_ratio = stats.norm.logpdf(z).sum(1) - stats.multivariate_t(shape=root**2, df=narrow.dof).logpdf(z)
    exact = (log_ratio > survey.level.numpy()).mean()
    assert exact > 0.05
    # So poor a mixture gives Z, by which the mass is divided, to about 5%.
    assert float(survey.mass) == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "ridge", [lambda: ridges.non_centred(14, 0.03), lambda: ridges.unknown_noise(15, 100)], ids=["funnel", "regression"]
)
def test_in_many_dimensions_trajectories_take_over_and_still_give_log_z(ridge, seed):
    ridge = ridge()
    posterior = tc.sample(ridge.problem, seed=seed)
    assert posterior.method == "hmc"
    assert_exact(ridge, posterior)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_particles_that_lag_in_a_funnel_catch_up(seed):
    ridge = ridges.unknown_noise(15, 100)
    assert_exact(ridge, tc.sample(ridge.problem, "tempered", seed=seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_in_few_dimensions_trajectories_take_over_once_covers_have_failed(seed):
    ridge = ridges.non_centred(8, 0.003)
    assert_exact(ridge, tc.sample(ridge.problem, seed=seed))


@pytest.mark.parametrize(
    ("points", "y_err", "expected"), [(4, 0.02, 2), pytest.param(14, 0.3, 1.5, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_small_mode_that_annealing_loses_is_found_again(points, y_err, expected, seed):
    """By the explorers in few dimensions, and in many by the chains that take over."""
    ridge = ridges.either_sign(points, y_err, expected)
    posterior = tc.sample(ridge.problem, seed=seed)
    assert_exact(ridge, posterior)
    share = special.softmax(ridge.log_density)[ridge.grid < 0].sum()
    assert abs((posterior["gain"] < 0).mean() - share) < 4.5 * np.sqrt(share / 4000)


@pytest.mark.parametrize("seed", SEEDS)
def test_rare_pairings_of_independent_modes_have_their_mass(seed):
    """Each unknown may be negative. The 26 modes in which several are hold 2% of the mass between them."""
    squares = np.linspace(0.8, 1.2, 5) ** 2
    model = tc.Model(lambda x, a: a**2, [normal("a", 1, 0.8, shape=5)])
    posterior = tc.sample(problem(tc.Comparison(tc.Dataset(np.arange(5), squares, 0.01), model)), seed=seed)
    grid = np.linspace(-2, 2, 40_001)
    weights = special.softmax(stats.norm.logpdf(grid, 1, 0.8) + stats.norm.logpdf(squares[:, None], grid**2, 0.01), 1)
    negative = weights[:, grid < 0].sum(1)
    several = 1 - np.prod(1 - negative) * (1 + (negative / (1 - negative)).sum())
    assert abs(((posterior["a"] < 0).sum(1) > 1).mean() - several) < 4.5 * np.sqrt(2 * several / posterior.ess)


@pytest.mark.parametrize("max_evaluations", [None, 400_000])
def test_a_second_try_has_its_own_default_budget_but_shares_a_given_one(monkeypatch, tmp_path, max_evaluations):
    monkeypatch.setattr(strategy, "first_choice", lambda target: ("hmc", "it was told to"))
    mirrored = problem(comparison(model=tc.Model(lambda x, a: a**2 * x, [normal("a")])))
    with pytest.warns(tc.ConvergenceWarning):
        first = tc.sample(mirrored, "hmc", seed=0, ess=1000).evaluations
    monkeypatch.setattr(runner, "default_budget", lambda *_: 0.9 * first)
    options = {"seed": 0, "ess": 1000, "max_evaluations": max_evaluations, "checkpoint": tmp_path / "run.pt"}
    posterior, resumed = (tc.sample(mirrored, **options) for _ in range(2))
    assert posterior.method == "tempered"
    assert first < posterior.evaluations <= (max_evaluations or 1.9 * first)
    assert resumed.evaluations == posterior.evaluations


def test_a_ridge_needs_no_derivative():
    def without_derivative(x, a, b):
        return b - a**2 + 1e-9 * torch.special.gammainc(a.exp(), b.exp())

    ridge = ridges.parabola(0.002)
    model = tc.Model(without_derivative, [normal("a", sd=1), normal("b")])
    assert_exact(ridge, tc.sample(problem(tc.Comparison(tc.Dataset([0], [0], 0.002), model)), seed=0))


def test_a_second_try_that_runs_out_of_time_gives_way_to_the_first(monkeypatch):
    run = runner.Runner.run

    def late_if_shown_other_draws(self, *args, known=None):
        if known is not None:
            self.deadline = 0
        return run(self, *args, known=known)

    monkeypatch.setattr(runner.Runner, "run", late_if_shown_other_draws)
    ridge = ridges.either_sign(14, 0.3, 1.5)
    with pytest.warns(tc.ConvergenceWarning, match="beyond the chains' reach"):
        posterior = tc.sample(ridge.problem, seed=0)
    assert "The time ran out" in posterior.notes[0]
    assert np.median(posterior["gain"]) == pytest.approx(ridge.quantiles(0.5), abs=0.1)


def independent(theta, **complaint):
    theta = theta.reshape(8, -1, 1)
    return Run(theta, np.zeros(theta.shape[:2], dtype=bool), mixing=Mixing.of(theta), **complaint)


def test_trajectories_may_add_a_tail_to_the_tempered_draws_but_not_lose_a_mode():
    rng = np.random.default_rng(0)
    whole = independent(rng.normal(size=8000))
    without_tail = stats.truncnorm(-np.inf, stats.norm.isf(0.05)).rvs(8000, random_state=rng)
    with_mode = without_tail - 6 * (rng.random(8000) < 0.1)
    complaint = {"complaints": ["The tails of x go on beyond the chains' reach."], "unreached": 0.05}
    assert strategy.confirms(independent(without_tail, **complaint), whole, 4000)
    assert not strategy.confirms(independent(with_mode, **complaint), whole, 4000)


def kept_states(monkeypatch, path, fit):
    """The fit's result, and the file as it was after each step."""
    states = []
    offer = checkpoint.Checkpoint.offer

    def keep_each(self, state):
        self.due = 0
        offer(self, state)
        states.append((self, state, path.read_bytes()))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "offer", keep_each)
        return fit(), states


def test_a_run_goes_on_from_a_survey_that_has_made_a_cover(tmp_path, monkeypatch):
    path = tmp_path / "run.pt"

    def fit():
        return tc.sample(ridges.parabola(0.002).problem, "tempered", seed=0, checkpoint=path)

    whole, states = kept_states(monkeypatch, path, fit)
    surveys = [file for _, state, file in states if isinstance(state.phase, Surveying) and state.phase.survey.covers]
    path.write_bytes(surveys[2])
    np.testing.assert_array_equal(fit().chains, whole.chains)


def test_a_run_goes_on_from_the_trajectories_that_took_over(tmp_path, monkeypatch):
    path = tmp_path / "run.pt"
    ridge = ridges.non_centred(14, 0.03)

    def fit(ess=1000):
        return tc.sample(ridge.problem, seed=0, ess=ess, checkpoint=path)

    whole, states = kept_states(monkeypatch, path, fit)
    sequels = [file for store, _, file in states if isinstance(store, checkpoint.Sequel)]
    for file in (sequels[0], sequels[-1]):
        path.write_bytes(file)
        resumed, later = kept_states(monkeypatch, path, fit)
        assert len(later) < len(sequels)
        assert resumed.summary() == whole.summary()
        np.testing.assert_array_equal(resumed.chains, whole.chains)

    longer = fit(ess=4000)
    assert_exact(ridge, longer)
    np.testing.assert_array_equal(longer.chains[:, : whole.chains.shape[1]], whole.chains)


def test_mass_that_a_short_run_tolerates_is_surveyed_again_for_a_longer_one(tmp_path, monkeypatch):
    path = tmp_path / "run.pt"
    ridge = ridges.non_centred(4, 0.01)
    assert tc.sample(ridge.problem, seed=0, ess=100, checkpoint=path).method == "tempered"
    longer, states = kept_states(monkeypatch, path, lambda: tc.sample(ridge.problem, ess=8000, checkpoint=path))
    assert isinstance(states[0][1].phase, Surveying)
    assert_exact(ridge, longer, 8000)


def test_a_batch_of_mixtures_that_is_fitted_in_chunks_keeps_its_order():
    generator = torch.Generator().manual_seed(0)
    centres = 100 * torch.arange(7.0, dtype=torch.float64)[:, None, None]
    z = centres + torch.randn(7, 4096, 12, generator=generator, dtype=torch.float64)
    mixture = Mixture.fit(z, torch.ones_like(z[..., 0]), 20, generator, iterations=2)
    assert (mixture.mean - centres).abs().max() < 5
    assert mixture.log_prob(z).mean(1).tolist() == pytest.approx([-12 * stats.norm.entropy()] * 7, abs=1)


def test_a_mixture_has_the_density_of_its_t_distributions():
    rng = np.random.default_rng(0)
    log_weight = np.log(rng.dirichlet(np.ones(5)))
    mean = 3 * rng.normal(size=(5, 3))
    root = np.tril(rng.normal(size=(5, 3, 3)), -1) + np.eye(3) * rng.lognormal(size=(5, 1, 3))
    mixture = Mixture(*(torch.tensor(part)[None] for part in (log_weight, mean, root)))
    z = mixture.sample(20_000, torch.Generator().manual_seed(0))
    parts = [stats.multivariate_t(m, r @ r.T, df=7).logpdf(z[0]) for m, r in zip(mean, root, strict=True)]
    np.testing.assert_allclose(mixture.log_prob(z)[0], special.logsumexp(log_weight[:, None] + parts, 0), rtol=1e-10)

    scales = np.linalg.norm(root[:, 2], axis=1)
    assert (
        stats.kstest(z[0, :, 2], lambda x: stats.t(7, mean[:, 2], scales).cdf(x[:, None]) @ np.exp(log_weight))[1]
        > 1e-4
    )

"""Many parameters: the choice of method, the learned centring, the low-rank metric and the step."""

import itertools
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from simple import comparison, normal, problem

import torchcal as tc
from torchcal.inference.checkpoint import Checkpoint
from torchcal.inference.hamiltonian.adaptation import Ensemble
from torchcal.inference.hamiltonian.lengthening import Batch, Drawn, begun, lengthen
from torchcal.inference.hamiltonian.metric import low_rank
from torchcal.inference.request import Request
from torchcal.parameters.centring import Centring, Frames

GROUPS = 30
ERRORS = np.geomspace(0.05, 3, GROUPS)  # so that some groups want each form
Y = 0.7 * ERRORS * np.random.default_rng(0).normal(size=GROUPS)  # which leaves the funnel's neck open


def exact(y=Y, errors=ERRORS):
    """A grid of τ, its posterior weights with the effects and their mean integrated out, and log Z."""
    tau = np.linspace(0, 1, 2001)[1:] - 0.00025
    log_density = [stats.multivariate_normal(cov=1 + np.diag(errors**2 + t**2)).logpdf(y) for t in tau]
    log_density += stats.halfnorm.logpdf(tau)
    return tau, special.softmax(log_density), special.logsumexp(log_density) + np.log(0.0005)


def as_problem():
    mu, tau = normal("mu", sd=1), tc.Parameter("tau", stats.halfnorm())
    a = tc.Parameter("a", lambda mu, tau: dist.Normal(mu, tau), given=[mu, tau], shape=GROUPS)
    return problem(tc.Comparison(tc.Dataset(np.arange(GROUPS), Y, ERRORS), tc.Model(lambda x, a: a, [a])))


def as_pyro_model():
    def model():
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("tau", dist.HalfNormal(1.0))
        with pyro.plate("groups", GROUPS):
            pyro.sample(
                "y", dist.Normal(pyro.sample("a", dist.Normal(mu, tau)), torch.tensor(ERRORS)), obs=torch.tensor(Y)
            )

    return model


def non_centred_by_hand(y, errors):
    params = [normal("mu", sd=1), tc.Parameter("tau", stats.halfnorm()), normal("raw", sd=1, shape=GROUPS)]
    model = tc.Model(lambda x, mu, tau, raw: mu + tau * raw, params)
    return problem(tc.Comparison(tc.Dataset(np.arange(GROUPS), y, errors), model))


@pytest.mark.slow
@pytest.mark.parametrize(("y", "errors"), [(Y, ERRORS), (0.5 * Y / ERRORS, np.full(GROUPS, 0.03))])
def test_the_form_that_is_non_centred_by_hand_has_the_same_answer_for_weak_data_and_for_strong(y, errors):
    posterior = tc.sample(non_centred_by_hand(y, errors), seed=0)
    tau, weights, _ = exact(y, errors)
    for level in (0.02, 0.1, 0.5, 0.9):
        share = np.mean(posterior["tau"] < np.interp(level, weights.cumsum(), tau + 0.00025))
        assert abs(share - level) < 4.5 * (level * (1 - level) / 2000) ** 0.5


@pytest.mark.parametrize("build", [as_problem, as_pyro_model])
def test_a_centred_hierarchy_is_sampled_down_its_neck(build):
    posterior = tc.sample(build(), seed=0, ess=1500)
    assert posterior.method == "hmc" and "it is a hierarchy" in posterior.summary()
    tau, weights, log_z = exact()
    for level in (0.02, 0.1, 0.5, 0.9):
        share = np.mean(posterior["tau"] < np.interp(level, weights.cumsum(), tau + 0.00025))
        assert abs(share - level) < 4.5 * (level * (1 - level) / 750) ** 0.5  # a tail has half the effective size
    assert abs(posterior.log_z - log_z) < 4.5 * posterior.log_z_err


def test_the_centring_learns_each_elements_own_data():
    generator = torch.Generator().manual_seed(0)
    value, loc, log_scale = torch.randn(3, 20, 2, generator=generator, dtype=torch.float64)
    precision, centre = torch.tensor([[400.0, 0.01], [1.5, -3.0]], dtype=torch.float64)
    scale = log_scale.exp()
    gradient = scale * (-(value - loc) / scale**2 - precision * (value - centre))
    learnt = Centring.none(2, value).refitted(Frames(value, loc, scale), gradient, torch.tensor([True, True]))
    torch.testing.assert_close(learnt, Centring(precision, centre))


def test_a_low_rank_metric_finds_a_stiff_and_a_loose_direction_from_few_points():
    generator = torch.Generator().manual_seed(0)
    directions = torch.linalg.qr(torch.randn(300, 2, generator=generator, dtype=torch.float64))[0]
    units = torch.logspace(-6, 6, 300, dtype=torch.float64)
    root = units[:, None] * (torch.eye(300) + directions * torch.tensor([-0.9, 9.0]) @ directions.T)
    noise = torch.randn(200, 300, generator=generator, dtype=torch.float64)
    metric = low_rank(noise @ root.T, -noise @ root.inverse())
    assert torch.linalg.cond(metric.whiten(root.T)) < 10  # a diagonal leaves about 100
    torch.testing.assert_close(metric.whiten(metric.push(noise)), noise)


@pytest.mark.slow
def test_separate_modes_in_many_dimensions_go_to_tempering():
    model = tc.Model(lambda x, a, others: a**2 * x + 0 * others[0], [normal("a"), normal("others", shape=50)])
    posterior = tc.sample(problem(comparison(model=model)), seed=0, ess=1000)
    assert posterior.method == "tempered" and "separate modes" in posterior.notes[0]
    assert abs(np.mean(posterior["a"] > 0) - 0.5) < 4.5 * 0.5 / 1000**0.5


def test_the_step_is_shortened_until_divergences_pass(monkeypatch):
    warm_up = Ensemble.warm_up

    def overconfident(self, *arguments):
        yield from warm_up(self, *arguments)
        self.step, self.path = 3.0, 9.0  # leapfrog is unstable past 2

    monkeypatch.setattr(Ensemble, "warm_up", overconfident)
    posterior = tc.sample(problem(), "hmc", seed=0, ess=100, chains=8)
    assert posterior.converged and posterior.diverging.mean() <= 0.002


def drawn_with(diverging):
    return Drawn(None, None, 0, (diverging[..., None],), (diverging,))


def test_one_stuck_chain_does_not_shorten_the_step_early_but_counts_at_the_end():
    stuck = np.zeros((32, 20), dtype=bool)
    stuck[0, :18] = True
    assert not drawn_with(stuck).diverges(is_judged=False)
    assert drawn_with(stuck).diverges(is_judged=True)
    assert drawn_with(stuck.reshape(20, 32).T).diverges(is_judged=False)  # as many, in different chains


@pytest.mark.parametrize(("share", "is_kept"), [(0.003, True), (0.01, False)])
def test_draws_that_diverge_a_little_too_often_are_kept_until_later_ones_outweigh_them(share, is_kept):
    rng = np.random.default_rng(0)
    ensemble = SimpleNamespace(
        chains=10, step=1.0, target=SimpleNamespace(names=["a"], is_angle=np.array([False])), tuned=list, expect=float
    )
    request = Request(20_000, 10, 0, lambda: False, SimpleNamespace(), Checkpoint())
    moves = itertools.count()

    def draw(n, _):
        numbers = np.fromiter(moves, int, 10 * n).reshape(n, 10).T
        return Batch(rng.normal(size=(10, n, 1)), (numbers % round(1 / share) == 0) & (ensemble.step == 1))

    run = lengthen(draw, ensemble, begun(ensemble, request), request)
    assert ensemble.step == 0.7 or not is_kept  # shortened once, by the least
    assert run.diverging.any() == is_kept and run.diverging.mean() <= 0.002


def test_a_path_that_crawls_is_stretched_and_its_draws_are_set_aside(monkeypatch, tmp_path):
    warm_up = Ensemble.warm_up

    def timid(self, *arguments):
        yield from warm_up(self, *arguments)
        self.step = self.path = 0.35

    monkeypatch.setattr(Ensemble, "warm_up", timid)
    posterior = tc.sample(problem(), "hmc", seed=0, ess=400, chains=8)
    # In a unit normal a path of t leaves a correlation of about cos t, which would be 0.94 without the stretch.
    first = posterior.chains[:, :100, 0] - posterior.chains[..., 0].mean()
    assert posterior.converged and (first[:, 1:] * first[:, :-1]).mean() / first.var() < 0.8

    # A budget that ends soon after the stretch still gets those draws, and a larger one goes on as if unbroken.
    budget = posterior.evaluations - 3 * 8 * (posterior.chains.shape[1] - 10)  # a stretched path has three leaps
    options = {"seed": 0, "ess": 400, "chains": 8, "checkpoint": tmp_path / "run.pt"}
    with pytest.warns(tc.ConvergenceWarning):
        assert 100 < tc.sample(problem(), "hmc", max_evaluations=budget, **options).chains.shape[1] < 150
    np.testing.assert_array_equal(tc.sample(problem(), "hmc", **options).samples, posterior.samples)


def five_laboratories(y_err=0.01):
    """Each has measured a shared level plus its own bias, far better than the biases scatter."""
    y = np.array([0.37, -0.29, 0.03, -0.06, -0.06])
    spread = tc.Parameter("spread", stats.halfnorm(0, 0.3))
    bias = tc.Parameter("bias", lambda spread: dist.Normal(0.0, spread), given=[spread], shape=5)
    model = tc.Model(lambda x, level, bias: level + bias, [normal("level", sd=5), bias])
    grid = np.linspace(0, 2, 1001)[1:]
    log_density = [stats.multivariate_normal(cov=25 + (y_err**2 + s**2) * np.eye(5)).logpdf(y) for s in grid]
    weights = special.softmax(log_density + stats.halfnorm.logpdf(grid, 0, 0.3))
    return problem(tc.Comparison(tc.Dataset(np.arange(5), y, y_err), model)), grid, weights


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("y_err", [0.01, 0.001])
def test_tempering_reaches_the_upper_tail_of_a_spread_that_strong_data_fix(y_err, seed):
    hierarchy, grid, weights = five_laboratories(y_err)
    posterior = tc.sample(hierarchy, seed=seed)
    assert posterior.method == "tempered"
    for level in (0.5, 0.9, 0.975):
        share = np.mean(posterior["spread"] < np.interp(level, weights.cumsum(), grid + 0.001))
        assert abs(share - level) < 4.5 * (level * (1 - level) / 2000) ** 0.5


def test_a_tempered_hierarchy_resumes_in_its_learnt_coordinates(tmp_path):
    hierarchy, *_ = five_laboratories()
    first, again = (tc.sample(hierarchy, seed=0, ess=200, checkpoint=tmp_path / "run.pt") for _ in range(2))
    np.testing.assert_array_equal(first.samples, again.samples)

import re
import warnings
from dataclasses import replace

import hard
import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from simple import Y_ERR, X, Y, comparison, exact, normal, problem

import torchcal as tc
from torchcal.inference import agreement, convergence
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered import annealing, chains, moves, scouts
from torchcal.inference.tempered import sampler as tempered

QUICK = ("aliased_sinusoid", "six_data_sets")


def assert_the_line(posterior, ess):
    mean, covariance, log_z = exact()
    sd = np.diag(covariance) ** 0.5
    assert posterior.converged
    assert np.abs((posterior.samples.mean(0) - mean) / sd).max() < 5 / ess**0.5
    assert np.abs(posterior.samples.std(0) / sd - 1).max() < 5 / ess**0.5
    assert posterior.log_z is None or abs(posterior.log_z - log_z) < 5 * posterior.log_z_err


def counted(box=tc.BlackBox):
    calls = []

    def line(x, m, b):
        calls.append(m)
        return m * x + b

    p = problem(comparison(model=tc.Model(box(line), [normal("m"), normal("b")])))
    calls.clear()
    return p, calls


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if name in QUICK and not seed else pytest.mark.slow)
        for name in hard.CASES
        for seed in range(5)
    ],
)
def test_the_default_is_right_on_hard_problems(name, seed):
    case = hard.CASES[name]()
    posterior = tc.sample(case.build(), seed=seed)
    assert posterior.converged
    assert max(case.answer().misses(posterior)) <= 1


def test_populations_that_find_different_modes_are_loud(monkeypatch):
    """The modes are mirror images, so log Z and each population's own chains all agree."""
    start = annealing.start

    def one_side_each(moves, history, spare):
        phase = start(moves, history, spare)
        z = torch.tensor([1.0, -1.0])[:, None, None] * (2**0.5 / 1.25 + phase.populations.particles.z / 1000)
        particles, beta = moves.fits(z, 1, False), torch.full_like(phase.populations.beta, 0.999)
        return replace(phase, populations=replace(phase.populations, particles=particles, beta=beta), z_below_one=z)

    monkeypatch.setattr(annealing, "start", one_side_each)
    p = problem(comparison(model=tc.Model(lambda x, a: a**2 * x, [normal("a")])))
    with pytest.warns(tc.ConvergenceWarning, match="populations disagree, most about a: 1.4.* against -1.4"):
        assert not tc.sample(p, seed=0, ess=500, max_evaluations=20_000).converged


def test_the_error_of_log_z_is_its_real_scatter():
    fits = tc.inference.sample_together([problem()] * 24, seed=0, ess=400)
    pulls = np.array([(fit.log_z - exact()[2]) / fit.log_z_err for fit in fits])
    # The error is the larger of two estimates, so it may be somewhat too large, but not too small.
    assert 0.1 < np.mean(pulls**2) < stats.chi2(24).isf(1e-4) / 24


def test_a_black_box_shows_its_cost_first_and_needs_few_calls(capsys):
    p, calls = counted()
    posterior = tc.sample(p, seed=0, ess=1000, max_evaluations=12_000)
    assert_the_line(posterior, 1000)
    assert len(calls) <= posterior.evaluations <= 12_000
    projected = re.match(r"Sampling without gradients. Expect about ([\d,]+) .* take about 0:", capsys.readouterr().err)
    assert 1 / 3 < int(projected[1].replace(",", "")) / len(calls) < 3


@pytest.mark.parametrize("budget", [100, 333, 1500])
def test_a_black_box_is_never_called_past_the_budget(budget):
    p, calls = counted()
    with pytest.warns(tc.ConvergenceWarning, match="evaluations"):
        posterior = tc.sample(p, seed=0, max_evaluations=budget, progress=False)
    assert budget / 2 < len(calls) <= budget
    assert "NOT CONVERGED" in posterior.summary()


@pytest.mark.parametrize(("method", "budget"), [("hmc", 100), ("hmc", 30_000), ("nuts", 700), ("tempered", 900)])
def test_no_method_passes_the_budget(method, budget):
    with pytest.warns(tc.ConvergenceWarning):
        assert tc.sample(problem(), method, seed=0, ess=50_000, max_evaluations=budget).evaluations <= budget


class Undrawable:
    def __init__(self, centre=0.0):
        self.centre = centre

    def logpdf(self, v):
        return (-(((v - self.centre) / 5) ** 2) / 2 - np.log(50 * np.pi) / 2).sum()


@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_a_start_serves_a_prior_that_cannot_be_drawn_from(method):
    params, far = [tc.Parameter("m"), tc.Parameter("b")], 1e6
    model = tc.Model(lambda x, m, b: (m - far) * x + (b - far), params)
    p = problem(comparison(model=model), priors=[(params, Undrawable(far))])
    if method == "tempered":
        with pytest.raises(tc.InputError, match="init="):
            tc.sample(p, method)
    posterior = tc.sample(p, method, seed=0, ess=1000, init={"m": far + 1, params[1]: far})
    posterior.chains -= far
    assert_the_line(posterior, 1000)


def test_a_start_in_one_mode_does_not_hide_the_other():
    p = problem(comparison(model=tc.Model(lambda x, a: a**2 * x, [normal("a")])))
    assert abs((tc.sample(p, seed=0, ess=1000, init=[1.4])["a"] > 0).mean() - 0.5) < 5 * 0.5 / 1000**0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": [1.0, 2.0]}, r"a number for each of \['a'\]"),
        ({"init": {"b": 1.0}}, r"names \['b'\]"),
        ({"init": "one"}, "a number for each"),
        ({"init": [-9.0]}, "puts a at -9, outside"),
        ({"init": [-1.0]}, "zero at init"),
        ({"max_evaluations": 3}, "100 or more"),
        ({"device": "abacus"}, "'abacus' cannot be used"),
        ({"device": "cuda:99"}, "'cuda:99' cannot be used"),
    ],
)
def test_bad_options(options, message):
    p = problem(comparison(model=tc.Model(lambda x, a: a.sqrt() * x, [tc.Parameter("a", bounds=(-2, 9))])))
    with pytest.raises(tc.InputError, match=message):
        tc.sample(p, **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_device_is_used_and_the_problem_stays_where_it_was(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    seen = set()

    def line(x, m, b):
        seen.add(x.device.type)
        return m * x + b

    p = problem(comparison(model=tc.Model(line, [normal("m"), normal("b")])))
    assert_the_line(tc.sample(p, seed=0, ess=1000, device=device), 1000)
    assert device in seen
    assert p.probes.device.type == "cpu"


@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_a_mostly_undefined_likelihood_is_noted_and_still_fitted(method, tmp_path):
    model = tc.Model(lambda x, b, m: m * x + b + 0 * (0.25 - (m - 2) ** 2).sqrt(), [normal("b"), normal("m")])
    posterior = tc.sample(problem(comparison(model=model)), method, seed=0, ess=1000)
    posterior.save(tmp_path / "fit.nc")
    (note,) = tc.Posterior.load(tmp_path / "fit.nc").notes
    assert re.search(r"undefined at 9\d.\d% .* m decides this most: it was defined from 1.[56]\d* to 2.[345]", note)
    posterior.chains = posterior.chains[..., ::-1]
    assert_the_line(posterior, 1000)


def test_mass_against_a_bound_is_noted():
    params = [normal("m", bounds=(0, None)), normal("b", bounds=(None, 0))]
    posterior = tc.sample(problem(comparison(model=tc.Model(hard.straight, params))), seed=0, ess=1000)
    assert posterior.converged
    assert "Note: The posterior has mass against a bound of b (upper, 0), so" in posterior.summary()


def test_a_small_distant_mode_needs_more_draws_than_a_long_tail():
    rng = np.random.default_rng(0)
    two_modes = rng.normal(size=4000) + 15 * (rng.random(4000) < 0.006)
    theta = np.column_stack([two_modes, rng.standard_t(3, 4000), rng.lognormal(size=4000)]).reshape(8, 500, 3)
    assert agreement.has_distant_mode(theta).tolist() == [True, False, False]
    # Its kurtosis is near 57, so these draws give its width to √(56 / 4 / 4000) = 6%, and 2.5% is asked.
    assert agreement.width_shortfall(theta, 4000)[0] > 3


def test_a_lone_far_draw_is_a_reason_to_go_on_unless_the_tails_are_long():
    rng = np.random.default_rng(0)
    z = np.column_stack([rng.normal(size=4000), rng.lognormal(size=4000)])
    assert not agreement.has_stray_draw(z)
    z[17, 0] = -9
    assert agreement.has_stray_draw(z)
    assert not agreement.has_distant_mode(z).any()


def test_scouts_learn_the_shape_of_a_mode_from_a_few_draws_at_its_edge():
    centre, widths = torch.tensor([[20.0, 0, 0], [2.0, 0.2, 1]], dtype=torch.float64)

    def model():
        z = pyro.sample("z", pyro.distributions.Normal(torch.zeros_like(centre), 1).to_event(1))
        small_over_large = -5 + (z.square() - ((z - centre) / widths).square()).sum() / 2
        pyro.factor("second mode", torch.nn.functional.softplus(small_over_large))

    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(2, 4000, 3, generator=generator, dtype=torch.float64)
    draws[0, :5] = centre + widths * (draws[0, :5] / 5 - 1)
    fits = FitBatch([Target(PyroSubject(model, (), {}))]).repeated(2)
    found = scouts.scouted(draws, draws.new_ones(2, 1), moves.Moves(fits, generator))
    assert list(found) == [0]
    # They start a width off, and a fifth as wide. 128 independent points would give errors of 0.09 and 6%.
    assert ((found[0].mean(0) - centre) / widths).abs().max() < 0.4
    assert (found[0].std(0) / widths - 1).abs().max() < 0.3


def test_divergences_name_their_parameter():
    theta = np.random.default_rng(0).normal(size=(4, 1000, 3))
    run = convergence.Run(theta, diverging=theta[..., 1] < -2)
    (message,) = convergence.complaints(run, ["mean", "log_spread", "slope"], 1000)
    assert re.match(r"[12].\d% of the moves diverged, mostly where log_spread is near -2.[23]", message)


def curved():
    model = tc.Model(lambda x, a, k: a * torch.exp(-k.exp() * x), [normal("a", 3, 1), normal("k", -1, 0.7)])
    return problem(tc.Comparison(tc.Dataset(X, Y, Y_ERR), model))


@pytest.mark.slow
def test_simulation_based_calibration_passes():
    assert tc.workflows.simulation_based_calibration(curved(), simulations=40, seed=0).passed


@pytest.mark.slow
def test_simulation_based_calibration_fails_for_a_broken_sampler(monkeypatch):
    """Jumps that square the target and forget their proposal give too narrow a posterior."""
    monkeypatch.setattr(moves.Guidance, "log_ratio", lambda self, state: 2 * state.log_density(self.beta))
    brief = replace(tempered.SCHEDULE, longest_chain=1, hopeless_length=3, most_rounds=1)  # it will never converge
    monkeypatch.setattr(tempered, "SCHEDULE", brief)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tc.ConvergenceWarning)
        assert not tc.workflows.simulation_based_calibration(curved(), simulations=40, seed=0).passed


def test_bridge_sampling_finds_a_known_constant():
    # The target is 7 N(0, 1), and the proposal N(0, 4).
    x = torch.randn(2, 1, 8, 500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    log_z, error = chains.bridge(*(np.log(14) - 3 / 8 * points**2 for points in (x[0], 2 * x[1])))
    assert abs(log_z - np.log(7)) < 4 * error < 0.1


class Effects:
    """Eight effects about a mean, whose spread may be anything from 0.001 to 1000."""

    def logpdf(self, v):
        Normal = torch.distributions.Normal
        children = Normal(v[-2], v[-1].exp()).log_prob(v[:-2]).sum()
        return children + Normal(0.0, 5.0).log_prob(v[-2]) + Normal(0.0, 3.0).log_prob(v[-1])

    def prior_transform(self, u):
        z = torch.special.ndtri(u)
        mean, log_spread = 5 * z[-2:-1], 3 * z[-1:]
        return torch.cat([mean + log_spread.exp() * z[:-2], mean, log_spread])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_the_whole_depth_of_a_centred_funnel_is_reached(seed):
    y, y_err = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18.0]])
    effects = tc.Parameter("effects", shape=(8,))
    priors = [([effects, tc.Parameter("mean"), tc.Parameter("log_spread")], Effects())]
    p = problem(tc.Comparison(tc.Dataset(np.arange(8), y, y_err), tc.Model(lambda x, e: e, [effects])), priors=priors)
    nodes = hard.midpoints(-15, 9, 480)
    answer = hard.marginalised(
        lambda _: np.eye(8, 9),
        lambda node: 25 + np.diag(np.r_[np.full(8, np.exp(2 * node)), 0]),
        y,
        nodes,
        stats.norm(0, 3).logpdf(nodes) + np.log(0.05),
        lambda _: np.diag(y_err**2),
    )
    posterior = tc.sample(p, seed=seed)
    assert max(answer.misses(posterior)) <= 1
    # So deep, the data say nothing of the spread: the posterior is the prior times the likelihood of a common effect.
    common = stats.multivariate_normal(cov=25 + np.diag(y_err**2)).logpdf(y)
    deep = stats.norm(0, 3).cdf(-6) * np.exp(common - answer.log_z)
    assert abs((posterior["log_spread"] < -6).mean() - deep) < 5 * np.sqrt(deep / 4000)

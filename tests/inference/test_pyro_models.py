"""Pyro models as their authors write them, against answers in closed form or by quadrature."""

import math

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import simple
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, Predictive, autoguide
from pyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import torchcal as tc
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target

X = torch.tensor([[1.0, 0.5], [1.0, 1.5], [1.0, 2.5], [1.0, 3.0]])  # float32, as Pyro's users have their data
Y = torch.tensor([1.0, 2.5, 3.25, 4.5])


def regression(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    mean = pyro.deterministic("mean", x @ beta)
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def exact_regression():
    x, y = X.double().numpy(), Y.double().numpy()
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 4)
    log_z = stats.multivariate_normal(cov=4 * x @ x.T + 0.25 * np.eye(4)).logpdf(y)
    return covariance @ x.T @ y / 0.25, np.sqrt(covariance.diagonal()), log_z


def assert_moments(draws, mean, sd, ess):
    """To 4.5 standard errors. That of a width allows for tails as heavy as an exponential's."""
    assert (np.abs(draws.mean(0) - mean) < 4.5 * sd / ess**0.5).all()
    assert (np.abs(draws.std(0) / sd - 1) < 4.5 * (2 / ess) ** 0.5).all()


def log_joint(model, values):
    """Ours, without any Jacobian."""
    subject = PyroSubject(model, (), {})
    target = Target(subject, jacobian=False)
    theta = torch.cat([torch.as_tensor(values[name], dtype=torch.float64).flatten() for name in subject.shapes])
    state = target(target.z(theta.expand(2, -1)))
    assert not subject.is_looped and state.gradient.abs().sum() > 0
    return float(state.log_density()[0])


@pytest.fixture(scope="module")
def fitted():
    return tc.sample(regression, args=(X,), kwargs={"y": Y}, seed=0, ess=1000)


def test_a_regression_with_its_evidence_and_deterministic_site(fitted):
    mean, sd, log_z = exact_regression()
    assert_moments(fitted["beta"], mean, sd, 1000)
    assert abs(fitted.log_z - log_z) < 4.5 * fitted.log_z_err
    np.testing.assert_allclose(fitted["mean"], fitted["beta"] @ X.double().numpy().T)
    assert "mean[3]" in fitted.summary()


def test_new_data_scatter_about_their_own_draws_and_are_saved(fitted, tmp_path):
    fitted.save(tmp_path / "fit.nc")
    data = arviz.from_netcdf(tmp_path / "fit.nc")
    new = data.posterior_predictive["y"]
    noise = new.to_numpy() - data.posterior["mean"].sel(draw=new.draw).to_numpy()
    assert_moments(noise.ravel(), 0, 0.5, noise.size)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    loaded = tc.Posterior.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(loaded.predictive["y"], fitted.predictive["y"])
    assert loaded.summary() == fitted.summary() and loaded.derived == ["mean"]
    few = {name: draws[:5] for name, draws in fitted.sites().items()}
    assert Predictive(regression, few)(X[:2])["y"].shape == (5, 2)


def test_each_points_log_likelihood_goes_to_arviz(fitted):
    data = tc.diagnostics.to_arviz(regression, fitted, args=(X,), kwargs={"y": Y})
    found = data["log_likelihood"]["y"].to_numpy().reshape(-1, 4)
    np.testing.assert_allclose(found, stats.norm.logpdf(Y.numpy(), fitted["beta"] @ X.double().numpy().T, 0.5))
    with pytest.raises(tc.InputError, match="other sites or data"):
        tc.diagnostics.to_arviz(regression, fitted, args=(X,), kwargs={"y": 2 * Y})


def test_the_habits_of_numpyro_get_their_remedies():
    def counts(x, y=None):
        pyro.sample("y", dist.Poisson((x * pyro.sample("slope", dist.Normal(0.0, 1.0))).exp()), obs=y)

    with pytest.raises(tc.InputError, match=r"go in args="):
        tc.sample(counts, Y, Y)
    with pytest.raises(tc.InputError, match=r"torch\.tensor"):
        tc.sample(counts, args=(Y.numpy(), Y))
    with pytest.raises(tc.InputError, match="obs= was None"):
        tc.sample(counts, args=(Y,))


def test_masks_scales_and_factors_count_as_in_pyro():
    seen = torch.tensor([True, False, True])

    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with poutine.scale(scale=0.5):
            shift = pyro.sample("shift", dist.Laplace(rate, 1.0))
        with pyro.plate("points", 3), poutine.mask(mask=seen), poutine.scale(scale=3.0):
            pyro.sample("counts", dist.Poisson(rate), obs=torch.tensor([2.0, -1.0, 4.0]))
        pyro.sample(
            "y", dist.Normal(shift, rate).expand([3]).mask(seen).to_event(1), obs=torch.tensor([1, math.nan, 2])
        )
        pyro.factor("penalty", -(shift**4))

    expected = stats.gamma(2).logpdf(1.5) + 0.5 * stats.laplace(1.5).logpdf(0.25) - 0.25**4
    expected += 3 * stats.poisson(1.5).logpmf([2, 4]).sum() + stats.norm(0.25, 1.5).logpdf([1, 2]).sum()
    assert log_joint(model, {"rate": 1.5, "shift": 0.25}) == pytest.approx(expected, rel=1e-12)


def test_a_support_that_depends_on_another_site():
    def model():
        top = pyro.sample("top", dist.Uniform(0.0, 1.0))
        pyro.sample("below", dist.Uniform(0.0, top))

    posterior = tc.sample(model, seed=0, ess=1000)
    assert_moments(posterior.samples, np.array([1 / 2, 1 / 4]), np.sqrt([1 / 12, 7 / 144]), 1000)


def test_an_observation_outside_a_moving_support_has_no_density():
    def model():
        pyro.sample("y", dist.Pareto(pyro.sample("least", dist.Uniform(0.0, 5.0)), 3.0), obs=torch.tensor(2.0))

    beta = stats.beta(4, 1, scale=2)
    assert_moments(tc.sample(model, seed=0, ess=1000)["least"], beta.mean(), beta.std(), 1000)


def test_constrained_sites_follow_their_priors():
    def model():
        pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])))
        pyro.sample("factor", dist.LKJCholesky(2, 2.0))
        pyro.sample("angle", dist.VonMises(3.0, 4.0))

    posterior = tc.sample(model, "hmc", seed=0, ess=1000)
    dirichlet = stats.dirichlet([2, 3, 5])
    assert_moments(posterior["shares"], dirichlet.mean(), dirichlet.var() ** 0.5, 1000)
    assert_moments(posterior["factor"][:, 1, 0], 0, 0.2**0.5, 1000)
    assert_moments(posterior["angle"], 3, stats.vonmises(4).expect(np.square) ** 0.5, 1000)
    assert (posterior["factor"][:, 0] == [1, 0]).all() and posterior.ess >= 1000


def test_missing_observations_are_imputed():
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("points", 3):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=torch.tensor([1.0, 9.0, 2.0]), obs_mask=torch.arange(3) != 1)

    posterior = tc.sample(model, seed=0, ess=1000)
    assert_moments(posterior["mu"], 1, 3**-0.5, 1000)
    assert_moments(posterior["y"][:, 1], 1, (4 / 3) ** 0.5, 1000)


def test_a_mixture_and_a_chain_are_summed_out_exactly():
    y = torch.tensor([-1.0, 0.5, 2.0])
    moves = torch.tensor([[0.75, 0.25], [0.5, 0.5]])

    def model():
        locs = pyro.sample("locs", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        switch = pyro.sample("switch", dist.Bernoulli(0.25))
        with pyro.plate("points", 3):
            group = pyro.sample("group", dist.Categorical(moves[0]))
            pyro.sample("y", dist.Normal(locs[group], 1 + switch), obs=y)
        state = 0
        for t in pyro.markov(range(3)):
            state = pyro.sample(f"state{t}", dist.Categorical(moves[state]))
            pyro.sample(f"seen{t}", dist.Normal(locs[state], 1.0), obs=y[t])

    locs, p = np.array([-0.5, 1.25]), moves.double().numpy()
    narrow, wide = (stats.norm(locs, sd).pdf(y.double().numpy()[:, None]) for sd in (1, 2))
    mixture = 0.75 * (narrow @ p[0]).prod() + 0.25 * (wide @ p[0]).prod()
    chain = (((p[0] * narrow[0]) @ p * narrow[1]) @ p * narrow[2]).sum()
    expected = stats.norm.logpdf(locs).sum() + np.log(mixture * chain)
    assert log_joint(model, {"locs": locs}) == pytest.approx(expected, rel=1e-7)


def test_a_discrete_site_is_drawn_given_the_data():
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        is_on = pyro.sample("is_on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(mu + 3 * is_on, 1.0), obs=torch.tensor(2.5))

    drawn = tc.sample(model, seed=0, ess=500).predictive["is_on"]
    share = special.expit((2.5**2 - 0.5**2) / 4)
    assert abs(drawn.mean() - share) < 4.5 * (share * (1 - share) / drawn.size) ** 0.5


def test_a_model_with_a_branch_runs_in_a_loop_and_says_so():
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(a if a > 0 else -a, 1.0), obs=torch.tensor(1.0))

    subject = PyroSubject(model, (), {})
    state = Target(subject)(torch.tensor([[0.5], [-2.0]], dtype=torch.float64))
    np.testing.assert_allclose(state.gradient[:, 0], [-0.5 + 0.5, 2 + 1])
    assert "one row at a time" in subject.notes[0]


def test_a_problem_inside_a_model():
    problem = simple.problem()

    def model():
        problem.pyro_model(given={"m": 5 * pyro.sample("unit", dist.Normal(0.0, 1.0))})

    expected = problem.log_posterior([2.0, 0.25]) + np.log(5)
    assert log_joint(model, {"unit": 0.4, "b": 0.25}) == pytest.approx(expected, rel=1e-12)


def test_reparametrised_sites_are_reported_and_global_state_is_left_alone():
    @poutine.reparam(config={"x": LocScaleReparam(0.0)})
    def model():
        pyro.sample("x", dist.Normal(pyro.param("centre", torch.tensor(3.0)), 2.0))

    before = torch.get_rng_state()
    with poutine.trace() as outer:
        posterior = tc.sample(model, seed=0, ess=500)
    assert_moments(posterior["x"], 3, 2, 500)
    assert "centre" not in pyro.get_param_store() and not outer.trace.nodes
    assert torch.equal(torch.get_rng_state(), before) and torch.get_default_dtype() == torch.float32


def test_a_pyro_module_with_a_float32_network():
    class Bayesian(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = pyro.nn.PyroModule[torch.nn.Linear](2, 1, bias=False)
            self.layer.weight = pyro.nn.PyroSample(dist.Normal(0.0, 2.0).expand([1, 2]).to_event(2))
            self.noise = pyro.nn.PyroParam(torch.tensor(0.5), constraint=dist.constraints.positive)

        def forward(self):
            pyro.sample("y", dist.Normal(self.layer(X)[:, 0], self.noise).to_event(1), obs=Y)

    expected = log_joint(lambda: regression(X, Y), {"beta": [0.5, 1.0]})
    assert log_joint(Bayesian(), {"layer.weight": [0.5, 1.0]}) == pytest.approx(expected, rel=1e-6)
    assert not pyro.get_param_store().keys()


def test_counts_in_numpy_under_a_multinomial_run_in_a_batch():
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(10, shares), obs=np.array([7, 0, 3]))

    expected = np.log(2) + stats.multinomial(10, [0.5, 0.25, 0.25]).logpmf([7, 0, 3])
    assert log_joint(model, {"shares": [0.5, 0.25, 0.25]}) == pytest.approx(expected)


def test_a_distribution_that_fills_an_array_runs_in_a_batch():
    def model():
        pyro.sample("y", dist.OrderedLogistic(unit(), torch.tensor([-1.0, 2.0])), obs=torch.tensor(1))

    expected = stats.norm.logpdf(0.5) + np.log(special.expit(1.5) - special.expit(-1.5))
    assert log_joint(model, {"a": 0.5}) == pytest.approx(expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_new_counts_follow_their_own_draws():
    def model():
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        pyro.sample("y", dist.Binomial(torch.tensor([10.0, 20.0]), share).to_event(1), obs=torch.ones(2))

    shares = torch.tensor([[[0.0], [1.0], [0.0]]], dtype=torch.float64)
    assert PyroSubject(model, (), {}).reported(shares, 0).predictive["y"].tolist() == [[[0, 0], [10, 20], [0, 0]]]


def test_forgotten_data_are_noted():
    assert "this is the prior. If 'y' has data" in PyroSubject(regression, (X,), {}).notes[0]


def unit():
    return pyro.sample("a", dist.Normal(0.0, 1.0))


def subsampled():
    with pyro.plate("points", 10, subsample_size=2):
        unit()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pyro.sample("n", dist.Poisson(unit().exp())), "'n' is discrete .Poisson., and Pyro cannot enumerate"),
        (lambda: unit() * (2 if pyro.sample("k", dist.Bernoulli(0.5)) else 1), r"\['k'\] cannot be summed out"),
        (subsampled, "'points' takes a random subsample"),
        (lambda: pyro.factor("f", unit() * torch.randn(())), "another density when run again"),
        (lambda: pyro.factor("f", -torch.tensor([unit().item()]).square()), "in a is not its slope"),
        (lambda: pyro.sample("y", dist.Poisson(unit().exp()), obs=torch.tensor(-1.0)), "'y' include -1"),
        (lambda: pyro.sample("y", dist.Normal(unit(), 1), obs=torch.tensor(math.nan)), "'y' have a NaN"),
        (lambda: unit() < 0 and pyro.sample("b", dist.Normal(0.0, 1.0)), r"\['b'\] at some points and not at others"),
        (lambda: regression(X, Y[:, None]), "each would be scored 4 times"),
        (lambda: pyro.sample("y", dist.Normal(unit() * X[:, 1:], 1.0), obs=Y), "each would be scored 4 times"),
        (lambda x: unit(), "arguments go in args="),
        (lambda: None, "no continuous latent site"),
    ],
)
def test_what_cannot_be_sampled_is_refused_by_name(model, message):
    with pytest.raises(tc.InputError, match=message):
        tc.sample(model, seed=0, ess=100)


def test_an_invalid_argument_that_cuts_the_posterior_off_is_named():
    def model():
        pyro.sample("y", dist.Bernoulli(0.75 + 0.25 * unit()), obs=torch.ones(3))

    with pytest.warns(tc.ConvergenceWarning, match="with a above 1.* the site 'y'"):
        tc.sample(model, seed=0, ess=300)


def test_a_checkpoint_resumes_and_knows_the_data(tmp_path):
    options = {"seed": 0, "ess": 200, "checkpoint": tmp_path / "run.pt"}
    first, again = (tc.sample(regression, args=(X, Y), **options) for _ in range(2))
    np.testing.assert_array_equal(first.samples, again.samples)
    with pytest.raises(tc.InputError, match="another problem"):
        tc.sample(regression, args=(X + 0.01, Y), **options)


def test_the_kernel_stands_in_for_nuts():
    pyro.set_rng_seed(0)
    mcmc = MCMC(tc.BatchedHMC(regression), num_samples=1600, warmup_steps=100, disable_progbar=True)
    mcmc.run(X, y=Y)
    draws = mcmc.get_samples()
    assert list(draws) == ["beta"] and draws["beta"].shape == (1600, 2) and draws["beta"].dtype == torch.float32
    assert_moments(draws["beta"].numpy(), *exact_regression()[:2], ess=500)
    assert mcmc.diagnostics()["divergences"] == {"chain 0": []}


@pytest.mark.parametrize(
    "guide",
    [
        lambda: autoguide.AutoLowRankMultivariateNormal,
        pytest.param(lambda: autoguide.AutoMultivariateNormal(regression), marks=pytest.mark.slow),
    ],
)
def test_an_autoguide_is_corrected(guide):
    posterior = tc.sample(regression, "svi", seed=0, ess=1000, args=(X, Y), guide=guide())
    mean, sd, log_z = exact_regression()
    assert_moments(posterior["beta"], mean, sd, 1000)
    assert abs(posterior.log_z - log_z) < 4.5 * posterior.log_z_err
    assert not pyro.get_param_store().keys()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_problem_under_the_jit_has_its_gradient_at_new_points():
    kinked = tc.Model(lambda x, a: a * x if a > 0 else a * a * x, [simple.normal("a", bounds=(-9, 9))])
    model = simple.problem(simple.comparison(model=kinked)).pyro_model
    eager = pyro.infer.mcmc.util.initialize_model(model)[1]
    traced = pyro.infer.mcmc.util.initialize_model(model, jit_compile=True, skip_jit_warnings=True)[1]
    for value in (1.0, 2.0, -1.5):
        a = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        found, expected = ([energy := fn({"a": a}), *torch.autograd.grad(energy, a)] for fn in (traced, eager))
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_problem_runs_in_several_of_pyros_chains(start, monkeypatch):
    monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: 3)
    mcmc = MCMC(NUTS(simple.problem().pyro_model), 5, 5, num_chains=2, mp_context=start, disable_progbar=True)
    mcmc.run()
    first, second = mcmc.get_samples(group_by_chain=True)["m"]
    assert first.isfinite().all() and not torch.equal(first, second)

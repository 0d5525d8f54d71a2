"""The contract of every public module. A new one fails the first test until it has a case here."""

import copy
import inspect
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import public
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn
from torch.func import functional_call, vmap

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf
from torchcal.conditional import ConditionalCovariance, MarginalSlope, TransformationModel
from torchcal.io import Fitted
from torchcal.seeds import seeded
from torchcal.smoothing import GAM

X = torch.tensor([0.31, 0.52, 0.68], dtype=torch.float64)
GROUPS = ["a", "c", "a"]


def frame(seed, rows=400):
    rng = np.random.default_rng(seed)
    x, (z, e), g = rng.random(rows), rng.normal(size=(2, rows)), rng.choice(list("abc"), rows)
    death = np.exp(e - x - 0.5 * z)
    columns = {"x": x, "g": g, "z": z + x, "y": np.sin(4 * x) + (g == "a") + (0.2 + 0.3 * x) * e, "w": e + 2 * x * z}
    columns |= {"n": rng.poisson(np.exp(2 * x)), "hit": death < 0.7, "event": death < 2, "exit": death.clip(max=2)}
    return columns | {"b": 1.0 * (z > 1), "entry": columns["exit"] * rng.random(rows) * (rng.random(rows) < 0.3)}


def runs(seed):
    design = np.random.default_rng(seed).random((14 + seed, 1))
    return design, np.sin(9 * design + [0, 1 + seed])


@dataclass
class Case:
    """`make(seed)` gives modules that differ. `call(module, x)` is (..., 3) for a covariate x of that shape."""

    make: Callable
    call: Callable
    blank: Callable | None = None  # an unfitted one
    data: Callable | None = None  # the arguments of `loss` and `pyro_model`, from a frame


def fitted(blank, call, data=lambda frame: (frame,)):
    return Case(lambda seed: blank().fit(*data(frame(seed))), call, blank, data)


def surrogate(blank, call):
    return Case(lambda seed: blank().fit(*runs(seed)), lambda m, x: call(m, x[..., None])[..., 0], blank)


def at(x, **others):
    return {"x": x, "g": GROUPS, "z": 0.3, "y": [0.9, 1.0, 1.6], **others}


def unknown(name, seed):
    return tc.Parameter(name, stats.lognorm(1 + seed), value=1.5 + seed)


def line(seed):
    return tc.Model(lambda x, m: m * x**2, [unknown("m", seed)])


def comparison(seed):
    return tc.Comparison(tc.Dataset(X, [1.0, 2.0, 3.0], 0.5), line(seed))


def likelihood(make, y=(0, 1, 1)):
    def call(module, x):
        return module.distribution(x[..., None, :] * x[..., None], torch.eye(3).to(x)).log_prob(x.new_tensor(y))

    return Case(make, call)


def learned(seed):
    space = tf.Learned(np.linspace(0, 1, 30), knots=5)
    space.params[0].assign(0.3 + seed)
    return space


SURVIVAL = "Surv(entry, exit, event) ~ x"
CASES = {
    "GAM": fitted(lambda: GAM("y ~ s(x, k=6) + re(g)"), lambda m, x: m.predict(at(x))),
    "GAM limit": fitted(lambda: GAM("n ~ g + s(x, by=g, k=14)", tc.Poisson()), lambda m, x: m.interval(at(x))[1]),
    "GAM probit": fitted(lambda: GAM("hit ~ te(x, z, k=3)", "binomial", "probit"), lambda m, x: m(at(x))),
    "GAM of a distribution": fitted(
        lambda: GAM({"concentration": "exit ~ log(x)", "rate": "~ x"}, dist.Gamma), lambda m, x: m.interval(at(x))[1]
    ),
    "GAM surface": fitted(
        lambda: GAM("n ~ s(x, z, k=8)", "negative_binomial"), lambda m, x: m.derivative("s(x, z, k=8)", at(x), "x")[0]
    ),
    "chart density": fitted(
        lambda: TransformationModel("y ~ s(x, k=4) + g", knots=4, acts_on="score"),
        lambda m, x: m.distribution(at(x)).log_prob(x.new_tensor(at(x)["y"])),
    ),
    "chart quantile": fitted(lambda: TransformationModel("y ~ x", knots=4), lambda m, x: m.quantile(at(x), 0.8)),
    "chart cdf": fitted(
        lambda: TransformationModel("y ~ x", knots=4, acts_on="score"), lambda m, x: m.cdf(at(x)) + m.mean(at(x))
    ),
    "chart slide": fitted(
        lambda: TransformationModel("y ~ x + re(g)", knots=4, acts_on="response"),
        lambda m, x: m.quantile(at(x, g=["a", "new", "b"]), 0.8) + m.log_prob(at(x)),
    ),
    "chart hazard": fitted(
        lambda: TransformationModel(SURVIVAL, knots=3, acts_on="hazard"), lambda m, x: m.cdf(at(x, exit=x + 0.2))
    ),
    "chart counts": fitted(
        lambda: TransformationModel("n ~ x", knots=3, acts_on="score"), lambda m, x: m.cdf(at(x, n=2))
    ),
    "covariance": fitted(
        ConditionalCovariance,
        # The last point is beyond the training range.
        lambda m, x: m.log_prob(x.new_tensor([0.2, -0.4]), 2 * x[..., None]) + m(2 * x[..., None])[..., 0, 1],
        lambda frame: (np.c_[frame["z"], frame["w"]], frame["x"]),
    ),
    "slope": fitted(lambda: MarginalSlope("hit ~ s(x, k=4)", "z", chart=False), lambda m, x: m.interval(at(x))[0]),
    "slope of a binary score": fitted(
        lambda: MarginalSlope("hit ~ x", "b"),
        lambda m, x: m.interval(at(x), marginal=True)[0],
    ),
    "survival": fitted(lambda: MarginalSlope(SURVIVAL, "z"), lambda m, x: m.predict(at(x, z=x), times=0.8)),
    "Emulator": surrogate(tc.Emulator, lambda m, x: m.mean(x)),
    "LocalLinear": surrogate(tc.preimage.LocalLinear, lambda m, x: m.predict(x) + m.var(x)),
    "Effect": Case(
        lambda seed: GAM("y ~ s(x)").fit(frame(0) | {"y": frame(0)["y"] + seed * frame(0)["x"]}).terms["s(x)"],
        lambda m, x: m({"x": x}),
    ),
    "Parameter": Case(lambda seed: unknown("a", seed), lambda m, x: m() * x),
    "Model": Case(line, lambda m, x: m.fn(x, *m.or_held(()))),
    "Transform": Case(lambda seed: tf.scale(unknown("a", seed), log=False), lambda m, x: m(x)),
    "Learned": Case(learned, lambda m, x: m(x)),
    "Chart": Case(lambda seed: tf.Chart([0, 0.4, 1], 1), lambda m, x: m(x, np.arange(m.size)).h),
    "Term": Case(
        lambda seed: T.noise(unknown("a", seed), log=False, basis=T.x_basis()),
        lambda m, x: m(tc.TermContext({"x": x}.__getitem__, 3)).to(x),
    ),
    "Comparison": Case(comparison, lambda m, x: m().to(x) * x),
    "Problem": Case(
        lambda seed: tc.Problem(tc.Constraint(comparison(seed))),
        lambda m, x: m.log_likelihood(m.params[0].value[None]) * x,
    ),
    "Gaussian": likelihood(lambda seed: tc.Gaussian()),
    "Chi2": likelihood(lambda seed: tc.Chi2()),
    "StudentT": likelihood(lambda seed: tc.StudentT(unknown("nu", seed))),
    "PointwiseStudentT": likelihood(lambda seed: tc.PointwiseStudentT(unknown("nu", seed))),
    "Mixture": likelihood(lambda seed: tc.Mixture(0.1, unknown("scale", seed))),
    "Poisson": likelihood(lambda seed: tc.Poisson()),
    "Binomial": likelihood(lambda seed: tc.Binomial(2)),
    "Censored": likelihood(lambda seed: tc.Censored(np.array([True, False, False]))),
    "NegativeBinomial": likelihood(lambda seed: tc.NegativeBinomial(unknown("theta", seed))),
    "Tweedie": likelihood(lambda seed: tc.Tweedie(unknown("scale", seed), 1.4)),
    "ZeroInflated": likelihood(lambda seed: tc.ZeroInflated(0.2)),
    "Ordered": likelihood(lambda seed: tc.Ordered([0.0, 1.0])),
    "Gamma": likelihood(lambda seed: tc.Gamma(unknown("scale", seed)), y=[0.2, 0.5, 0.6]),
    "Beta": likelihood(lambda seed: tc.Beta(unknown("phi", seed)), y=[0.2, 0.5, 0.6]),
    "Pointwise": likelihood(lambda seed: tc.Pointwise(dist.Normal, [unknown("scale", seed)])),
}
# These have no function of a covariate. The first four only hold others, and the rest are solved on a fixed grid.
ELSEWHERE = {
    "Dataset": "problem/test_problem.py",
    "Constraint": "problem/test_problem.py",
    "Likelihood": "test_docs.py",
    "LightningFit": "test_training.py",
    "ODEModel": "models/test_ode.py",
    "ElasticXS": "reactions/test_elastic.py",
    "KoningDelaroche": "reactions/test_koning_delaroche.py",
    "InelasticXS": "reactions/test_direct_reactions.py",
    "TransferXS": "reactions/test_direct_reactions.py",
    "CoupledXS": "reactions/test_direct_reactions.py",
    "ChapelHill89": "reactions/test_global_forms.py",
    "WhiteheadLimHolt": "reactions/test_global_forms.py",
    "IsobaricAnalogPN": "reactions/test_charge_exchange.py",
}
every_module = pytest.mark.parametrize("name", CASES)
every_fit = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.blank])
every_regression = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.data])


@cache
def made(name, seed):
    return CASES[name].make(seed)


def module_of(name, seed=0):
    return copy.deepcopy(made(name, seed))


class Called(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.module, self.call = module_of(name), CASES[name].call

    def forward(self, x):
        return self.call(self.module, x)


@torch.no_grad()
def nudge(module, size=0.003):
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight += size * torch.randn(weight.shape, generator=generator, dtype=weight.dtype)


def test_every_public_module_has_a_case():
    classes = {thing for path in public.MODULES for thing in public.exported(path).values() if inspect.isclass(thing)}
    covered = [type(made(name, 0)) for name in CASES]
    missing = {cls.__name__ for cls in classes if issubclass(cls, nn.Module) and cls not in covered}
    assert missing - {"Term"} == set(ELSEWHERE)  # a helper's term is a subclass
    assert all(issubclass(cls, Fitted) for cls in classes if hasattr(cls, "fit"))


@every_module
def test_gradients_in_the_covariate_and_in_every_weight_match_finite_differences(name):
    called = Called(name)
    nudge(called)
    names, weights = list(dict(called.named_parameters())), [w.detach().requires_grad_() for w in called.parameters()]

    def function(x, *values):
        return functional_call(called, dict(zip(names, values, strict=True)), (x,))

    assert torch.autograd.gradcheck(function, (X.clone().requires_grad_(), *weights), eps=1e-5, atol=1e-5, rtol=1e-4)


@every_module
def test_vmap_gives_what_a_loop_gives(name):
    called, batch = Called(name), torch.stack([X, X - 0.1])
    assert_allclose(vmap(called)(batch).detach(), torch.stack(list(map(called, batch))).detach(), rtol=1e-8)


@every_fit
def test_it_works_inside_a_model(name):
    called = Called(name)
    model = tc.Model(lambda x, shift: called(x + shift), [tc.Parameter("shift", stats.uniform(-0.1, 0.2))])
    y = called(X + 0.03).detach()
    problem = tc.Problem(tc.Constraint(tc.Comparison(tc.Dataset(X, y, 1e-4), model)))
    assert_allclose(tc.find_map(problem, [0.02]).theta, 0.03, atol=1e-6)


@every_fit
def test_it_works_under_plates(name):
    called = Called(name)

    def program():
        with pyro.plate("copies", 2, dim=-2), pyro.plate("rows", 3, dim=-1):
            x = pyro.sample("x", dist.Uniform(X - 0.1, X + 0.1))
            pyro.sample("y", dist.Normal(called(x), 1.0), obs=torch.zeros(3))

    trace = pyro.poutine.trace(program).get_trace()
    expected = torch.stack([called(x) for x in trace.nodes["x"]["value"]])
    assert_allclose(trace.nodes["y"]["fn"].loc.detach(), expected.detach(), rtol=1e-8)


@every_module
def test_it_follows_a_dtype(name):
    called = Called(name)
    expected = called(X).detach()
    found = called.float()(X.float())
    assert found.dtype == torch.float32 and all(weight.dtype == torch.float32 for weight in called.parameters())
    assert_allclose(found.detach(), expected, rtol=1e-3, atol=1e-4)


@every_module
def test_a_state_dict_carries_everything_through_a_safe_file(name):
    case, source = CASES[name], module_of(name)
    nudge(source)
    torch.save(source.state_dict(), file := io.BytesIO())
    for target in [module_of(name, 1), *([case.blank()] if case.blank else [])]:
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_allclose(case.call(target, X).detach(), case.call(source, X).detach(), rtol=1e-9)


@every_fit
def test_loading_keeps_the_weights_that_an_optimiser_holds_and_the_dtype(name):
    source, target = module_of(name), module_of(name).float()
    nudge(source)
    held = list(target.parameters())
    target.load_state_dict(source.state_dict())
    assert held and all(a is b for a, b in zip(held, target.parameters(), strict=True))
    for found, expected in zip(held, source.parameters(), strict=True):
        assert torch.equal(found, expected.float())


@every_fit
def test_a_file_has_the_trained_weights_and_numpy_gives_numpy(name, tmp_path):
    module, call = module_of(name), CASES[name].call
    before = call(module, X).detach()
    nudge(module)
    module.save(tmp_path / "model.nc")
    loaded = type(module).load(tmp_path / "model.nc")
    assert not np.allclose(call(module, X).detach(), before, rtol=1e-6)
    assert_allclose(call(loaded, X).detach(), call(module, X).detach(), rtol=1e-9)
    assert isinstance(loaded.verdict, tc.Verdict) and loaded.verdict == module.verdict


@every_regression
def test_an_optimiser_finds_the_fit_again(name):
    case, module = CASES[name], module_of(name)
    data = case.data(frame(0))
    at_the_fit, before = module.loss(*data).item(), case.call(module, X).detach()
    nudge(module, 0.03)
    assert module.loss(*data) > at_the_fit + 0.1 and module.verdict.notes
    optimiser = torch.optim.LBFGS(module.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (loss := module.loss(*data)).backward()
        return loss

    optimiser.step(closure)
    assert module.converged and module.loss(*data) < at_the_fit + 1e-3
    # These are fitted in stages or correct their dispersion, and so do not end quite at this minimum.
    if name not in ("covariance", "survival", "GAM of a distribution"):
        assert_allclose(case.call(module, X).detach(), before, rtol=5e-3)


@every_regression
def test_the_pyro_model_is_the_same_for_a_batch_of_particles_and_for_each(name):
    module, data = module_of(name), CASES[name].data(frame(0))
    guide = pyro.infer.autoguide.AutoNormal(module.pyro_model)
    with pyro.get_param_store().scope(), seeded(0):
        draws = [guide(*data) for _ in range(2)]

    def inside(plate, values):
        return pyro.poutine.trace(plate(pyro.condition(module.pyro_model, values))).get_trace(*data).log_prob_sum()

    expected = sum(inside(lambda model: model, values) for values in draws).item()
    assert np.isfinite(expected)
    for dim in (-2, -1):
        stacked = {site: torch.stack([d[site] for d in draws]) for site in draws[0]}
        stacked = {site: values[:, None] for site, values in stacked.items()} if dim == -2 else stacked
        assert_allclose(inside(pyro.plate("particles", 2, dim=dim), stacked).item(), expected, rtol=1e-10)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.data and name != "covariance"])
def test_a_minibatch_stands_for_all_rows(name):
    module = module_of(name)
    with seeded(0):
        whole = pyro.poutine.trace(module.pyro_model).get_trace(frame(0))
    batch = pyro.poutine.trace(pyro.poutine.replay(module.pyro_model, whole)).get_trace(frame(0), total_rows=2000)
    assert (whole.nodes["y"]["scale"], batch.nodes["y"]["scale"], batch.nodes["beta"]["scale"]) == (1, 5, 1)


@every_regression
def test_a_plate_over_the_rows_cannot_give_each_its_own_coefficients(name):
    with pytest.raises(tc.InputError, match="each row its own coefficients"), pyro.plate("rows", 400):
        module_of(name).pyro_model(*CASES[name].data(frame(0)))


@pytest.mark.parametrize(("stretch", "rate"), [(1, 0.05), (3, 0.01)])
def test_adam_trains_a_transformation_model_and_keeps_it_increasing(stretch, rate):
    """A small penalty aside, the loss at the truth is that of the fit, plus log(stretch) for each row."""
    model, data = module_of("chart density"), frame(0)
    best = model.loss(data).item() + 400 * np.log(stretch)
    data["y"] = stretch * data["y"]
    optimiser = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 400)
    for _ in range(400):
        optimiser.zero_grad()
        model.loss(data).backward()
        optimiser.step()
        schedule.step()
    assert model.loss(data).item() < best + 0.1 * 400
    nudge(model, 3.0)
    assert (np.diff(model.score({"x": 0.9, "g": "a", "y": np.linspace(-9, 9, 500)})) > 0).all()


def test_prior_draws_of_a_transformation_model_are_increasing_or_missing():
    model = module_of("chart quantile")
    with seeded(0):
        draws = pyro.infer.Predictive(model.pyro_model, num_samples=60, parallel=True)({"x": [0.1, 0.9]})
    is_drawn = draws["y"].isfinite().all(-1)
    assert 0 < is_drawn.sum() < 60
    for beta in draws["beta"][is_drawn]:
        assert (model.score({"x": 0.9, "y": np.linspace(-2, 4, 50)}, beta.flatten()).diff() > 0).all()


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize("name", ["GAM", "chart quantile", "covariance", "slope"])
def test_our_samplers_take_its_pyro_model(name):
    """So short a run only shows that every site is found, and that the density is not zero."""
    module, data = module_of(name), CASES[name].data(frame(0))
    posterior = tc.sample(module.pyro_model, "hmc", seed=0, args=data, chains=4, max_evaluations=200, progress=False)
    with seeded(0):
        sites = pyro.poutine.trace(module.pyro_model).get_trace(*data).stochastic_nodes
    assert set(posterior.shapes) == {site for site in sites if not site.endswith("_rows")}
    assert np.isfinite(posterior.samples).all()

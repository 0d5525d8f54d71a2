"""Regressions and emulators fit on the device of their data, and get the CPU's answer."""

from collections import Counter

import every_problem
import numpy as np
import pretend_device
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchcal as tc
from torchcal.arrays import as_numpy
from torchcal.smoothing import GAM, predictors

pytestmark = pytest.mark.accelerator

ROWS = 400


class Products(TorchDispatchMode):
    """Counts the entries that matrix products read, by the kind of device. A product needs an axis that is `long`."""

    def __init__(self, long=0):
        super().__init__()
        self.long = long
        self.entries = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (
            op.overloadpacket.__name__ in ("mm", "bmm", "mv", "addmm", "addmm_", "baddbmm")
            and max(args[-2].shape) >= self.long
        ):
            self.entries[args[-1].device.type] += args[-1].numel() + args[-2].numel()
        return op(*args, **kwargs or {})


def assert_fits_there(fit, answers, columns, device, rtol=1e-5, long=0):
    """`fit(columns)` gives a fitted module, and `answers(module, columns)` arrays."""
    moved = {name: torch.tensor(values, device=device) for name, values in columns.items()}
    with Products(long) as products:
        module = fit(moved)
    assert products.entries.most_common(1)[0][0] == device.type, products.entries
    assert {tensor.device for tensor in (*module.parameters(), *module.buffers())} == {device}
    for found, expected in zip(answers(module, moved), answers(fit(columns), columns), strict=True):
        assert found.device == device
        np.testing.assert_allclose(as_numpy(found), expected, rtol=rtol, atol=rtol * np.abs(expected).max())


def columns_of_every_kind(rows=ROWS):
    rng = np.random.default_rng(0)
    x, u = rng.uniform(size=(2, rows))
    g = np.arange(rows) % 40
    eta = np.sin(5 * x) + u / 2 + rng.normal(0, 0.2, 40)[g]
    time = rng.exponential(np.exp(-eta))
    return {
        "x": x,
        "u": u,
        "g": g,
        "y": eta + rng.normal(0, 0.5, rows),
        "rising": 3 * x**2 + rng.normal(0, 0.5, rows),
        "count": rng.poisson(np.exp(eta)),
        "hit": 1.0 * (rng.logistic(eta) > 0),
        "size": rng.gamma(4, np.exp(eta) / 4),
        "grade": np.digitize(rng.logistic(eta), [-0.5, 1]),
        "time": time.clip(max=2),
        "event": 1.0 * (time < 2),
        "weight": rng.uniform(0.5, 2, rows),
    }


ADDITIVE = {
    "weights": (("y ~ s(x) + te(x, u, k=3) + offset(log(weight))",), {"weights": "weight"}),
    "groups": (("y ~ re(g) + s(x, by=C(g), k=5)",), {}),
    "series": (("y ~ s(x) + u + re(g)",), {"ar1": True}),
    "monotone": (("rising ~ s(x, monotone='increasing')",), {}),
    "poisson": (("count ~ s(x) + u + re(g)", "poisson"), {}),
    "probit": (("hit ~ s(x) + u", "binomial", "probit"), {}),
    "negative binomial": (("count ~ s(x) + u", "negative_binomial"), {}),
    "gamma": (("size ~ s(x) + u", "gamma"), {}),
    "ordered": (("grade ~ s(x)", "ordered"), {}),
    "cox": (("Surv(time, event) ~ s(x) + u", "cox"), {}),
    "any distribution": (({"loc": "y ~ s(x) + u", "scale": "~ u"}, torch.distributions.Normal), {}),
}


def predictions(gam, columns):
    return gam.predict(columns), *gam.interval(columns)


@pytest.mark.parametrize("name", ADDITIVE)
def test_an_additive_model(name, device):
    arguments, options = ADDITIVE[name]
    assert_fits_there(lambda data: GAM(*arguments).fit(data, **options), predictions, columns_of_every_kind(), device)


def test_a_long_table(device, monkeypatch):
    monkeypatch.setattr(predictors, "_LONG", 100)
    columns = columns_of_every_kind(4000)
    assert_fits_there(lambda data: GAM("hit ~ s(x) + u", "binomial").fit(data), predictions, columns, device)


def test_a_model_on_the_device_fits_a_data_frame_there(device):
    with Products() as products:
        gam = GAM("y ~ re(g) + s(x)").to(device).fit(columns_of_every_kind())
    assert products.entries.most_common(1)[0][0] == device.type
    assert "s(x)" in gam.summary()


def test_a_model_matrix_of_ones_own(device):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 8))
    y = X @ rng.normal(size=8) + rng.normal(size=60)
    ridge = [tc.smoothing.Penalty(np.eye(8))]
    expected = tc.smoothing.reml(X, y, ridge)
    with Products() as products:
        found = tc.smoothing.reml(*(torch.tensor(values, device=device) for values in (X, y)), ridge)
    assert set(products.entries) == {device.type}
    assert found.coef.device == found.edf.device == device
    np.testing.assert_allclose(as_numpy(found.coef), expected.coef, rtol=1e-6)


def test_an_emulator(device):
    _, design, outputs = every_problem.runs(20)
    assert_fits_there(
        lambda data: tc.Emulator().fit(data["design"], data["outputs"]),
        lambda emulator, data: (
            emulator.mean(data["design"] * 0.99 + 0.01),
            emulator.var(data["design"] * 0.99 + 0.01),
        ),
        {"design": design, "outputs": outputs},
        device,
        rtol=1e-3,
    )


@pytest.mark.parametrize("formula", ["y ~ s(x, k=5)", "Surv(time, event) ~ x"])
def test_a_transformation_model(formula, device):
    assert_fits_there(
        lambda data: tc.conditional.TransformationModel(formula).fit(data),
        lambda model, data: (model.log_prob(data), *model.cross_fit(data, folds=2)),
        columns_of_every_kind(600),
        device,
        rtol=1e-4,
        long=600,  # the small regression of each pass stays on the host
    )


@pytest.mark.parametrize(("formula", "chart"), [("hit ~ x", True), ("Surv(time, event) ~ x", False)])
def test_marginal_slopes(formula, chart, device):
    columns = columns_of_every_kind(1500)
    columns["z"] = np.random.default_rng(1).normal(columns["u"])
    assert_fits_there(
        lambda data: tc.conditional.MarginalSlope(formula, "z", given="u", chart=chart).fit(data),
        lambda model, data: model.interval(data),
        columns,
        device,
    )


def test_a_conditional_covariance(device):
    z, a = every_problem.scores()
    assert_fits_there(
        lambda data: tc.conditional.ConditionalCovariance().fit(data["z"], data["a"]),
        lambda model, data: (model.mean(data["a"]), model.covariance(data["a"])),
        {"z": z, "a": a},
        device,
    )


ON_FLOAT32 = {
    "additive": lambda data: GAM("count ~ s(x) + s(u, y, k=8) + log(size)", "poisson").fit(data).interval(data)[0],
    "transformation": lambda data: tc.conditional.TransformationModel("y ~ x").fit(data).log_prob(data),
    "slope": lambda data: tc.conditional.MarginalSlope("hit ~ x", "y", chart=False).fit(data).predict(data),
    "covariance": lambda data: tc.conditional.ConditionalCovariance().fit(data["y"], data["x"]).mean(data["x"]),
    "emulator": lambda data: tc.Emulator().fit(data["x"][:30], data["rising"][:30]).mean(data["x"][:30, None]),
    "local-linear": lambda data: tc.preimage.LocalLinear().fit(data["x"], data["y"]).predict(data["x"]),
    "model matrix": lambda data: tc.smoothing.reml(data["x"][:, None], data["y"], []).coef,
}


@pytest.mark.parametrize("name", ON_FLOAT32)
def test_a_device_without_float64_gets_the_fit_from_the_cpu(name, device, pretend, monkeypatch):
    columns = {key: values.astype(np.float32) for key, values in columns_of_every_kind(200).items()}
    expected = ON_FLOAT32[name](columns)
    monkeypatch.setattr(pretend_device.hardware, "has_float64", False)
    found = ON_FLOAT32[name]({key: torch.tensor(values, device=device) for key, values in columns.items()})
    assert (found.device, found.dtype) == (device, torch.float32)
    np.testing.assert_allclose(as_numpy(found), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("make", [tc.Emulator, tc.preimage.LocalLinear])
def test_an_emulator_that_was_fitted_there_serves_a_problem_anywhere(make, device):
    params, design, outputs = every_problem.runs(20)
    data = tc.Dataset(np.arange(outputs.shape[1]), outputs[0], 0.1)

    def problem(place):
        emulator = make().fit(*(torch.tensor(values, device=place) for values in (design, outputs)))
        return tc.Problem(tc.Constraint(tc.Comparison(data, emulator.model(params)), [emulator.term(params)]))

    rows = (design[:3] + design[3:6]) / 2
    expected = problem("cpu").log_posterior(rows)
    moved = problem(device)
    np.testing.assert_allclose(moved.log_posterior(rows), expected, rtol=1e-3)
    np.testing.assert_allclose(moved.to(device).log_posterior(rows), expected, rtol=1e-3)

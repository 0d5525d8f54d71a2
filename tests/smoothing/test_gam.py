import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import integrate, interpolate, special, stats

import torchcal as tc
from torchcal.smoothing import GAM

FULL = "y ~ w + f + s(z, k=8) + s(x, by=g, k=4) + re(g) + s(t, period=24, k=6) + te(u, v, k=3)"


def data(n=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((n, 6)), columns=list("xzwuvt"))
    group, frame["t"], frame["f"] = rng.integers(0, 8, n), 24 * frame.t, rng.choice(["a", "b", "c"], n)
    frame["g"] = [f"g{i}" for i in group]
    frame["truth"] = (
        np.sin(5 * frame.z) + np.cos(group) * np.sin(4 * frame.x) + 0.2 * group + np.cos(frame.t * np.pi / 12)
    ) + (2 * frame.u * frame.v**2 + frame.w + (frame.f == "b"))
    frame["y"] = frame.truth + 0.3 * rng.normal(size=n)
    return frame


@pytest.fixture(scope="module")
def gam():
    return GAM(FULL).fit(data())


def test_it_recovers_the_truth_with_intervals_that_cover(gam):
    new = data(2000, seed=1)
    np.testing.assert_allclose(gam.predict(data()), gam.result.fitted, atol=1e-10)
    # The error of a linear smoother with edf degrees of freedom is about σ √(edf/n).
    assert gam.converged and (gam.predict(new) - new.truth).std() < 1.5 * 0.3 * np.sqrt(gam.result.edf.sum() / 400)
    # Errors have about 50 independent directions, and σ has a relative error of 4%: these are three standard errors.
    assert new.truth.between(*gam.interval(new)).mean() > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 50)
    assert new.y.between(*gam.interval(new, observation=True)).mean() == pytest.approx(0.95, abs=0.03)


def test_a_smooth_is_the_spline_that_penalises_its_integrated_curvature():
    x = np.r_[0, np.random.default_rng(0).random(58), 1]
    y = np.sin(6 * x) + 0.2 * np.random.default_rng(1).normal(size=60)
    gam, grid = GAM("y ~ s(x, k=12)").fit({"x": x, "y": y}), np.linspace(0, 1, 50)
    knots = np.quantile(x, np.linspace(0, 1, 10))
    B = interpolate.BSpline(np.pad(knots, 3, "edge"), np.eye(12), 3)
    S = integrate.quad_vec(lambda u: np.outer(B(u, 2), B(u, 2)), 0, 1, points=knots)[0]
    coef = np.linalg.solve(B(x).T @ B(x) + np.exp(gam.result.log_lambda[0]) * S, B(x).T @ y)
    np.testing.assert_allclose(gam.predict({"x": grid}), B(grid) @ coef, atol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ x * f + w", "y ~ 0 + f + f:x + w"])
def test_linear_terms_are_least_squares(formula):
    d = data(60)
    a, b, c = (1.0 * (d.f == level) for level in "abc")
    columns = {"Intercept": d.x**0, "x": d.x, "f[b]": b, "f[c]": c, "w": d.w, "x:f[b]": b * d.x, "x:f[c]": c * d.x}
    if "0" in formula:
        columns = {"f[a]": a, "f[b]": b, "f[c]": c, "w": d.w, "f:x[a]": a * d.x, "f:x[b]": b * d.x, "f:x[c]": c * d.x}
    X = np.column_stack(list(columns.values()))
    coef, (rss,), *_ = np.linalg.lstsq(X, d.y)
    covariance, gam = rss / 53 * np.linalg.inv(X.T @ X), GAM(formula).fit(d)
    assert list(gam.coefficients()) == list(columns)
    np.testing.assert_allclose(list(gam.coefficients().values()), np.c_[coef, np.sqrt(np.diag(covariance))])
    upper = X @ coef + stats.t.ppf(0.95, 53) * np.sqrt(np.diag(X @ covariance @ X.T))
    np.testing.assert_allclose(gam.interval(d, 0.9)[1], upper)


@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("binomial", "probit"), ("poisson", None)])
def test_counts_with_weights_and_offsets(family, link):
    rng, d = np.random.default_rng(0), data().assign(n=30)
    eta = np.sin(5 * d.z) + d.w + 2 * (family == "poisson")
    mean = {"logit": special.expit, "probit": special.ndtr, None: np.exp}[link](eta)
    d["y"] = rng.poisson(mean) if family == "poisson" else rng.binomial(30, mean) / 30
    gam = GAM("y ~ s(z) + offset(w)", family, link).fit(d, weights=None if family == "poisson" else "n")
    lower, upper = gam.interval(d, 0.9999)
    assert mean.between(lower, upper).all() and abs(gam.predict(d, link=True) - eta).max() < 0.2
    np.testing.assert_allclose(gam.predict(d), gam.result.fitted)


def test_cyclic_numeric_by_and_random_slopes(gam):
    np.testing.assert_allclose(gam.predict(data().eval("t = t + 48")), gam.result.fitted, atol=1e-9)
    d = data().rename(columns={"z": "the z"})
    slopes = d.g.str[1].astype(int) - 3.5
    truth = d.w * (2 + np.sin(3 * d["the z"])) + slopes * d.x
    d["y"] = truth + 0.01 * np.random.default_rng(0).normal(size=len(d))
    fitted = GAM("y ~ s(`the z`, by=w) + re(g, by=x)").fit(d)
    assert abs(fitted.predict(d) - truth).max() < 0.02
    np.testing.assert_allclose(fitted.terms["re(g, by=x)"].coef.detach(), np.arange(8) - 3.5, atol=0.02)


@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (-1e7, 1e9), (1, 1e7)])
def test_units_and_origins_change_nothing_else(gam, factor, shift):
    d = data()
    d[list("xzwuvy")] = factor * d[list("xzwuvy")] + shift
    d["t"] += shift
    moved = GAM(FULL).fit(d)
    np.testing.assert_allclose((moved.predict(d) - shift) / factor, gam.result.fitted, atol=1e-4)
    np.testing.assert_allclose(
        np.ptp(moved.interval(d), axis=0) / abs(factor), np.ptp(gam.interval(data()), axis=0), atol=1e-4
    )


def test_skewed_covariates_outliers_tiny_noise_and_tiny_groups():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 3, 500)
    assert GAM("y ~ s(x, k=20)").fit({"x": x, "y": np.tanh(x) + 0.1 * rng.normal(size=500)}).result.scale < 0.015
    x = np.r_[rng.random(499), 1e7]
    assert GAM("y ~ s(x)").fit({"x": x, "y": np.sin(6 * x) + 0.1 * rng.normal(size=500)}).result.scale < 0.015
    x = rng.random(500)
    assert GAM("y ~ s(x)").fit({"x": x, "y": x**3 + 1e-9 * rng.normal(size=500)}).result.scale < 1.5e-18
    x = 0.1 * np.arange(500)  # ten phases, each repeated with rounding errors
    assert GAM("y ~ s(x, period=1)").fit({"x": x, "y": np.sin(2 * np.pi * x) + 0.1 * rng.normal(size=500)}).converged
    d = data(200).assign(g=pd.Categorical(np.r_[np.arange(70), np.zeros(130, dtype=int)]))
    assert GAM("y ~ s(x) + s(x, by=g, k=4)").fit(d).converged


def test_an_unseen_level_is_named_and_its_terms_can_be_left_out(gam):
    new = data(5, seed=1).assign(g="stranger")
    with pytest.raises(tc.InputError, match=r"'f' has 1 level.*'stranger'.*exclude="):
        gam.predict(new.assign(f="stranger"))
    grouped, known = ["s(x, by=g, k=4)", "re(g)"], new.assign(g="g3")
    expected = gam.predict(known) - sum(gam.effect(term, known)[0] for term in grouped)
    np.testing.assert_allclose(gam.predict(new, exclude=grouped), expected)
    for unknown in (new, new.assign(g=None), new.drop(columns="g")):
        np.testing.assert_allclose(gam.predict(unknown), expected)


def test_levels_are_matched_by_value():
    d = data().assign(g=lambda d: d.g.str[1].astype(int))
    gam = GAM("y ~ s(g, bs='re') + s(x, by=C(g), k=4)").fit(d)
    reordered = d.assign(g=pd.Categorical(d.g.astype(float), np.arange(9.0)[::-1]))
    np.testing.assert_allclose(gam.predict(reordered), gam.result.fitted)


def test_save_and_load(gam, tmp_path):
    gam.save(path := tmp_path / "gam.nc")
    loaded, new = GAM.load(path), data(20, seed=1)
    np.testing.assert_array_equal(loaded.interval(new), gam.interval(new))
    assert loaded.summary() == gam.summary()
    (line := GAM("y ~ x").fit(new)).save(path)
    assert GAM.load(path).summary() == line.summary()


def test_the_summary_and_the_plot_show_the_fit(gam):
    assert all(label in gam.summary() for label in [*gam.terms, "Converged", f"{gam.result.edf.sum():.2f}"])
    figure = gam.plot()
    panels = {axes.get_title(): axes for axes in figure.axes if axes.get_title()}
    assert set(panels) == set(gam.terms) - {"Intercept"}
    z, drawn = panels["s(z, k=8)"].lines[0].get_data()
    np.testing.assert_allclose(drawn, gam.effect("s(z, k=8)", {"z": z})[0])
    error = gam.effect("f", {"f": ["c"]})[1]
    ((low, _), (high, _)), _ = panels["f"].collections[0].get_segments()
    np.testing.assert_allclose(high - low, 2 * stats.t.ppf(0.975, gam.result.freedom) * error)
    rising = data().eval("y = y + 3 * (f == 'c')").rename(columns={"z": "$^$"})
    (figure := GAM("y ~ f + s(`$^$`)").fit(rising).plot()).savefig(io.BytesIO(), dpi=20)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["c", "b"]  # upwards, and not by size


def test_terms_are_modules_and_pyro_priors(gam):
    d = data()
    np.testing.assert_allclose(sum(term(d) for term in gam.terms.values()).detach(), gam.result.fitted, atol=1e-10)
    term = gam.terms["s(z, k=8)"]
    z = torch.tensor([0.2, 0.7], dtype=torch.float64, requires_grad=True)
    assert [name for name, _ in term.named_parameters()] == ["coef"]
    assert torch.autograd.gradcheck(lambda z: term({"z": z}), z)

    def model():
        mean = sum(t(d, pyro.sample(label, t.prior(unpenalised_sd=1e6))) for label, t in gam.terms.items())
        pyro.sample(
            "y", pyro.distributions.Normal(mean, gam.result.scale**0.5).to_event(1), obs=torch.tensor(d.y.values)
        )

    # The fit is the mode of this Pyro program.
    held = {label: t.coef for label, t in gam.terms.items()}
    log_joint = pyro.poutine.trace(pyro.condition(model, held)).get_trace().log_prob_sum()
    assert all(gradient.abs().max() < 1e-6 for gradient in torch.autograd.grad(log_joint, list(held.values())))


def test_separation_by_a_smooth_is_not_converged():
    x = np.linspace(-2, 2, 100)
    with pytest.warns(tc.ConvergenceWarning, match="separation"):
        gam = GAM("y ~ s(x)", "binomial").fit({"x": x, "y": abs(x) < 1})
    assert not gam.converged and "NOT CONVERGED" in gam.summary()


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("y ~ s(x)", {"x": lambda d: d.x.where(d.index != 3)}, "'x' has 1 missing.*row 3"),
        ("y ~ f", {"f": lambda d: d.f.where(d.index != 3)}, "'f' has 1 missing"),
        ("y ~ x", {"y": np.inf}, "'y' is infinite"),
        ("y ~ s(x)", {"x": 2.0}, "'x' is constant"),
        ("y ~ x", {"x": 0.1}, "'x' is constant"),
        ("y ~ re(g)", {"g": "one"}, "'g' is constant"),
        ("y ~ re(g)", {"g": np.arange(80)}, "one row for each level"),
        ("y ~ s(x)", {"x": lambda d: d.x.where(d.index != 3, 1e30)}, "Remove outliers"),
        ("y ~ s(x)", {"y": 0.1}, "response is constant"),
        ("y ~ s(x)", {"x": lambda d: d.x.round()}, "too few distinct"),
        ("y ~ x + s(x)", {}, r"not identifiable: the straight part of s\(x\)"),
        ("y ~ x + w", {"w": lambda d: 3 * d.x + 1}, "not identifiable: w"),
        ("y ~ x", {"x": lambda d: d.x.astype(str)}, "numbers as text"),
        ("y ~ s(f)", {}, r"must hold numbers.*re\(f\)"),
        ("y ~ x", {"x": "1/2/2020"}, "dates as text"),
        ("y ~ s(x, by=g)", {"g": np.arange(80) % 4}, r"by=C\(g\)"),
        ("y ~ s(t, bs='cc')", {"t": np.arange(80) % 12 + 1}, "period=12"),
        ("y ~ s(nope)", {}, "no column 'nope'"),
        ("y ~ s(x, df=3)", {}, "unknown option df"),
        ("y ~ s(x, k=2)", {}, "3 or more"),
        ("y ~ s(x, z, bs='cr')", {}, "thin plate"),
        ("y ~ s(x):f", {}, "Cannot read"),
        ("y ~ erf(x)", {}, "Compute anything else"),
        ("y ~ s(x, k=print(1))", {}, "Cannot read k="),
        ("y ~ s(x", {}, "Cannot read the formula"),
        ("s(x)", {}, "looks like"),
    ],
)
def test_bad_input_names_its_cause(formula, changes, message):
    with pytest.raises(tc.InputError, match=message):
        GAM(formula).fit(data(80).assign(**changes))


@pytest.mark.parametrize(
    ("formula", "outcome", "culprit"),
    [("y ~ s(z) + x", lambda d: d.x > 0.5, "x"), ("y ~ s(z) + f", lambda d: (d.f == "c") | (d.w > 0.5), r"f\[c\]")],
)
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_perfect_separation_names_the_term(formula, outcome, culprit, link):
    with pytest.raises(tc.InputError, match=f"as {culprit} goes to infinity.*separation"):
        GAM(formula, "binomial", link).fit(data().assign(y=outcome))


def test_it_is_loaded_on_first_use_and_without_matplotlib():
    code = (
        "import sys, torchcal as tc; assert 'formulaic' not in sys.modules; "
        "tc.smoothing.GAM, tc.empirical_bayes; assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_would_be_misread_is_refused():
    d = data()
    ages = ["?", *map(str, np.resize(np.arange(20, 60), len(d) - 1))]
    for mistake, message in [
        (lambda: GAM("y ~ x + x^2"), "power of a column"),
        (lambda: GAM("y ~ `my x`**2"), "power of a column"),
        (lambda: GAM("y ~ x + (1 | g)"), r"re\(g\)"),
        (lambda: GAM("y ~ x", d), "data go to"),
        (lambda: GAM("y ~ age").fit(d.assign(age=ages)), "numbers as text"),
        (lambda: GAM("y ~ x", "binomial").fit(d.assign(y=d.y.rank(pct=True))), "numbers of trials"),
        (lambda: GAM("y ~ x", "poisson").fit(d.assign(y=d.y.abs())), "whole number"),
        (lambda: GAM("y ~ x").fit({"y": d.y, "x": d.x.sort_values()}), "another order"),
        (lambda: GAM("y ~ x").fit(d, d.x.abs().sort_values()), "another order"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            mistake()


def test_dotted_names_squared_sums_and_single_values():
    d = data().rename(columns={"x": "Sepal.Length", "z": "m^2"})
    gam = GAM("y ~ s(Sepal.Length, k=4) + (`m^2` + g)^2").fit(d)
    assert len(gam.terms) == 5
    rows = d[:2].assign(g="g1")
    new = {"g": "g1", "Sepal.Length": rows["Sepal.Length"], "m^2": rows["m^2"]}
    np.testing.assert_array_equal(gam.predict(new), gam.predict(rows))
    np.testing.assert_allclose(gam.predict(rows.iloc[0].to_dict()), gam.predict(rows)[:1])


def test_rows_of_zero_weight_do_not_move_the_knots():
    frame = data()
    padded = pd.concat([frame.assign(n=1), frame.assign(n=0, z=frame.z - 999)])
    fits = GAM("y ~ s(z)").fit(frame), GAM("y ~ s(z)").fit(padded, "n")
    np.testing.assert_allclose(*(fit.interval(frame) for fit in fits), atol=1e-4)


def test_a_factors_slopes_beside_a_smooth_are_contrasts():
    frame = data().assign(b=lambda d: d.z * (d.f == "b"), c=lambda d: d.z * (d.f == "c"))
    fits = (GAM(f"y ~ s(z) + f + {slopes}").fit(frame) for slopes in ("f:z", "b + c"))
    np.testing.assert_allclose(*(fit.predict(frame) for fit in fits), atol=1e-6)

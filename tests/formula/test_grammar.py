"""What a formula can say, against least squares on columns that the test computes."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import torchcal as tc
from torchcal.smoothing import GAM

RNG = np.random.default_rng(0)
D = pd.DataFrame({"x": RNG.lognormal(size=120), "z": RNG.random(120), "y": RNG.lognormal(size=120)})
D = D.assign(g=RNG.choice(list("ab"), 120), h=RNG.choice(list("uvw"), 120), f=RNG.choice(list("pq"), 120))
D["the z"] = D.z


def least_squares(y, *columns):
    X = np.column_stack([np.ones(len(y)), *columns]).astype(float)
    return X @ np.linalg.lstsq(X, y)[0]


def cells(frame, *factors):
    return pd.get_dummies(frame[list(factors)].sum(axis=1)).to_numpy()


@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("log(x) + sqrt(`the z`)", [np.log(D.x), np.sqrt(D.z)]),
        ("I(x^2 + 1/z) + exp(-z)", [D.x**2 + 1 / D.z, np.exp(-D.z)]),
        ("I(-x^2 * z) + sin(2 * pi * z) + I(x > 1)", [-(D.x**2) * D.z, np.sin(2 * np.pi * D.z), D.x > 1]),
        ("poly(x, 3) + log(z):g", [D.x, D.x**2, D.x**3, cells(D, "g") * np.log(D[["z"]].to_numpy())]),
        ("g * poly(z, degree=2)", [cells(D, "g") * D[["z"]].to_numpy() ** p for p in range(3)]),
        ("g:h", [cells(D, "g", "h")]),
        ("0 + g:h", [cells(D, "g", "h")]),
        ("f + g:h", [cells(D, "f"), cells(D, "g", "h")]),
        ("g:h + g:f", [cells(D, "g", "f"), cells(D, "g", "h")]),
        ("g + g:h:f", [cells(D, "g", "h", "f")]),
        ("x + x:g:h", [cells(D, "g", "h") * D[["x"]].to_numpy()]),
    ],
)
def test_linear_terms(terms, columns):
    gam = GAM(f"y ~ {terms}").fit(D)
    assert_allclose(gam.predict(D), least_squares(D.y, *columns), atol=1e-8)
    assert len(gam.coefficients()) == len(gam.result.coef)


def test_a_polynomial_continues_beyond_the_data():
    beyond = np.array([-1.0, 3.0])
    assert_allclose(GAM("y ~ poly(z, 3)").fit(D).predict({"z": beyond}), np.polyval(np.polyfit(D.z, D.y, 3), beyond))


def test_functions_of_the_response_in_offsets_and_in_smooths():
    computed = D.assign(y=np.log(D.y), x=np.log(D.x), z=np.sqrt(D.z))
    gam = GAM("log(y) ~ s(log(x), k=5) + offset(sqrt(z))").fit(D)
    assert_allclose(gam.interval(D), GAM("y ~ s(x, k=5) + offset(z)").fit(computed).interval(computed))
    x = torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: gam({"x": x, "z": 0.3}), x)
    assert_allclose(GAM("y ~ I(z^2)").fit(D).predict({"z": [1, 2]}, exclude="I(z^2)"), D.y.mean())


@pytest.mark.parametrize("terms", ["g:h", "g * h"])
def test_an_empty_cell_is_fitted_round_and_not_predicted(terms):
    frame = D[(D.g != "b") | (D.h != "w")]
    gam = GAM(f"y ~ {terms}").fit(frame)
    assert_allclose(gam.predict(frame), frame.groupby(["g", "h"]).y.transform("mean"))
    with pytest.raises(tc.InputError, match="no row with"):
        gam.predict({"g": "b", "h": "w"})


DAYS = RNG.integers(0, 400, 120)
STAMPS = pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(DAYS, "D"))


@pytest.mark.parametrize(
    ("column", "unit"),
    [
        (STAMPS, 1),
        (STAMPS.dt.date, 1),
        (STAMPS.dt.tz_localize("Asia/Tokyo"), 1),
        (STAMPS.to_numpy().astype("datetime64[D]"), 1),
        (STAMPS.dt.to_period("D"), 1),
        (STAMPS.dt.strftime("%Y-%m-%d"), 1),
        (STAMPS - STAMPS.min(), 1),
        ([datetime.time(*divmod(int(n), 60)) for n in DAYS], 1440),
        ([f"{n // 60}:{n % 60:02}" for n in DAYS], 1440),
    ],
)
def test_any_date_or_time_is_a_number_of_days(column, unit):
    frame = {"t": column, "y": D.y}
    gam = GAM("y ~ t").fit(frame)
    assert_allclose(gam.predict(frame), least_squares(D.y, DAYS))
    assert gam.coefficients()["t"][0] == pytest.approx(unit * np.polyfit(DAYS, D.y, 1)[0])


def test_one_kind_of_date_predicts_for_another():
    gam = GAM("y ~ s(t, k=4)").fit({"t": STAMPS, "y": D.y})
    for moment in (STAMPS[0].date(), STAMPS[0].isoformat(), STAMPS[0].to_datetime64()):
        assert_allclose(gam.predict({"t": moment}), gam.result.fitted[0])


def test_mgcvs_spellings():
    frame = D.assign(y=D.y + 3 * D.z * (D.h == "u"), n=D.h.map(ord), both=D.g + D.h)
    for theirs, ours in [
        ("s(z, h, bs='re') + s(x, k=-1)", "re(h, by=z) + s(x)"),
        ("s(g, as.factor(n), bs='re')", "re(both)"),
    ]:
        assert_allclose(*(GAM(f"y ~ {terms}").fit(frame).predict(frame) for terms in (theirs, ours)), atol=1e-5)
    gam = GAM("y ~ s(z, h, bs='fs', m=1, k=5)").fit(frame)
    assert len(gam.result.log_lambda) == 2
    assert_allclose(gam.predict(frame, exclude="s(z,h)"), gam.result.coef[0])
    with pytest.raises(tc.InputError, match="but have 'H'"):
        gam.predict(frame.rename(columns={"h": "H"}))


def test_successes_and_failures():
    rng = np.random.default_rng(1)
    trials = rng.integers(0, 9, 120)
    frame = D.assign(hits=rng.binomial(trials, 0.3), n=trials)
    pooled = frame.groupby("h").hits.transform("sum") / frame.groupby("h").n.transform("sum")
    gam = GAM("cbind(hits, n - hits) ~ h", "binomial").fit(frame)
    assert_allclose(gam.predict(D), pooled)
    assert (gam.sample(frame, 5, seed=0)[:, trials > 0] <= trials[trials > 0]).all()


def test_a_file_is_a_frame(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("Run 7\n" + D.to_csv(sep=";", decimal=",", index=False))
    assert_allclose(GAM("y ~ log(x) + g").fit(path).predict(path), GAM("y ~ log(x) + g").fit(D).predict(D))
    D.astype(object).assign(x=lambda d: d.x.where(d.index != 3, "?")).to_csv(path, index=False)
    with pytest.raises(tc.InputError, match=r"[Ll]ine 5"):
        GAM("y ~ log(x)").fit(path)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ log(z - 0.5)", r"log\(z - 0.5\) is not a finite number in row \d+, where z is"),
        ("y ~ .", "Name them"),
        ("y ~ s(x) * g", "by=f"),
        ("y ~ s(x, by=g, id=1)", "bs='fs'"),
        ("y ~ te(x, z, d=c(1, 1))", "margin of its own"),
        ("y ~ log(g)", "must hold numbers"),
        ("y ~ log(x, 2)", "one argument"),
        ("y ~ I(__import__('os').getcwd())", "Cannot read"),
        ("y ~ I(x if z else 0)", "Cannot read"),
        ("y ~ poly(x, 2, raw=TRUE)", "plain powers"),
        ("cbind(x, z) ~ g", "binomial"),
        ("Surv(x, z) ~ g", "cox"),
        ("y ~ s(x, ``k=5)", "Cannot read"),
        ("y ~ s(x, k={[1]})", "Cannot read"),
        ("y ~ s(x, k=999999999)", "limit"),
        ("y ~ " + "*".join(f"v{i}" for i in range(25)), "too large"),
        ("y ~ (x + z)^50", "too large"),
        ("y ~ s(z, period=1, monotone='increasing')", "cyclic"),
        ("y ~ gp(z, kernel='cauchy')", "no kernel 'cauchy'"),
    ],
)
def test_what_cannot_be_computed_is_refused(formula, message):
    with pytest.raises(tc.InputError, match=message):
        GAM(formula).fit(D)

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from scipy.special import expit, log_ndtr, ndtr
from slopes import SLOPES, cohort, correlation, index

import torchcal as tc
from torchcal.conditional import MarginalSlope

GRID, BOTH = {"a": np.array([-0.7, 0, 0.7])}, ["z1", "z2"]
SURVIVAL = "Surv(entry, exit, event) ~ a"


def errors(model, slopes=SLOPES):
    """Of q at three points and of each r, in standard errors."""
    q, r = model.index(GRID, 1.0 if model.is_survival else None), model.slopes(GRID)
    return np.r_[(q.value - index(GRID["a"])) / q.se, (r.value[0] - slopes[: len(model.scores)]) / r.se[0]]


@pytest.fixture(scope="module")
def charted():
    frame = cohort(2000)
    return frame, MarginalSlope("y ~ s(a, k=5)", BOTH).fit(frame)


@pytest.fixture(scope="module")
def survival():
    frame = cohort(3000, skewed=False, late=True)
    return frame, MarginalSlope(SURVIVAL, BOTH, chart=False).fit(frame)


def test_skewed_scores_are_calibrated(charted):
    frame, model = charted
    assert model.converged and (abs(errors(model)) < 3.5).all()
    assert np.std(model.calibrated_scores(frame) - frame[["true1", "true2"]].to_numpy()) < 0.1
    assert_allclose(model.score_covariance(GRID)[:, 0, 1], correlation(GRID["a"]), atol=0.12)
    r = model.slopes(GRID)
    assert f"z2: charted, slope {r.value[0, 1]:.3f} +- {r.se[0, 1]:.3f}" in model.summary()


def test_the_binary_fit_is_the_maximum_likelihood():
    frame = cohort(1500, skewed=False)
    model = MarginalSlope("y ~ a", BOTH, chart=False).fit(frame)
    z, S, a = model.calibrated_scores(frame), model.score_covariance(frame), frame.a.to_numpy()

    def eta(b):
        return np.sqrt(1 + S @ b[2:] @ b[2:]) * (b[0] + b[1] * a) + z @ b[2:]

    best = optimize.minimize(lambda b: -log_ndtr(np.where(frame.y, 1, -1) * eta(b)).sum(), np.zeros(4)).x
    assert_allclose(model.predict(frame), ndtr(eta(best)), atol=1e-4)
    assert_allclose(model.predict(frame[["a"]], marginal=True), ndtr(best[0] + best[1] * a), atol=1e-4)


def test_the_survival_fit_is_the_maximum_likelihood_of_its_own_curves(survival):
    """The density comes from differences of predicted survival. No unpenalised coefficient can raise it."""
    frame, model = survival

    def log_likelihood():
        times = frame.entry, frame.exit, frame.exit * (1 + 1e-5), frame.exit * (1 - 1e-5)
        entry, leave, later, earlier = (model.predict(frame.assign(exit=t)) for t in times)
        return np.log(np.where(frame.event, earlier - later, leave) / entry).sum()

    coef, best = model.beta.value.detach().numpy(), log_likelihood()
    for i in (0, 1, 2, -2, -1):
        for change in (-2e-3, 2e-3):
            model.beta.assign(coef + change * np.eye(len(coef))[i])
            assert log_likelihood() < best
    model.beta.assign(coef)


def test_survival_curves(survival):
    frame, model = survival
    times = np.array([0, 1e-9, 0.3, 1, 3, 1e9])
    curves, (lower, upper) = model.predict(frame[:4], times=times), model.interval(frame[:4], times=times)
    assert curves.shape == (4, 6) and (curves[:, 0] == 1).all() and (np.diff(curves) <= 0).all()
    assert (lower <= curves).all() and (curves <= upper).all() and (lower < upper)[:, 2:5].all()
    q = model.index(GRID, times[2:5])
    assert (abs(q.value - index(GRID["a"][:, None], times[2:5])) < 3.5 * q.se).all()
    rescaled = frame.assign(entry=1e6 * frame.entry, exit=1e6 * frame.exit, a=2020 + 1e-2 * frame.a, z1=1e-8 * frame.z1)
    assert_allclose(
        MarginalSlope(SURVIVAL, BOTH, chart=False).fit(rescaled).predict(rescaled), model.predict(frame), 1e-3
    )


@pytest.mark.parametrize("late", [False, True])
def test_times_that_are_recorded_at_the_end_of_a_period(late):
    frame = cohort(6000, K=1, skewed=False, late=late)
    ends = np.ceil(2 * frame.exit) / 2
    grouped = MarginalSlope(SURVIVAL, "z1", chart=False).fit(frame.assign(exit=ends.where(frame.event, frame.exit)))
    exact = MarginalSlope(SURVIVAL, "z1", chart=False).fit(frame)
    times = np.array([0.5, 1, 2])
    q = grouped.index(GRID, times)
    assert (grouped.period, exact.period) == (0.5, None)
    assert (abs(q.value - index(GRID["a"][:, None], times)) < 3.5 * q.se).all()
    assert_allclose(q.se, exact.index(GRID, times).se, rtol=0.25)  # little is lost


def test_what_lies_beyond_follow_up_is_called_a_guess(tmp_path):
    frame = cohort(400, K=1, skewed=False)
    frame = frame.assign(exit=frame.exit.clip(upper=2), event=frame.event & (frame.exit < 2))
    MarginalSlope(SURVIVAL, "z1", chart=False).fit(frame).save(tmp_path / "slope.nc")
    model = MarginalSlope.load(tmp_path / "slope.nc")
    assert "follow-up ends at 2" in model.summary()
    with warnings.catch_warnings(action="error"):
        model.predict(frame)
    for method in (model.predict, model.interval, model.index):
        with pytest.warns(tc.errors.RangeWarning, match="end of follow-up, 2") as caught:
            method(frame, times=[1, 10])
        assert caught[0].filename == __file__


def test_late_entry_does_not_bias_the_marginal_curve():
    frame = cohort(20_000, K=1, skewed=False, late=True, slopes=np.array([1.0, 0]))
    right, naive = (MarginalSlope(SURVIVAL, "z1", chart=False, correct_entry=flag).fit(frame) for flag in (True, False))
    assert abs(errors(right, [1.0])).max() < 3.5 and abs(errors(naive, [1.0])).max() > 6


def test_the_marginal_identity_holds_with_the_conditional_covariance_and_fails_with_the_pooled():
    slopes = np.array([1.0, 1.0])
    frame = cohort(100_000, skewed=False, slopes=slopes)
    model = MarginalSlope("y ~ a", BOTH, given="s(a, k=5)", chart=False).fit(frame)
    z, q, r = model.calibrated_scores(frame), model.index(frame).value, model.slopes(GRID).value[0]
    pooled = ndtr(q * np.sqrt(1 + r @ np.cov(z.T) @ r) + z @ r)

    def worst(risk):
        gaps = (risk - ndtr(q))[np.argsort(frame.a.to_numpy())].reshape(8, -1)
        return abs(gaps.mean(1) / stats.sem(gaps, 1)).max()

    assert worst(model.predict(frame)) < 3.5 and worst(pooled) > 7


def test_slopes_vary_with_covariates():
    def slopes(a):
        return np.c_[0.6 + 0.5 * np.sin(2.5 * a), 0.3 + 0 * a]

    frame = cohort(8000, skewed=False, slopes=slopes)
    r = MarginalSlope("y ~ a", BOTH, slope="s(a, k=6)", chart=False).fit(frame).slopes(GRID)
    assert (abs(r.value - slopes(GRID["a"])) < 3.5 * r.se).all() and r.se.max() < 0.07


@pytest.mark.parametrize("chart", [False, True])
@pytest.mark.parametrize(("formula", "slope"), [("y ~ a", "s(a, k=8)"), ("y ~ s(a, k=4) + g", "g * a")])
def test_the_scores_are_calibrated_on_what_the_slope_adds_to_the_index(formula, slope, chart):
    frame = cohort(2000, K=1, seed=3).assign(g=np.arange(2000) % 2 > 0)
    drift = np.cos(4 * frame.a) if slope.startswith("s") else frame.a * (2 * frame.g - 1)
    model = MarginalSlope(formula, "z1", slope, chart=chart).fit(frame := frame.assign(z1=frame.true1 + drift))
    # What is left is the error of some ten coefficients.
    assert np.std(model.calibrated_scores(frame)[:, 0] - frame.true1) < 2 * np.sqrt(10 / 2000)


def test_weights_and_groups():
    frame = cohort(1500, skewed=False).assign(family=np.arange(1500))

    def fit(frame, **options):
        return MarginalSlope("y ~ a", "z1", chart=False).fit(frame, **options).index(GRID)

    plain = fit(frame)
    assert_allclose(fit(frame, weights=np.full(1500, 7.0)), plain)
    assert_allclose(fit(frame, weights=np.arange(1500) < 1000), fit(frame[:1000]))
    # Copies of a row say nothing new.
    copies = fit(frame.iloc[np.tile(np.arange(1500), 3)], groups="family")
    assert_allclose(copies, fit(frame, groups="family"), atol=2e-4)
    assert_allclose(copies.se, plain.se, rtol=0.1)
    assert (fit(frame, groups=np.arange(1500) % 2).se > 0.9 * plain.se).all()


def test_groups_stay_whole_in_cross_fitting(monkeypatch):
    frame = cohort(300).assign(family=np.arange(300) // 3)
    seen, original = [], tc.conditional.TransformationModel.cross_fit

    def spy(self, *args, folds):
        seen.append(folds)
        return original(self, *args, folds=folds)

    monkeypatch.setattr(tc.conditional.TransformationModel, "cross_fit", spy)
    MarginalSlope("y ~ a", "z1", given="1").fit(frame, groups="family")
    assert len(set(seen[0])) == 5 and not np.ptp(seen[0].reshape(100, 3), axis=1).any()


def test_factors_offsets_quoted_names_and_tensors():
    frame = cohort(600, skewed=False).rename(columns={"a": "my a"})
    frame = frame.assign(sex=np.tile(["f", "m"], 300), o=0.5, **{"my b": np.random.default_rng(1).random(600)})
    model = MarginalSlope("y ~ `my a` + s(`my b`, k=4) + offset(o)", "z1", slope="~ sex").fit(frame)
    assert "sex" in model.given and model.converged
    assert_allclose(model.index(frame.assign(o=1.5)).value - model.index(frame).value, 1)
    columns = {name: torch.tensor(frame[name].to_numpy()) for name in ("my a", "my b", "o")}
    assert isinstance(model.predict(columns, marginal=True), torch.Tensor)


def test_the_scores_are_calibrated_on_computed_terms_as_they_were_written():
    frame = cohort(300, skewed=False)
    assert MarginalSlope("y ~ poly(a, 2) + exp(a)", "z1", chart=False).fit(frame).given == "poly(`a`, 2) + exp(a)"
    with pytest.raises(tc.InputError, match="'z1' can be only one"):
        MarginalSlope("y ~ exp(z1)", "z1")


def test_save_and_load(charted, survival, tmp_path):
    for frame, model in (charted, survival):
        model.save(tmp_path / "slope.nc")
        assert_array_equal(MarginalSlope.load(tmp_path / "slope.nc").interval(frame), model.interval(frame))


@pytest.mark.parametrize("column", ["a", "z1"])
def test_separation_is_loud(column):
    frame = cohort(300, skewed=False)
    with pytest.warns(tc.ConvergenceWarning, match="separat"):
        model = MarginalSlope("y ~ a", "z1", given="1", chart=False).fit(
            frame.assign(y=frame[column] > frame[column].median())
        )
    assert not model.converged


def test_bad_input_is_named(charted):
    frame = cohort(200, late=True)
    for formula, changed, message in [
        ("y ~ a", {"y": frame.y + 1}, "0 or 1"),
        ("y ~ a", {"y": 0}, "every row"),
        ("y ~ a", {"z1": np.nan}, "'z1' has .* missing"),
        ("y ~ a + z1", {}, "'z1' can be only one"),
        ("y ~ a + b", {"b": 2 * frame.a}, "not identifiable"),
        (SURVIVAL, {"entry": frame.exit}, "entry < exit"),
        (SURVIVAL, {"event": 0}, "distinct time"),
        ("Surv(exit) ~ a", {}, "Write Surv"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            MarginalSlope(formula, "z1", chart=False).fit(frame.assign(**changed))
    with pytest.raises(tc.InputError, match="survival model"):
        charted[1].predict(frame, times=1)
    with pytest.raises(tc.InputError, match=r"no column 'z1'.* marginal=True"):
        charted[1].predict(GRID)
    with pytest.raises(tc.InputError, match="given is the right side"):
        MarginalSlope("y ~ a", "z1", given=["a"])
    with pytest.raises(tc.InputError, match="not fitted"):
        MarginalSlope("y ~ a", "z1").predict(frame)


def with_score(law, rows=20_000, slope=1.0):
    """The risk is Φ(a/2 − 2 + slope · z), and `law(a)` is that of z."""
    rng = np.random.default_rng(0)
    a = rng.uniform(-1, 1, rows)
    z = law(a).rvs(rows, random_state=rng) * 1.0
    return pd.DataFrame({"a": a, "z": z, "y": rng.random(rows) < ndtr(a / 2 - 2 + slope * z)})


@pytest.mark.parametrize(
    ("law", "slope", "chart"),
    [(stats.bernoulli(0.04), 2.5, True), (stats.poisson(0.4), 1, True), (stats.lognorm(1), 0.3, False)],
)
def test_scores_that_are_not_normal_are_averaged_over_their_own_distribution(law, slope, chart, tmp_path):
    model = MarginalSlope("y ~ a", "z", chart=chart).fit(with_score(lambda a: law, slope=slope))
    z = law.ppf((np.arange(100_000) + 0.5) / 100_000)
    truth = ndtr(GRID["a"][:, None] / 2 - 2 + slope * z).mean(1)
    q = model.index(GRID)
    assert (abs(q.value - stats.norm.ppf(truth)) < 3.5 * q.se).all() and q.se.max() < 0.03
    assert_allclose(model.predict(GRID, marginal=True), ndtr(q.value))
    model.save(tmp_path / "slope.nc")
    assert_array_equal(MarginalSlope.load(tmp_path / "slope.nc").index(GRID), q)


def test_a_binary_score_beside_a_charted_one():
    frame = with_score(lambda a: stats.bernoulli(0.05), 4000, 2.5)
    frame["other"] = np.exp(frame.a + np.random.default_rng(1).normal(size=4000) / 2)
    model = MarginalSlope("y ~ a", ["z", "other"]).fit(frame)
    assert model.calibration.is_charted == [False, True]
    assert model.predict(frame, marginal=True).mean() == pytest.approx(frame.y.mean(), rel=0.02)


@pytest.mark.parametrize(
    ("law", "slope"),
    [
        (lambda a: stats.bernoulli(expit(a - 3)), 2.5),
        (lambda a: stats.bernoulli(expit(a / 25 - 2)), 2.5),  # too little for a test to see
        (lambda a: stats.poisson(np.exp(a - 1)), 1),
    ],
)
def test_a_discrete_score_whose_frequency_moves(law, slope, tmp_path):
    frame = with_score(law, slope=slope)
    model = MarginalSlope("y ~ a", "z").fit(frame)
    a, z = GRID["a"], np.arange(15)[:, None]
    risks = ndtr(a / 2 - 2 + slope * z)
    q = model.index(GRID)
    assert (abs(q.value - stats.norm.ppf((law(a).pmf(z) * risks).sum(0))) < 3.5 * q.se).all() and q.se.max() < 0.03
    lower, upper = model.interval(GRID | {"z": 1}, 0.9995)
    assert ((lower < risks[1]) & (risks[1] < upper)).all()
    model.save(tmp_path / "slope.nc")
    assert_array_equal(MarginalSlope.load(tmp_path / "slope.nc").interval(frame), model.interval(frame))


def test_a_weak_carrier_effect_is_the_same_where_carriers_are_rare():
    model = MarginalSlope("y ~ a", "z").fit(with_score(lambda a: stats.bernoulli(expit(2 * a - 1)), slope=0.3))
    without, carrier = (stats.norm.ppf(model.predict(GRID | {"z": z})) for z in (0, 1))
    assert np.ptp(carrier - without) < 1e-9


def test_a_rounded_score_that_shifts_is_calibrated_as_a_normal_one():
    frame = cohort(4000, K=1, skewed=False)
    model = MarginalSlope("y ~ a", "z1").fit(frame.assign(z1=(3 * frame.true1 + 4 * frame.a).round()))
    assert model.mixture is None and (abs(errors(model)) < 3.5).all()


def test_a_genotype_that_moves_beside_a_skewed_score():
    frame = with_score(lambda a: stats.binom(2, expit(a - 2)), 4000)
    rng = np.random.default_rng(1)
    other = rng.normal(size=4000)
    frame = frame.assign(other=np.exp(other / 2), y=rng.normal(size=4000) < frame.a / 2 - 2 + frame.z + 0.75 * other)
    q = MarginalSlope("y ~ a", ["other", "z"]).fit(frame).index(GRID)
    a, z = GRID["a"], np.arange(3)[:, None]
    truth = (stats.binom.pmf(z, 2, expit(a - 2)) * ndtr((a / 2 - 2 + z) / 1.25)).sum(0)
    assert (abs(q.value - stats.norm.ppf(truth)) < 3.5 * q.se).all()


def test_the_frequency_of_a_binary_score_is_that_of_logistic_regression():
    frame = with_score(lambda a: stats.bernoulli(0.11 + 0.03 * a), 1500, 1.5)
    model = MarginalSlope("y ~ a", "z").fit(frame)
    a, z = frame.a.to_numpy(), frame.z.to_numpy()
    b = optimize.minimize(lambda b: -stats.bernoulli.logpmf(z, expit(b[0] + b[1] * a)).sum(), np.zeros(2)).x
    frequency = expit(b[0] + b[1] * GRID["a"])
    without, carrier = (model.predict(GRID | {"z": z}) for z in (0, 1))
    assert_allclose(model.predict(GRID, marginal=True), without + frequency * (carrier - without), rtol=1e-3)


def test_a_frequency_that_the_given_terms_cannot_follow_is_refused():
    frame = with_score(lambda a: stats.bernoulli(0.02 + 0.2 * a**2), 4000, 2.5)
    with pytest.raises(tc.InputError, match=r"\['z'\] are so far from normal.* Give that smooths"):
        MarginalSlope("y ~ a", "z").fit(frame)
    q = MarginalSlope("y ~ a", "z", given="s(a)").fit(frame).index(GRID)
    frequency = 0.02 + 0.2 * GRID["a"] ** 2
    truth = (1 - frequency) * ndtr(GRID["a"] / 2 - 2) + frequency * ndtr(GRID["a"] / 2 + 0.5)
    assert (abs(q.value - stats.norm.ppf(truth)) < 3.5 * q.se).all()


def test_copies_of_carriers_and_a_level_without_any():
    frame = with_score(lambda a: stats.bernoulli(0.1 * (a > -0.9)), 2000, 2.5)
    frame = frame.assign(family=np.arange(2000), low=frame.a < -0.9)
    once, thrice = (
        MarginalSlope("y ~ a", "z", given="low").fit(pd.concat([frame] * copies), groups="family") for copies in (1, 3)
    )
    assert_allclose(thrice.index(GRID | {"low": False}).se, once.index(GRID | {"low": False}).se, rtol=0.05)
    row = {"a": [-0.95], "low": True, "z": 0}
    assert once.predict(row, marginal=True) == pytest.approx(once.predict(row), abs=0.005)


def test_a_new_group_gets_the_average_risk_and_a_wide_interval():
    rng = np.random.default_rng(0)
    g, (a, z) = np.arange(4000) % 40, rng.normal(size=(2, 4000))
    effects = rng.normal(0, 0.7, 40)
    y = rng.random(4000) < ndtr((a / 2 - 1 + effects[g]) * 1.25 + 0.75 * z)
    model = MarginalSlope("y ~ a + re(g)", "z", chart=False).fit({"a": a, "g": g, "z": z, "y": y})
    risks = ndtr(GRID["a"][:, None] / 2 - 1 + effects)
    lower, upper = model.interval(GRID | {"g": "new"}, marginal=True)
    assert_allclose(model.predict(GRID, marginal=True), risks.mean(1), atol=4 * np.sqrt(0.25 / 4000))
    assert ((lower[:, None] < risks) & (risks < upper[:, None])).mean() > 0.9
    assert_allclose(model.interval(GRID | {"g": 1}, marginal=True, exclude="re(g)"), [lower, upper])
    assert (np.diff(model.predict({"a": 0, "z": [-1, 0, 1]})) > 0).all()
    assert np.ptp(model.index(GRID | {"g": 1}, exclude=["a"]).value) == 0


def test_a_basis_that_is_too_small_is_in_the_verdict():
    frame = cohort(3000, skewed=False)
    frame["y"] = np.random.default_rng(5).random(3000) < ndtr(np.sin(12 * frame.a) + frame.true1 / 2)
    with pytest.warns(tc.ConvergenceWarning, match=r"basis of s\(a, k=4\) is too small"):
        assert not MarginalSlope("y ~ s(a, k=4)", "z1", chart=False).fit(frame).converged


def test_what_related_rows_share_is_not_taken_for_a_small_basis():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(60), 20)
    a = rng.random(60)[family]
    frame = {"a": a, "z": a + 0.7 * rng.normal(size=60)[family] + rng.normal(size=1200), "y": rng.random(1200) < 0.5}
    assert MarginalSlope("y ~ s(a, k=5)", "z").fit(frame, groups=family).converged


def assert_covers(formula, K, chart, replicates):
    """The slopes are strong enough that intervals without the first stage's share would fail."""
    slopes, found = np.array([1.0, 0.7]), []
    for seed in range(replicates):
        frame = cohort(1000, K, seed, skewed=chart, late="entry" in formula, slopes=slopes)
        found.append(errors(MarginalSlope(formula, BOTH[:K], chart=chart).fit(frame), slopes))
    covered, (low, high) = (np.abs(found) < 1.96).sum(0), stats.binom.interval(0.999, replicates, 0.95)
    print(formula, K, chart, covered / replicates, np.mean(found, 0).round(2), np.std(found, 0).round(2))
    assert (low <= covered).all() and (covered <= high).all()


def test_intervals_cover():
    assert_covers("y ~ a", 2, False, 40)


@pytest.mark.slow
@pytest.mark.parametrize("chart", [False, True])
@pytest.mark.parametrize("K", [1, 2])
@pytest.mark.parametrize("formula", ["y ~ a", "Surv(exit, event) ~ a", SURVIVAL])
def test_intervals_cover_in_every_setting(formula, K, chart):
    assert_covers(formula, K, chart, 100)

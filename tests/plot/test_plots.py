import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from simple import X, comparison, line, normal, problem

import torchcal as tc
from torchcal.workflows import Calibration


def test_each_plot_shows_its_numbers_on_the_axes_given():
    rng, figure = np.random.default_rng(0), Figure()
    band, coverage, ranks, matrix, *traces = figure.subplots(6)
    draws = X + rng.normal(size=(500, 4))
    posterior = tc.Posterior(rng.normal(size=(4, 50, 2)), {"$m": (), "b": ()}, np.zeros((4, 50), bool), "hmc", 0, 0, [])

    assert tc.plot.band(X, draws, band) is figure
    np.testing.assert_allclose(band.lines[0].get_ydata(), np.median(draws, 0))
    tc.plot.coverage(draws, X + np.array([0, 0, 9, 9]), coverage, "$a_{")
    assert coverage.lines[-1].get_ydata()[-1] == 0.5
    tc.plot.ranks(Calibration(np.zeros((40, 1), int), np.zeros(40, int), ["m"], 7, True), [ranks])
    assert ranks.patches[-1].get_data().values.tolist() == [40, 0, 0, 0]
    tc.plot.covariance(problem(None, tc.terms.offset(magnitude=0.1)), [0, 0], ax=matrix)
    np.testing.assert_allclose(matrix.images[0].get_array()[0, 1], 0.01 / np.sqrt(0.02 * 0.0325))
    tc.plot.trace(posterior, axes=traces)
    np.testing.assert_array_equal(traces[1].lines[2].get_ydata(), posterior.chains[2, :, 1])
    figure.savefig(io.BytesIO())


def posterior_of(shapes, columns, messages=()):
    chains = np.random.default_rng(0).normal(size=(4, 50, columns))
    return tc.Posterior(chains, shapes, np.zeros((4, 50), bool), "hmc", 0, 0, list(messages))


def test_a_name_stands_for_all_of_a_parameters_columns():
    posterior = posterior_of({"tau": (), "a": (2,), "ab": ()}, 4)
    assert [ax.get_ylabel() for ax in tc.plot.trace(posterior, "tau").axes] == ["tau"]
    figure = tc.plot.corner(posterior, ["a"], truths={"a[1]": 9.0})
    assert figure.axes[1].lines[-1].get_ydata() == [9, 9] and figure.axes[1].get_ylim()[1] > 9
    assert [ax.get_xlabel() for ax in figure.axes[1:]] == ["a[0]", "a[1]"]
    figure.savefig(io.BytesIO(), dpi=20)


def test_a_fit_is_drawn_at_a_mode_or_at_one_point():
    fitted = problem()
    mode = tc.find_map(fitted)
    for where in (mode, mode.theta):
        median = tc.plot.fit(fitted, where).axes[0].lines[0].get_ydata()
        # The median of 2000 normal draws has a standard error of 1.25 sd/√2000.
        tolerance = 5 * 1.25 * np.sqrt(fitted.covariance(mode.theta).diagonal() / 2000)
        assert (abs(median - fitted.predict(mode.theta)[0]) < tolerance).all()


def test_two_curves_in_one_data_set_are_not_joined():
    x = np.tile(X, 2)
    both = tc.Model(lambda x, m: m * x + x.new_tensor([0, 0, 0, 0, 5, 5, 5, 5]), [normal("m")])
    lower, upper = tc.plot.fit(problem(tc.Comparison(tc.Dataset(x, x, 0.01), both)), np.ones(1)).axes[0].lines[:2]
    np.testing.assert_allclose([lower.get_ydata(), upper.get_ydata()], [X, X + 5], atol=0.01)


def test_a_fit_that_did_not_converge_is_marked():
    for messages, title in ([], ""), (["R-hat is 2"], "NOT CONVERGED"):
        assert tc.plot.fit(problem(), posterior_of({"m": (), "b": ()}, 2, messages)).get_suptitle() == title


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda posterior: tc.plot.fit(posterior, problem()), "not a Posterior first"),
        (lambda posterior: tc.plot.fit(problem(), np.ones((6, 4))), "unknowns are"),
        (lambda posterior: tc.plot.band([1, 2, 3], np.ones((5, 4))), "each draw has shape"),
        (lambda posterior: tc.plot.corner(posterior.samples), "Expected the Posterior"),
        (lambda posterior: tc.plot.corner(posterior, truths=[1, 2]), "truths is a dict"),
        (lambda posterior: tc.predictive.predictive_draws(posterior, problem()), "not a Posterior first"),
        (lambda posterior: tc.plot.trace(posterior, ["M"]), "'M' is not one of"),
    ],
)
def test_slips_are_named(slip, message):
    with pytest.raises(tc.InputError, match=message):
        slip(posterior_of({"m": (), "b": ()}, 2))


def remarks(figure):
    return [text.get_text() for ax in figure.axes for text in ax.texts]


def test_a_long_data_set_is_thinned_and_says_so():
    x = np.linspace(0, 1, 5000)
    long = problem(tc.Comparison(tc.Dataset(x, 2 * x, 0.1), line()), tc.terms.offset(magnitude=0.1))
    figure = tc.plot.fit(long, np.array([2.0, 1.0]))
    shown, median = figure.axes[0].lines[0].get_data()
    assert len(shown) == 2000 and abs(median - 2 * shown - 1).max() < 6 * 1.25 * np.sqrt(0.02 / 2000)
    assert remarks(figure) == remarks(tc.plot.band(x, np.tile(x, (3, 1)))) == ["2,000 of 5,000 points"]
    figure = tc.plot.covariance(long, [2.0, 1.0])
    assert remarks(figure) == ["1,000 of 5,000 points"]
    assert figure.axes[0].images[0].get_array()[0, 999] == pytest.approx(0.5)


def test_constraints_that_are_not_shown_are_not_evaluated():
    calls = []
    models = [tc.Model(lambda x, m, i=i: calls.append(i) or m * x, [normal(f"m{i}")]) for i in range(14)]
    many = tc.Problem([tc.Constraint([comparison(model=model)]) for model in models])
    calls.clear()
    figure = tc.plot.fit(many, np.arange(14.0))
    assert set(calls) == set(range(12)) and figure.get_suptitle() == "The first 12 of 14 comparisons"
    np.testing.assert_allclose(figure.axes[-2].lines[0].get_ydata(), 11 * X, atol=5 * 1.25 * 0.25 / np.sqrt(2000))


def test_many_parameters_are_cut_short_and_say_so(monkeypatch):
    monkeypatch.setattr(tc.plot.draws, "_MOST_PARAMETERS", 3)
    posterior = posterior_of({"a": (200,)}, 200)
    assert tc.plot.corner(posterior, "a").get_suptitle() == "The first 3 of 200 parameters"
    assert remarks(tc.plot.trace(posterior, "a")) == ["The first 3 of 200 parameters"]

"""Results read well at a prompt and in a notebook, where a label is only ever text."""

import numpy as np
import pytest
from bs4 import BeautifulSoup

import torchcal as tc
from torchcal.display import to_precision
from torchcal.inference.approximate.mode import Mode
from torchcal.workflows import Calibration, CutPosterior, LeftOut, SafeBayes, Stacking

LABEL = '<img src=x onerror="alert(1)"> & $a$'
DRAWS = np.random.default_rng(0).normal(size=(4, 50, 1))


def posterior():
    return tc.Posterior(DRAWS, {LABEL: ()}, np.zeros((4, 50), bool), "hmc", 0, 200, [f"{LABEL} is stuck."])


def left_out():
    comparison = tc.Comparison(tc.Dataset([0], [1], 1, label=LABEL), tc.Model(lambda x: x))
    return LeftOut(comparison, posterior(), np.ones(1), DRAWS[0], -1.5, 0.1)


def additive():
    x = np.linspace(0, 1, 50)
    return tc.smoothing.GAM("y ~ g").fit({"y": x, "g": ["!", LABEL] * 25})


RESULTS = {
    "posterior": posterior,
    "mode": lambda: Mode(np.ones(1), np.eye(1), -3.0, [LABEL], []),
    "calibration": lambda: Calibration(np.arange(40)[:, None] % 8, np.arange(40) % 8, [LABEL], 7, tc.Verdict()),
    "left out": left_out,
    "stacking": lambda: Stacking({LABEL: 1.0}, {LABEL: [left_out()]}),
    "cut": lambda: CutPosterior(DRAWS[0], None, posterior(), [posterior()], {LABEL: ()}),
    "safe Bayes": lambda: SafeBayes(0.5, {0.5: 1.0, 1.0: 2.0}, posterior(), tc.Verdict([LABEL])),
    "additive": additive,
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_label_is_shown_as_it_was_written(name):
    result = RESULTS[name]()
    page = BeautifulSoup(result._repr_html_(), "html.parser")
    assert LABEL in repr(result) and "array(" not in repr(result)
    assert LABEL in page.get_text() and page.img is None
    assert "mathjax_ignore" in page.div["class"]


def test_a_posterior_is_a_table_in_a_notebook():
    headings, row = BeautifulSoup(posterior()._repr_html_(), "html.parser").find_all("tr")
    cells = dict(zip(headings.stripped_strings, (cell.text for cell in row.find_all("td")), strict=True))
    assert float(cells["mean"]) == pytest.approx(DRAWS.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("value", "sd", "shown"), [(1234.56789, 0.05, "1234.5679"), (0.0123456, 1.0, "0.0123"), (2.5, np.nan, "2.5")]
)
def test_the_digits_follow_the_uncertainty(value, sd, shown):
    assert to_precision(value, sd) == shown

import numpy as np
import pytest
import torch
from scipy import stats
from simple import X, Y, comparison, line, normal, problem

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf


def covered_twice():
    comp = comparison()
    problem(comp, priors=[(comp.params, stats.multivariate_normal([0, 0]))])


def with_model(fn, *params):
    return problem(comparison(model=tc.Model(fn, params), label="run 7"))


def too_dense():
    x = np.arange(400_000.0)
    problem(tc.Comparison(tc.Dataset(x, x, 1), line()), tc.Term(lambda c: torch.eye(len(c))))


CASES = {
    "y_err is NaN.*index 2.*noise term": lambda: tc.Dataset(X, Y, [1, 1, np.nan, 1]),
    "'run 7': y_err is negative at index 1": lambda: tc.Dataset(X, Y, [1, -1, 1, 1], label="run 7"),
    "y is NaN.*Remove": lambda: tc.Dataset(X, [1, np.inf, 1, 1]),
    "y is NaN.*index 3": lambda: tc.Dataset(X, np.ma.masked_greater(Y, 7)),
    "x has length 3 and y has length 4": lambda: tc.Dataset(X[:3], Y),
    r"y_err has shape \(2,\) and y has length 4": lambda: tc.Dataset(X, Y, [1, 1]),
    r"y_err is a matrix.*tc.Term\(matrix\)": lambda: tc.Dataset(X, Y, np.eye(4)),
    r"write bounds=\(0, 1\)": lambda: tc.Parameter("a", (0, 1)),
    "as a list.*not as a dict": lambda: tc.Model(lambda x, a: a * x, {"a": normal("a")}),
    "as a list.*not as a set": lambda: tc.Model(lambda x, a, b: a + b * x, {normal("u"), normal("v")}),
    "one-dimensional": lambda: tc.Dataset(X, Y[:, None]),
    "real numbers": lambda: tc.Dataset(X, ["1", "2", "3", "4"]),
    "singular on comparison 'E1234-002'.*zero statistical error.*noise": lambda: problem(
        comparison(y_err=0, label="E1234-002")
    ),
    "singular.*statistical=False": lambda: problem(statistical=False),
    "singular.*positive definite": lambda: problem(None, tc.Term(np.outer(X, X) + 0.1), statistical=False),
    "Duplicate parameter name 'm'": lambda: problem(None, T.noise(normal("m"))),
    "'s' has no prior": lambda: problem(None, T.noise(tc.Parameter("s"))),
    r"'m' is covered twice, by its own prior and by priors\[0\]": covered_twice,
    "on= that is outside constraint 0": lambda: problem(None, T.noise(normal("s"), on=comparison())),
    "'run 7' are not finite in the space log.*index 1": lambda: problem(
        comparison([1, 0, 1, 1], space=tf.log, label="run 7")
    ),
    "'s' cannot be negative.*log=False": lambda: problem(None, T.noise(tc.Parameter("s", stats.halfnorm()))),
    "(?s)model of comparison 'run 7' failed.*torch.exp for np.exp": lambda: with_model(
        lambda x, a: np.exp(a) * x, normal("a")
    ),
    r"shape \(4,\) from the model of comparison 'run 7'.*\(3,\)": lambda: with_model(
        lambda x, a: a * x[1:], normal("a")
    ),
    "Complex values": lambda: with_model(lambda x, a: 1j * a * x, normal("a")),
    "not symmetric": lambda: tc.Term(np.tril(np.ones((4, 4)))),
    "matrix of the term.*not symmetric": lambda: problem(
        None, tc.Term(lambda c, s: s.exp() * torch.ones(4, 4).tril(), [normal("s")])
    ),
    r"on 4 points cannot have shape \(3, 3\)": lambda: tc.Term(np.eye(3), on=comparison()),
    "constant=True": lambda: problem(None, tc.Term(lambda c: c.ym, kind="mode", constant=True)),
    r"meta\('Elab'\)": lambda: problem(None, tc.Term(lambda c: c.meta("Elab"), kind="diag")),
    "mixes points": lambda: comparison(space=lambda y: y - y.mean()),
    "boolean arrays": lambda: tc.Constraint([comparison()]).masked([[0, 1, 2, 3]]),
    "same Comparison twice": lambda: tc.Constraint([comparison()] * 2),
    "weight cannot be a Parameter": lambda: problem(weight=normal("eta")),
    "Expected 2 values": lambda: problem().log_posterior([1.0]),
    "400000 points needs about": too_dense,
}


@pytest.mark.parametrize("message", CASES)
def test_the_message_names_the_cause(message):
    with pytest.raises(tc.InputError, match=message):
        CASES[message]()


def test_a_parametric_covariance_is_not_refused_for_being_singular_somewhere():
    p = problem(comparison(y_err=0), tc.Term(lambda c, s: (s - 20).clamp(min=0), [normal("s")], kind="diag"))
    assert p.log_likelihood([2, 0, 0]) == -np.inf
    assert p.log_likelihood([2, 0, 21]) == pytest.approx(stats.norm(2 * X).logpdf(Y).sum())


@pytest.mark.parametrize(
    "declare",
    [
        lambda params: tc.Model(lambda x, m, b, meta: m * x + b, params),
        lambda params: tc.Term(lambda c, m, b: m * c.x + b, params, kind="diag"),
        lambda params: tc.ODEModel(lambda t, y, m, b: m * y + b, [1.0], params),
        lambda params: tc.ODEModel(lambda t, y, *_: -y, lambda m, b: [m], params),
        lambda params: tc.reactions.ElasticXS("dXS/dA", lambda r, V: V * r, None, lambda w, m, b: ((m,),), params),
    ],
)
def test_parameters_in_the_wrong_order_or_number(declare):
    m, b = (tc.Parameter(name, bounds=(0, 1)) for name in "mb")
    declare([m, b])
    with pytest.raises(tc.InputError, match=r"called with \(.*b, m\). Values are passed by position"):
        declare([b, m])
    with pytest.raises(tc.InputError, match="one argument for each"):
        declare([m])


def test_columns_by_number():
    with pytest.raises(tc.InputError, match="by their names"):
        tc.Dataset.from_frame({"x": [1], "y": [2]}, x=0, y=1)
    with pytest.raises(tc.InputError, match="one data set for each"):
        tc.Dataset.from_frame({"x": [1], "u": [2], "v": [3]}, y=["u", "v"])

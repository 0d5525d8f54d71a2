"""Any mix of terms, masks and likelihoods, against a dense SciPy calculation."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

TERMS = [
    "noise",
    "growth",
    "fraction",
    "model_error",
    "offset",
    "normalization",
    "systematic",
    "known",
    "matrix",
    "kernel",
    "custom",
]


def wave(x, a, b):
    return 3 + a * torch.sin(x) + b * x / x.max()


def kernel(c, log_length):
    return 0.1 * torch.exp(-((c.x[:, None] - c.x) ** 2) / log_length.exp())


class Case:
    """A random constraint, with `oracle(theta)` written independently in NumPy."""

    def __init__(self, seed, sizes, kinds, likelihood, masking):
        self.rng = rng = np.random.default_rng(seed)
        self.likelihood, self.params = likelihood, []
        a, b = self.parameter(), self.parameter()
        self.scales = [self.parameter() if rng.random() < 0.4 else None for _ in sizes]
        self.logs, self.block = rng.random(len(sizes)) < 0.5, np.repeat(np.arange(len(sizes)), sizes)
        self.x, self.y, self.y_err = (rng.uniform(*span, sum(sizes)) for span in ((0.1, 3), (2, 4), (0.1, 0.3)))
        model = tc.Model(wave, [a, b])
        self.comparisons = [
            tc.Comparison(
                tc.Dataset(*(v[self.block == i] for v in (self.x, self.y, self.y_err))),
                model | tf.scale(scale) if scale else model,
                tf.log if log else None,
            )
            for i, (scale, log) in enumerate(zip(self.scales, self.logs, strict=True))
        ]
        terms, self.formulas = zip(*map(self.term, kinds), strict=True) if kinds else ((), ())
        self.nu = tc.Parameter("nu", bounds=(2, 30))
        chosen = {"gaussian": tc.Gaussian(), "chi2": tc.Chi2(), "student": tc.StudentT(self.nu)}[likelihood]
        self.weight = rng.choice([1.0, 0.3])
        constraint = tc.Constraint(self.comparisons, terms, chosen, self.weight)
        self.active, self.given = np.ones(len(self.x), bool), np.zeros(len(self.x), bool)
        if masking != "none":
            self.active = rng.random(len(self.x)) < 0.6
            constraint = constraint.masked([self.active[self.block == i] for i in range(len(sizes))])
        if masking == "complement":
            constraint, self.active, self.given = constraint.complement(), ~self.active, self.active
        self.problem = tc.Problem([constraint])
        self.theta = self.problem.sample_prior(3, rng)

    def parameter(self):
        self.params.append(tc.Parameter(f"p{len(self.params)}", stats.uniform(-1, 1.5)))
        return self.params[-1]

    def term(self, kind):
        rng = self.rng
        members = rng.permutation(len(self.comparisons))[: rng.integers(1, len(self.comparisons) + 1)]
        on, s = (
            [self.comparisons[i] for i in members],
            np.concatenate([np.flatnonzero(self.block == i) for i in members]),
        )
        p = self.params[-1] if rng.random() < 0.3 else self.parameter()
        q, x, y, log = self.params[0], self.x[s], self.y[s], self.logs[self.block[s]]
        root = rng.normal(size=(len(s), 2)) / 5

        def outer(v):
            return np.outer(v, v)

        term, formula = {
            "noise": (T.noise(p, on=on), lambda c, v, ym: c**2 * np.eye(len(s))),
            "growth": (
                T.noise(p, basis=T.exp_growth(3.0), basis_params=[q], on=on),
                lambda c, v, ym: np.diag((c * np.exp(v[q.name] * x / 3)) ** 2),
            ),
            "fraction": (
                T.noise_fraction(p, on=on),
                lambda c, v, ym: np.diag((c * np.where(log, 1, ym)) ** 2),
            ),
            "model_error": (
                T.model_error(p, on=on),
                lambda c, v, ym: np.diag((c * np.where(log, 1, (y + ym) / 2)) ** 2),
            ),
            "offset": (T.offset(p, on=on), lambda c, v, ym: outer(c * np.where(log, 1 / y, 1))),
            "normalization": (T.normalization(p, on=on), lambda c, v, ym: outer(c * np.where(log, 1, ym))),
            "systematic": (
                T.systematic(p, T.x_basis(2.0), on=on, coords=np.cos),
                lambda c, v, ym: outer(c * np.cos(x) / 2),
            ),
            "known": (T.offset(magnitude=0.2, on=on), lambda c, v, ym: outer(0.2 * np.where(log, 1 / y, 1))),
            "matrix": (tc.Term(root @ root.T, on=on), lambda c, v, ym: root @ root.T),
            "kernel": (
                tc.Term(kernel, [p], on=on),
                lambda c, v, ym: 0.1 * np.exp(-(np.subtract.outer(x, x) ** 2) / c),
            ),
            "custom": (
                tc.Term(lambda c, p: p * (c.ym - c.ym.mean()), [p], kind="mode", on=on),
                lambda c, v, ym: outer(
                    np.log(c) * (np.where(log, np.log(ym), ym) - np.where(log, np.log(ym), ym).mean())
                ),
            ),
        }[kind]
        return term, (s, p.name, formula)

    def moments(self, theta):
        v, log = dict(zip(self.problem.names, theta, strict=True)), self.logs[self.block]
        ym = np.empty(len(self.x))
        for i, scale in enumerate(self.scales):
            x = self.x[self.block == i]
            ym[self.block == i] = (3 + v["p0"] * np.sin(x) + v["p1"] * x / x.max()) * (
                np.exp(v[scale.name]) if scale else 1
            )
        sigma = np.diag(np.where(log, self.y_err / self.y, self.y_err) ** 2)
        for s, name, formula in self.formulas:
            sigma[np.ix_(s, s)] += formula(np.exp(v.get(name, 0)), v, ym[s])
        return np.where(log, np.log(self.y / ym), self.y - ym), sigma, v.get("nu")

    def score(self, points, residual, sigma, nu):
        r, s = residual[points], sigma[np.ix_(points, points)]
        if not points.any():
            return 0.0
        if self.likelihood == "chi2":
            return -r @ np.linalg.solve(s, r) / 2
        return stats.multivariate_t.logpdf(r, shape=s, df=nu) if nu else stats.multivariate_normal.logpdf(r, cov=s)

    def oracle(self, theta):
        moments = self.moments(theta)
        return self.weight * (self.score(self.active | self.given, *moments) - self.score(self.given, *moments))

    def conditionals(self, theta):
        """Of each active point given the others, by leaving it out."""
        moments, used = self.moments(theta), self.active | self.given
        whole = self.score(used, *moments)
        return [whole - self.score(used & (np.arange(len(used)) != i), *moments) for i in np.flatnonzero(self.active)]


def cases_under(*likelihoods):
    """Building a case is most of a test's time, so none is built only to be filtered out."""
    return st.builds(
        Case,
        st.integers(0, 2**32),
        st.lists(st.sampled_from([1, 3, 3, 4, 9]), min_size=1, max_size=5),
        st.lists(st.sampled_from(TERMS), max_size=7),
        st.sampled_from(likelihoods),
        st.sampled_from(["none", "masked", "complement"]),
    )


cases = cases_under("gaussian", "student", "chi2")


@settings(max_examples=150)
@given(cases)
def test_density_covariance_and_pointwise_terms_are_the_dense_ones_and_a_batch_is_its_rows(case):
    batch = case.problem.log_likelihood(case.theta)
    np.testing.assert_allclose(batch, [case.oracle(theta) for theta in case.theta], rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(
        batch, [case.problem.log_likelihood(theta) for theta in case.theta], rtol=1e-11, atol=1e-11
    )
    dense = case.moments(case.theta[0])[1][np.ix_(case.active, case.active)]
    np.testing.assert_allclose(case.problem.covariance(case.theta[0]), dense, atol=1e-10)
    found = case.problem.pointwise_log_likelihood(case.theta)[1]
    np.testing.assert_allclose(found, case.conditionals(case.theta[1]), atol=1e-8)


@settings(max_examples=30)
@given(cases)
def test_first_and_second_derivatives(case):
    theta = torch.tensor(case.theta[:2], requires_grad=True)
    assert torch.autograd.gradcheck(case.problem.log_posterior, theta, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.problem.log_posterior, theta, fast_mode=True)


@settings(max_examples=15)
@given(cases_under("gaussian").filter(lambda case: case.active.any()))
def test_predictive_draws_are_the_conditional_normal(case):
    n, (residual, sigma, _), a, g = 4000, case.moments(case.theta[0]), case.active, case.given
    gain = np.linalg.solve(sigma[np.ix_(g, g)], sigma[np.ix_(g, a)]).T
    mean = (case.problem.constraints[0].y.numpy() - residual)[a] + gain @ residual[g]
    draws = tc.predictive.predictive_draws(case.problem, case.theta[:1], n_rep=n, seed=0)
    white = np.linalg.solve(np.linalg.cholesky(sigma[np.ix_(a, a)] - gain @ sigma[np.ix_(g, a)]), (draws - mean).T)
    # Five standard errors: 1/√n for a mean, and at most √(2/n) for a second moment.
    assert np.abs(white.mean(1)).max() < 5 / n**0.5
    assert np.abs(white @ white.T / n - np.eye(a.sum())).max() < 5 * (2 / n) ** 0.5


@settings(max_examples=15)
@given(cases_under("gaussian"))
def test_fisher_information_is_the_gaussian_formula(case):
    theta, steps = case.theta[0], 1e-5 * np.eye(case.problem.ndim)
    moved = [[case.moments(theta + sign * step) for sign in (1, -1)] for step in steps]
    slopes, changes = (np.array([(above[k] - below[k]) / 2e-5 for above, below in moved]) for k in (0, 1))

    def information(p):
        precision = np.linalg.inv(case.moments(theta)[1][np.ix_(p, p)])
        relative = precision @ changes[:, p][:, :, p]
        return slopes[:, p] @ precision @ slopes[:, p].T + np.einsum("aij,bji->ab", relative, relative) / 2

    expected = case.weight * (information(case.active | case.given) - information(case.given))
    np.testing.assert_allclose(
        tc.diagnostics.fisher_information(case.problem, theta).matrix, expected, rtol=1e-5, atol=1e-5
    )
    np.testing.assert_allclose(tc.diagnostics.sensitivities(case.problem, theta), -slopes[:, case.active].T, atol=1e-7)

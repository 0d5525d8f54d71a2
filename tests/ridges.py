"""Posteriors that lie along thin curved ridges, with the exact distribution of the coordinate that runs along them."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import integrate, stats
from simple import normal, problem

import torchcal as tc

LEVELS = np.array([0.005, 0.025, 0.1, 0.5, 0.9, 0.975, 0.995])


class Ridge(NamedTuple):
    problem: tc.Problem
    name: str
    grid: np.ndarray
    log_density: np.ndarray

    @property
    def log_z(self):
        peak = self.log_density.max()
        return peak + np.log(integrate.trapezoid(np.exp(self.log_density - peak), self.grid))

    def quantiles(self, levels):
        density = np.exp(self.log_density - self.log_density.max())
        cdf = integrate.cumulative_trapezoid(density, self.grid, initial=0)
        return np.interp(levels, cdf / cdf[-1], self.grid)

    def shares(self, posterior, levels=LEVELS):
        """Of the draws, below each exact quantile."""
        return (posterior[self.name].reshape(-1, 1) < self.quantiles(levels)).mean(0)

    def pulls(self, posterior, ess=4000):
        """The errors of those shares, in standard errors. A tail has half the effective size."""
        return (self.shares(posterior) - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / (ess / 2))


def _fitted(function, parameters, y, y_err, box):
    model = tc.Model(tc.BlackBox(function) if box else function, parameters)
    return problem(tc.Comparison(tc.Dataset(np.arange(len(y)), y, y_err), model))


def non_centred(groups, y_err, box=False):
    """Precisely measured groups, written as level + spread × unit normals."""
    y = 0.2 * np.random.default_rng(groups).normal(size=groups)
    parameters = [normal("level"), tc.Parameter("spread", stats.halfnorm(0, 0.3)), normal("unit", sd=1, shape=groups)]
    grid = np.linspace(0, 2, 2001)
    log_likelihood = [stats.multivariate_normal(cov=25 + (y_err**2 + s**2) * np.eye(groups)).logpdf(y) for s in grid]
    fit = _fitted(lambda x, level, spread, unit: level + spread * unit, parameters, y, y_err, box)
    return Ridge(fit, "spread", grid, log_likelihood + stats.halfnorm.logpdf(grid, 0, 0.3))


def parabola(y_err, others=1, box=False):
    """Each of the `others` is measured to be a²."""
    grid = np.linspace(-6, 6, 4001)
    width = 5 * others**0.5
    log_likelihood = others * stats.norm.logpdf(grid**2, 0, np.hypot(width, y_err))
    parameters = [normal("a", sd=1), normal("b", sd=width, shape=others)]
    fit = _fitted(lambda x, a, b: b - a**2, parameters, np.zeros(others), y_err, box)
    return Ridge(fit, "a", grid, log_likelihood + stats.norm.logpdf(grid))


def product(y_err, box=False):
    """Only efficiency × rate is measured."""
    grid = np.geomspace(1e-3, 50, 8001)
    parameters = [tc.Parameter("efficiency", stats.lognorm(1)), normal("rate", sd=3)]
    log_likelihood = stats.norm.logpdf(1, 0, np.hypot(3 * grid, y_err))
    fit = _fitted(lambda x, efficiency, rate: efficiency * rate + 0 * x, parameters, np.ones(1), y_err, box)
    return Ridge(fit, "efficiency", grid, log_likelihood + stats.lognorm(1).logpdf(grid))


def unknown_noise(coefficients, points):
    """A regression whose prior is hundreds of times as wide as its posterior: a funnel, down which annealing lags."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(points, coefficients))
    y = design @ rng.normal(size=coefficients) + 0.1 * rng.normal(size=points)
    grid = np.linspace(-5, 3, 2001)
    signal, directions = np.linalg.eigh(25 * design @ design.T)
    variances = signal.clip(0) + np.exp(2 * grid[:, None])
    log_likelihood = stats.norm.logpdf(y @ directions, 0, variances**0.5).sum(1)

    matrix = torch.tensor(design)
    model = tc.Model(lambda x, b: matrix @ b, [normal("b", shape=coefficients)])
    comparison = tc.Comparison(tc.Dataset(np.arange(points), y, 1e-6), model)
    fit = problem(comparison, tc.terms.noise(normal("log_noise", 0, 2)))
    return Ridge(fit, "log_noise", grid, log_likelihood + stats.norm.logpdf(grid, 0, 2))


def either_sign(points, y_err, expected):
    """Only gain × signal is measured. A prior about the `expected` gain leaves a small mode where it is negative."""
    rng = np.random.default_rng(5)
    y = 1.2 * rng.normal(size=points) + y_err * rng.normal(size=points)
    grid = np.linspace(-8, 8, 8001)
    log_likelihood = stats.norm.logpdf(y, 0, np.hypot(grid, y_err)[:, None]).sum(1)
    parameters = [normal("gain", expected, 1), normal("signal", sd=1, shape=points)]
    fit = _fitted(lambda x, gain, signal: gain * signal, parameters, y, y_err, box=False)
    return Ridge(fit, "gain", grid, log_likelihood + stats.norm.logpdf(grid, expected))

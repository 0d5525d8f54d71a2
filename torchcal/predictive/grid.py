"""Predictions on any grid, with the correlated terms conditioned on the fitted points."""

from collections.abc import Sequence
from functools import reduce
from typing import TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Array, UserData, array_in_kind_of, as_numpy, as_tensor, numeric_or_opaque
from torchcal.declarations import Comparison
from torchcal.declarations.constraint import listed
from torchcal.errors import InputError
from torchcal.execution import Call, Calls, Setup
from torchcal.execution.calls import Varying
from torchcal.execution.context import Reader
from torchcal.linalg.indexing import joined
from torchcal.models import Predictor
from torchcal.models.surrogate import SurrogateModel
from torchcal.modes import default_dtype
from torchcal.parameters import Gather
from torchcal.parameters.results import Samples
from torchcal.predictive.draws import draws_of, predictive_band
from torchcal.problem import Problem
from torchcal.problem.evaluation import Evaluation
from torchcal.problem.predictions import Placed, joined_reader
from torchcal.seeds import Seed, seeded
from torchcal.terms import Term
from torchcal.terms.rows import RowCovariance
from torchcal.terms.term import Fixed

_ENTRIES_PER_CHUNK = 2**22


class GridOptions(TypedDict, total=False):
    """The arguments of `grid_draws` that `total_predictive_band` passes on to it."""

    comparison: Comparison | None
    physical: bool
    seed: Seed


@torch.no_grad()
def grid_draws(
    problem: Problem,
    samples: Samples,
    x: UserData,
    comparison: Comparison | None = None,
    terms: Term | Sequence[Term] | None = None,
    *,
    predictor: Predictor | None = None,
    physical: bool = False,
    seed: Seed = None,
) -> Array:
    """Draws on a new grid: a comparison's model plus terms, given the fitted points.

    Args:
        problem: A `tc.Problem`.
        samples: A posterior, or draws of θ of shape (n, ndim).
        x: The new grid.
        comparison: Whose model, meta and space to use. It is needed if several could be meant.
        terms: By default all those on the comparison, but for fixed tables of its own points, which like reported
            errors never count. With a kernel term alone the draws are of the true curve.
        predictor: A model bound to `x`, to use in the place of the comparison's.
        physical: Whether to leave comparison space.
        seed: Makes the result repeatable: an integer, or a NumPy generator.

    Returns:
        (n, points): a draw for each row of `samples`.

    Example:
        ```python
        curves = tc.predictive.grid_draws(problem, posterior, np.linspace(0, 10, 200), terms=[])
        ```
    """
    samples = draws_of(problem, samples)
    theta = as_tensor(samples, problem.probes).reshape(-1, problem.ndim)
    wanted = None if terms is None else listed(terms, Term, "The terms")
    placed, comparison = _located(problem, comparison, wanted or [])
    if wanted is None:
        wanted = [t for t in placed.constraint.terms if comparison in placed.support(t) and not _is_reported(t)]
    for term in filter(_is_tabulated, wanted):
        raise InputError(
            f"The term {term} holds a table of the data's points, so it is unknown on a new grid. Give it as a "
            "function of x, or list the other terms in terms= to leave it out."
        )
    if wanted and placed.constraint.likelihood.is_pointwise:
        raise InputError(
            f"{placed.constraint.likelihood} is defined at the data's points only. Pass terms=[] for the model."
        )
    grid = _Grid(problem, placed, comparison, x, predictor or _bound(comparison, x), wanted)
    with seeded(seed), default_dtype(theta.dtype):
        draws = torch.cat([grid.draw(chunk) for chunk in theta.split(grid.chunk_rows)])
    return array_in_kind_of(as_tensor(comparison.space.inverse(draws), draws) if physical else draws, samples)


def total_predictive_band(
    problem: Problem,
    term: Term | Sequence[Term],
    predictor: Predictor,
    x: UserData,
    samples: Samples,
    levels: Sequence[float] = (16, 50, 84),
    **options: Unpack[GridOptions],
) -> Array:
    """Percentiles, (levels, points), of `predictor` on `x` plus the discrepancy `term`.

    Args:
        problem: A `tc.Problem`.
        term: The discrepancy, or a list of terms.
        predictor: The model on the new grid, as `model.bind(x)`.
        x: The new grid.
        samples: A posterior, or draws of θ of shape (n, ndim).
        levels: In per cent.
        options: Those of `grid_draws`.
    """
    return predictive_band(grid_draws(problem, samples, x, terms=term, predictor=predictor, **options), levels)


def _bound(comparison: Comparison, x: UserData) -> Predictor:
    is_emulated = any(isinstance(part, SurrogateModel) for part in comparison.model.modules())
    if is_emulated and not _is_same_grid(x, comparison.data.x):
        raise InputError(
            "An emulator predicts only on the grid of its runs, which is that of the data. For other x, run the "
            "simulator at some of the draws, as by tc.simulate(simulator, posterior.samples[::100])."
        )
    return comparison.model.bind(x, comparison.data.meta)


def _is_same_grid(first: UserData, second: UserData) -> bool:
    first, second = numeric_or_opaque(first), numeric_or_opaque(second)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and np.allclose(as_numpy(first), as_numpy(second), rtol=1e-12, atol=0)
    return np.array_equal(as_numpy(first), as_numpy(second))


def _is_tabulated(term: Term) -> bool:
    if isinstance(term, RowCovariance):
        return term.fn.a is not None
    return any(isinstance(m, Fixed) and m.values.ndim for m in term.modules())


def _is_reported(term: Term) -> bool:
    """A known error of the measured points. What was fitted is part of the model, and cannot go missing in silence."""
    return _is_tabulated(term) and not term.params and not isinstance(term, RowCovariance)


def _located(problem: Problem, comparison: Comparison | None, terms: list[Term]) -> tuple[Placed, Comparison]:
    starts = np.cumsum([0, *map(len, problem.constraints)])
    found = [
        (placed, c)
        for placed in (Placed(constraint, i, starts[i]) for i, constraint in enumerate(problem.constraints))
        if all(term in placed.constraint.terms for term in terms)
        for c in placed.comparisons
        if comparison in (None, c) and all(c in placed.support(term) for term in terms)
    ]
    if len(found) != 1:
        cause = "Several comparisons" if found else "No comparison"
        raise InputError(f"{cause} of the problem could be meant. Give comparison=, and only terms that are on it.")
    return found[0]


class _Grid:
    """The new points come after all of the problem's. Having no data, they take the prediction for y."""

    def __init__(
        self,
        problem: Problem,
        placed: Placed,
        comparison: Comparison,
        x: UserData,
        predictor: Predictor,
        terms: list[Term],
    ) -> None:
        self.problem = problem
        self.comparison = comparison
        self.predictor = predictor
        self.x = numeric_or_opaque(x)
        self.group = problem.evaluate(problem.probes).group_of(placed.number)
        # Terms are added in a learned space, so only the model alone need not go there and back.
        self.learned = comparison.learned if terms else None
        self.values = Gather(problem.layout, [predictor.params]).to(problem.probes.device)
        self.everything = [c for constraint in problem.constraints for c in constraint.comparisons]
        probes = problem.probes[:2]
        with default_dtype(probes.dtype):
            rows = self._rows(problem.evaluate(probes, every_entry=True))
        self.start = sum(map(len, problem.constraints))
        self.size = rows["ym"].shape[1] - self.start
        terms = [t.marginal(placed.support(t), comparison) if isinstance(t, RowCovariance) else t for t in terms]
        self.terms = [self._extended(placed, term, probes, rows) for term in terms]
        widest = max(((len(old) + self.size) ** 2 for term, old, _ in self.terms if term.kind == "matrix"), default=0)
        entries = widest + self.size * (self.size + self.start) * any(term.kind != "diag" for term in terms)
        self.chunk_rows = min(problem.chunk_rows, max(1, int(_ENTRIES_PER_CHUNK // (entries + self.size))))

    def _steps(self, theta: Tensor) -> list[Tensor]:
        """The values of the space's parameters."""
        return [] if self.learned is None else [theta[:, self.problem.columns(self.learned.params)]]

    def _rows(self, evaluation: Evaluation) -> Varying:
        """The context's entries that may depend on θ, at the problem's points and then at the new ones."""
        theta = evaluation.theta
        space = self.comparison.space if self.learned is None else self.learned
        physical = as_tensor(self.predictor(*self.values(theta)), theta).expand(len(theta), -1)
        try:
            ym = space(physical, *self._steps(theta))
            slope = as_tensor(space.derivative(physical, *self._steps(theta)), theta)
        except RuntimeError as error:
            raise InputError(f"The space {space} is tied to the data's points, and cannot map a new grid.") from error
        new = {"ym": ym, "y": ym, "ym_scale": physical * slope, "y_scale": physical * slope, "slope": slope}
        if self.group and self.group.is_learned:
            new["y_err"] = torch.zeros_like(ym)

        read = joined_reader([comparison.read for comparison in self.everything])
        old = {name: read(name).to(theta) for name in ("y", "y_scale", "slope")}
        old |= self.group.in_space(theta, evaluation.predictions) if self.group else evaluation.predictions
        return {name: torch.cat([old[name].expand(len(theta), -1), new[name]], 1) for name in new}

    def _read(self, name: str) -> UserData:
        if name in ("x", "y_err"):
            return self.x if name == "x" else as_tensor(np.zeros(self.size))
        value = self.comparison.read(name)
        if name != "meta" and not (value == value[0]).all():
            raise InputError(f"A term reads {name}, which varies by point and is unknown on a new grid.")
        return value if name == "meta" else value[[0] * self.size]

    def _extended(
        self, placed: Placed, term: Term, probes: Tensor, rows: Varying
    ) -> tuple[Term, np.ndarray, nn.ModuleList]:
        support = placed.support(term)
        setup = Setup(self.problem.layout, as_tensor(probes.cpu()))
        old = joined([placed.points_of[c] for c in support])
        readers = [c.read for c in support]

        def factors(points: np.ndarray, readers: Sequence[Reader]) -> nn.ModuleList:
            read = term.through_coords(joined_reader(readers))
            label = f"the term {term} on a new grid (see terms=)"
            calls = [Call(fn, params, points, label, read, term.kind == "matrix") for fn, params in term.factors()]
            on_cpu = {name: as_tensor(value.cpu()) for name, value in rows.items()}
            return nn.ModuleList(Calls([call], setup, on_cpu) for call in calls).to(probes)

        with default_dtype(torch.float64):
            alone = factors(old, readers)
            both = factors(np.r_[old, self.start + np.arange(self.size)], [*readers, self._read])
            before, after = (_value(term, f, probes, rows) for f in (alone, both))
        after = after[:, : len(old), : len(old)] if term.kind == "matrix" else after[:, : len(old)]
        size = float(before.nan_to_num(0, 0, 0).abs().max())
        if not np.allclose(as_numpy(before), as_numpy(after), rtol=1e-5, atol=1e-9 * size, equal_nan=True):
            raise InputError(
                f"The term {term} changes at the fitted points when others are added, as x / x.max() would. "
                "Write it with fixed constants, or leave it out of terms=."
            )
        return term, old, both

    def draw(self, theta: Tensor) -> Tensor:
        evaluation = self.problem.evaluate(theta, every_entry=True)
        rows = self._rows(evaluation)
        mean = rows["ym"][:, self.start :]
        fitted = self.group.views[0].points if self.group else np.empty(0, dtype=int)
        noise = torch.zeros_like(mean)
        prior = mean.new_zeros(())
        cross = mean.new_zeros(())
        for term, old, factors in self.terms:
            value = _value(term, factors, theta, rows)
            if term.kind == "diag":
                noise = noise + value[:, len(old) :] * torch.randn_like(mean)
                continue
            new = value[:, len(old) :] if term.kind == "matrix" else value[:, len(old) :, None] * value[:, None]
            spread = mean.new_zeros(len(theta), self.size, self.start)
            spread[..., old] = new[..., : len(old)]
            prior = prior + new[..., len(old) :]
            cross = cross + spread[..., fitted]
        scale = mean.new_ones(len(theta))
        if self.group and self.terms:
            scoring = evaluation.score(self.group)
            y, ym, cov = scoring.whole
            white = cov.whiten(y - ym)
            scale = scoring.likelihood.conditional_scale(white.square().sum(1), cov.size, *scoring.values)
            if cross.ndim:
                gain = cov.whiten(cross)
                mean = mean + (gain @ white[..., None])[..., 0]
                prior = prior - gain @ gain.mT
        if prior.ndim:
            # A smooth process on a fine grid is singular, so it has no Cholesky factor.
            values, vectors = torch.linalg.eigh(prior.nan_to_num(0, 0, 0))
            noise = noise + (vectors @ (values.clamp(min=0).sqrt() * torch.randn_like(mean))[..., None])[..., 0]
        drawn = mean + scale[:, None] * noise
        return drawn if self.learned is None else as_tensor(self.learned.inverse(drawn, *self._steps(theta)), drawn)


def _value(term: Term, factors: nn.ModuleList, theta: Tensor, rows: Varying) -> Tensor:
    flat = reduce(torch.mul, [calls(theta, rows) for calls in factors])
    return flat.unflatten(1, (round(flat.shape[1] ** 0.5), -1)) if term.kind == "matrix" else flat

"""Reads a marginal-slope model's outcomes from the data, as its likelihood takes them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.follow_up import is_outlived
from torchcal.conditional.outcome import read_events, require_rows
from torchcal.conditional.slope.design import Baseline, IndexRows, Risk, SlopeDesign, dense
from torchcal.conditional.slope.fit import Binary, GroupedSurvival, Survival
from torchcal.conditional.slope.formulas import Formulas
from torchcal.conditional.transformation.recording import found_lattice
from torchcal.conditional.transformation.response import SLACK
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.table import Table


@dataclass(frozen=True)
class Outcomes:
    """Those of a `table`. Each column is read when it is needed, so a table for predictions may lack them."""

    formulas: Formulas
    table: Table

    def events(self) -> Tensor:
        return read_events(self.table, self.formulas.outcome[-1])

    def times(self) -> tuple[Tensor, Tensor]:
        """Of entry and of exit."""
        *entry, leave = (self.table.constant(name) for name in self.formulas.outcome[:-1])
        start = entry[0] if entry else torch.zeros_like(leave)
        require_rows((start >= 0) & (leave > start), "Times must have 0 ≤ entry < exit")
        return start, leave

    def placed_design(self, scores: list[str]) -> SlopeDesign:
        formulas = self.formulas
        y = self.events()
        if not formulas.is_survival and y.min() == y.max():
            name = formulas.outcome[-1]
            raise InputError(f"The column {name!r} is {y[0]:g} on every row, so there is no risk to estimate.")
        terms = model_matrix(formulas.marginal.terms, self.table)
        slope_terms = model_matrix(formulas.slope.terms, self.table)
        baseline = Baseline.placed(as_numpy(self.times()[1]), as_numpy(y == 1)) if formulas.is_survival else None
        return SlopeDesign(terms, baseline, slope_terms, scores)

    def index_rows(self, design: SlopeDesign, times: ArrayLike = (1.0,), exclude: Collection[str] = ()) -> IndexRows:
        X = dense(design.terms, self.table, exclude)
        return IndexRows(X, self.table.total(self.formulas.marginal.offsets, X), design.ramps(as_tensor(times, X)))

    def found_period(self) -> float | None:
        """The step between the times of events, if they are tied on a lattice."""
        if not self.formulas.is_survival:
            return None
        times = as_numpy(self.times()[1][self.events() == 1])
        lattice = found_lattice(times, np.ones(len(times)))
        return None if lattice is None else lattice.step

    def horizon(self, at: Risk, weights: Tensor) -> float | None:
        """The end of follow-up, if many would outlive it."""
        if not self.formulas.is_survival:
            return None
        last = float(self.times()[1].max())
        eta = at.eta(at.index(self.index_rows(at.design, [last])))
        return last if is_outlived(torch.special.ndtr(-eta), weights) else None

    def likelihood(self, design: SlopeDesign, period: float | None, weights: Tensor) -> Binary | Survival:
        y = self.events().to(weights)
        if design.baseline is None:
            return Binary(self.index_rows(design), y, weights)
        entry, leave = (times.to(weights) for times in self.times())
        rows = self.index_rows(design, leave)
        events = (y == 1).nonzero()[:, 0]
        late = (entry > 0).nonzero()[:, 0]

        def of_rows(chosen: Tensor, times: Tensor) -> IndexRows:
            return IndexRows(rows.X[..., chosen, :], rows.offset[..., chosen], design.ramps(times))

        exact = (rows, weights, events, design.baseline.rates(leave[events]), late, of_rows(late, entry[late]))
        if period is None:
            return Survival(*exact)
        start = (leave - period).where(leave - period > SLACK * period, 0).maximum(entry)[events]
        # A start at time 0 has no logarithm. Any earlier time than the exit stands in for it, and is not used.
        return GroupedSurvival(*exact, of_rows(events, start.where(start > 0, leave[events] / 2)), start == 0)

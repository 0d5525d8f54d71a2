"""Comparisons in a learned space g. To the rest of a problem they are physical: g and its Jacobian stay in here."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, hold
from torchcal.errors import InputError
from torchcal.execution import Context, Setup, broadcasts
from torchcal.likelihoods import Chi2
from torchcal.linalg.indexing import joined
from torchcal.parameters import Gather
from torchcal.problem.group import Group, Rows, Scored
from torchcal.problem.predictions import Placed, joined_reader
from torchcal.terms import Term
from torchcal.transforms import Learned, chart_coordinates

_OF_DATA = ("y", "y_err", "slope", "y_scale")


class LearnedGroup(Group):
    """Errors reach g by its slope at the prediction. At the data, the likelihood would not be a density of y."""

    charts: Any
    has_density: Tensor
    is_scored: Tensor

    def __init__(self, placed: Sequence[Placed], setup: Setup, rows: Rows) -> None:
        likelihood = placed[0].constraint.likelihood
        if isinstance(likelihood, Chi2) or not likelihood.uses_errors:
            raise InputError(f"A learned space needs a continuous density with errors, and {likelihood} is not one.")
        points: dict[Learned, list[np.ndarray]] = {}
        data = np.zeros((len(_OF_DATA), rows["ym"].shape[1]))
        for p in placed:
            data[:, p.points] = [as_numpy(joined_reader([c.read for c in p.comparisons])(name)) for name in _OF_DATA]
            for c in p.comparisons:
                if c.learned is not None:
                    points.setdefault(c.learned, []).append(p.points_of[c])
        charts = _Charts([_OnPoints(space, joined(parts), setup) for space, parts in points.items()], data)
        super().__init__([_with_errors_as_a_term(p) for p in placed], setup, charts(setup.probes[:3], rows))
        self.charts, size = charts, len(self.views[0].points)
        has_density = self.likelihood.has_density(size)
        hold(self, has_density=has_density, is_scored=has_density & ~np.isin(np.arange(size), self.given))
        self.work_per_row = 8 * data.shape[1] + sum(8 * len(part.points) * part.chart.size for part in charts.parts)

    def scored(self, theta: Tensor, rows: Rows) -> list[Scored]:
        if "log_jacobian" not in rows:
            raise InputError(
                f"This needs the errors in a fixed space, and constraint {self.numbers[0]} has a learned one. "
                "Fix it at fitted values with space=chart.at(values)."
            )
        parts = zip(super().scored(theta, rows), self.views, strict=True)
        return [scored._replace(y=view.select(rows["y"])) for scored, view in parts]

    def forward(self, theta: Tensor, rows: Rows) -> Tensor:
        rows = self.charts(theta, rows)
        return super().forward(theta, rows) + (self.views[0].select(rows["log_jacobian"]) * self.is_scored).sum(1)

    def pointwise(self, theta: Tensor, rows: Rows) -> Tensor:
        rows = self.charts(theta, rows)
        return super().pointwise(theta, rows) + self.views[0].select(rows["log_jacobian"]) * self.has_density

    def chi2(self, theta: Tensor, rows: Rows) -> Tensor:
        return super().chi2(theta, self.charts(theta, rows))

    def draw(self, theta: Tensor, rows: Rows) -> Tensor:
        view, rows = self.views[0], self.charts(theta, rows)
        y = rows["y"].clone()
        y[:, view.points] = super().draw(theta, rows)
        for part in self.charts.parts:
            y[:, part.points] = part.chart.inverse(y[:, part.points], part.alpha(theta))
        return view.select(y)


class _OnPoints(nn.Module):
    points: Tensor

    def __init__(self, space: Learned, points: np.ndarray, setup: Setup) -> None:
        super().__init__()
        self.chart, self.steps = copy.deepcopy(space.chart).to(setup.probes), Gather(setup.layout, [space.params])
        hold(self, points=points)

    def alpha(self, theta: Tensor) -> Tensor:
        return chart_coordinates(self.chart, *self.steps(theta))[:, None]


class _Charts(nn.Module):
    """A context's entries in the learned spaces, where those of the data depend on θ too, and log g′(y)."""

    parts: Any
    data: Tensor

    def __init__(self, parts: Sequence[_OnPoints], data: np.ndarray) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        hold(self, data=data)

    def forward(self, theta: Tensor, rows: Rows) -> dict[str, Tensor]:
        ym = rows["ym"]
        y, slope, log_jacobian = self.data[0].expand_as(ym), torch.ones_like(ym), torch.zeros_like(ym)
        for part in self.parts:
            alpha, points = part.alpha(theta), part.points
            data, model = part.chart(self.data[0, points], alpha), part.chart(ym[:, points], alpha)
            y, log_jacobian = y.index_copy(1, points, data.h), log_jacobian.index_copy(1, points, data.slope.log())
            ym, slope = ym.index_copy(1, points, model.h), slope.index_copy(1, points, model.slope)
        stretched = {
            name: slope * values for name, values in (dict(zip(_OF_DATA, self.data, strict=True)) | {**rows}).items()
        }
        return stretched | {"y": y, "ym": ym, "log_jacobian": log_jacobian}


@broadcasts
def _reported(c: Context) -> Tensor:
    return c.y_err


def _with_errors_as_a_term(placed: Placed) -> Placed:
    constraint = placed.constraint
    if not (constraint.statistical and any(c.y_err.any() for c in placed.comparisons)):
        return placed
    terms = [*constraint.terms, Term(_reported, kind="diag", name="reported errors")]
    return Placed(replace(constraint, terms=terms, statistical=False), placed.number, placed.points[0])

"""Comparisons in a learned space g. To the rest of a problem they are physical: g and its Jacobian stay in here."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy, hold
from torchcal.errors import InputError
from torchcal.execution import Context, Setup, broadcasts
from torchcal.execution.calls import Varying
from torchcal.likelihoods import Chi2
from torchcal.linalg.indexing import joined
from torchcal.parameters import Gather
from torchcal.problem.group import Group, View
from torchcal.problem.predictions import Placed, joined_reader
from torchcal.terms import Term
from torchcal.transforms import Learned, chart_coordinates

_OF_DATA = ("y", "y_err", "slope", "y_scale")


class LearnedGroup(Group):
    """Errors reach g by its slope at the prediction. At the data, the likelihood would not be a density of y."""

    has_density: Tensor
    is_learned = True

    def __init__(self, placed: Sequence[Placed], setup: Setup, rows: Varying) -> None:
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
        self.charts = charts
        hold(self, has_density=self.likelihood.has_density(len(self.views[0].points)))
        self.work_per_row = 8 * data.shape[1] + sum(8 * len(part.points) * part.chart.size for part in charts.parts)

    def in_space(self, theta: Tensor, rows: Varying) -> Varying:
        return self.charts(theta, rows)

    def data(self, view: View, entries: Varying) -> Tensor:
        return view.select(entries["y"])

    def log_slopes(self, entries: Varying) -> Tensor:
        return self.views[0].select(entries["log_jacobian"]) * self.has_density

    def mapped(self, theta: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = self.charts.mapped(theta, self._among_all_points(y))
        return self.views[0].select(values), self.log_slopes({"log_jacobian": slopes.log()})

    def unmapped(self, theta: Tensor, values: Tensor) -> Tensor:
        y = self._among_all_points(values)
        for part in self.charts.parts:
            y[:, part.points] = part.chart.inverse(y[:, part.points], part.alpha(theta))
        return self.views[0].select(y)

    def _among_all_points(self, values: Tensor) -> Tensor:
        whole = self.charts.data[0].repeat(len(values), 1)
        whole[:, self.views[0].points] = values
        return whole


class _OnPoints(nn.Module):
    points: Tensor

    def __init__(self, space: Learned, points: np.ndarray, setup: Setup) -> None:
        super().__init__()
        self.chart = copy.deepcopy(space.chart).to(setup.probes)
        self.steps = Gather(setup.layout, [space.params])
        hold(self, points=points)

    def alpha(self, theta: Tensor) -> Tensor:
        return chart_coordinates(self.chart, *self.steps(theta))[:, None]


class _Charts(nn.Module):
    """A context's entries in the learned spaces, where those of the data depend on θ too, and log g′(y)."""

    data: Tensor

    def __init__(self, parts: Sequence[_OnPoints], data: np.ndarray) -> None:
        super().__init__()
        self.parts: Modules[_OnPoints] = Modules(parts)
        hold(self, data=data)

    def mapped(self, theta: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """g(y) and g′(y), as (rows, points). `y` may have one row for all."""
        values = y.expand(len(theta), -1)
        slopes = torch.ones_like(values)
        for part in self.parts:
            at = part.chart(y[:, part.points], part.alpha(theta))
            values = values.index_copy(1, part.points, at.h)
            slopes = slopes.index_copy(1, part.points, at.slope)
        return values, slopes

    def forward(self, theta: Tensor, rows: Varying) -> dict[str, Tensor]:
        y, slope_at_data = self.mapped(theta, self.data[:1])
        ym, slope = self.mapped(theta, rows["ym"])
        physical = {**dict(zip(_OF_DATA, self.data, strict=True)), **rows}
        stretched = {name: slope * values for name, values in physical.items()}
        return stretched | {"y": y, "ym": ym, "log_jacobian": slope_at_data.log()}


@broadcasts
def _reported(c: Context) -> Tensor:
    return c.y_err


def _with_errors_as_a_term(placed: Placed) -> Placed:
    constraint = placed.constraint
    if not (constraint.statistical and any(c.y_err.any() for c in placed.comparisons)):
        return placed
    terms = [*constraint.terms, Term(_reported, kind="diag", name="reported errors")]
    return Placed(replace(constraint, terms=terms, statistical=False), placed.number, placed.points[0])

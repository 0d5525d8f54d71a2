"""The likelihood of one constraint, or of several whose log likelihoods simply add."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import Modules, as_numpy, hold
from torchcal.execution import Setup
from torchcal.execution.calls import Varying
from torchcal.execution.compiled import Compiled
from torchcal.internals import Movable, is_transforming
from torchcal.likelihoods import Chi2, Gaussian, Likelihood
from torchcal.linalg import Covariance, Scatter, Select, Structure
from torchcal.linalg.indexing import joined
from torchcal.linalg.kronecker import GridStructure
from torchcal.parameters import Gather
from torchcal.problem.pieces import Pieces
from torchcal.problem.predictions import Placed
from torchcal.problem.refusals import refuse_singular, refuse_unused_errors
from torchcal.problem.separable import GridPieces, separable_grid


def grouped(placed: Sequence[Placed]) -> list[list[Placed]]:
    groups: dict[object, list[Placed]] = defaultdict(list)
    for p in placed:
        c = p.constraint
        if c.active.any():
            adds = type(c.likelihood) in (Gaussian, Chi2) and not c.conditioned.any()
            groups[(type(c.likelihood), c.weight, p.is_learned) if adds else p.number].append(p)
        else:
            for term in c.terms:
                p.support(term)
    return list(groups.values())


class Group(Compiled):
    """The compiled terms of some constraints, with a view of their active and given points, and one of the given alone.

    The methods are those of a fixed space, in which there is nothing to map.
    """

    likelihood: Likelihood
    pieces: "Modules[Pieces | GridPieces]"
    views: "Modules[View]"
    is_active: Tensor
    is_learned = False

    def __init__(self, placed: Sequence[Placed], setup: Setup, rows: Varying) -> None:
        super().__init__()
        first = placed[0].constraint
        self.numbers = [p.number for p in placed]
        self.weight = first.weight
        self.values = Gather(setup.layout, [first.likelihood.params])
        refuse_unused_errors(placed[0])
        points = joined([p.points for p in placed])
        active = np.concatenate([p.constraint.active for p in placed])
        given = np.concatenate([p.constraint.conditioned for p in placed]) & (not first.likelihood.is_pointwise)
        self.likelihood = first.likelihood.at(placed[0].comparisons, active | given)
        grid = None if given.any() else separable_grid(placed, points[active])
        self.pieces = Modules(Pieces(kind, placed, setup, rows) for kind in ("diag", "mode"))
        self.pieces.append(GridPieces(grid, setup) if grid else Pieces("matrix", placed, setup, rows))
        probed = [piece(setup.probes[:3], {name: row[:3] for name, row in rows.items()}) for piece in self.pieces]
        size = rows["ym"].shape[1]
        self.views = Modules(
            View(points[mask], size, placed, self.pieces, probed) for mask in (active | given, given) if mask.any()
        )
        # Places within the first view: of the given points, and of each constraint's active ones.
        self.given = np.flatnonzero(given[active | given])
        hold(self, is_active=active[active | given])
        self.active = {p.number: np.searchsorted(self.views[0].points, p.points[p.constraint.active]) for p in placed}

    def in_space(self, theta: Tensor, rows: Varying) -> Varying:
        """The context's entries in the space where the errors are defined."""
        return rows

    def data(self, view: "View", entries: Varying) -> Tensor:
        """A view's y in that space."""
        return view.y

    def log_slopes(self, entries: Varying) -> Tensor | None:
        """The log Jacobian of the way there, at each point of the first view."""
        return None

    def mapped(self, theta: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """Other y at the points of the first view, in that space, and their `log_slopes`."""
        return y, None

    def unmapped(self, theta: Tensor, values: Tensor) -> Tensor:
        """The inverse of `mapped`."""
        return values


class View(Movable):
    """The covariance of some of a group's points. Whatever part of it is constant is factored once."""

    y: Tensor
    reported: Tensor

    def __init__(
        self,
        points: np.ndarray,
        size: int,
        placed: Sequence[Placed],
        pieces: "Modules[Pieces | GridPieces]",
        probed: list[Tensor],
    ) -> None:
        super().__init__()
        self.points = points
        self.select = Select(points, size)
        place = np.full(size, -1)
        place[points] = np.arange(len(points))
        kept = place[joined([p.points for p in placed])] >= 0
        comparisons = [(c, p.constraint.statistical) for p in placed for c in p.comparisons]
        hold(self, y=np.concatenate([as_numpy(c.y) for c, _ in comparisons])[kept].astype(float))
        errors = np.concatenate([as_numpy(c.read("y_err")) * statistical for c, statistical in comparisons])
        stand_in = 0 if placed[0].constraint.likelihood.uses_errors else 1  # or an unused Σ would be singular
        hold(self, reported=errors[kept][None] ** 2 + stand_in)

        diagonals, modes, matrices = ([place[s] for s in piece.supports] for piece in pieces)
        self.into_variance = Scatter(joined(diagonals), len(points)) if diagonals else None
        # Whether one noise term, if it has one value, gives every point the same variance.
        self.may_be_uniform = (
            len(diagonals) == 1 and (diagonals[0] >= 0).sum() == len(points) and not np.ptp(errors[kept])
        )
        shape = last.shape if isinstance(last := pieces[2], GridPieces) else None
        self.structure = GridStructure(shape, matrices[0], modes) if shape else Structure(len(points), modes, matrices)
        self.cached: dict[str, Covariance] = {}
        singular = self.singular_points(*probed)
        if singular.size and modes and not shape:
            self.structure = Structure(len(points), modes, matrices, weak=singular)
            singular = self.singular_points(*probed)
        # A term that varies may yet make the covariance regular at other values.
        varying = joined([piece.supports[i] for piece in pieces for i in piece.varying])
        correlated = joined([*pieces[1].supports, *pieces[2].supports])
        refuse_singular(points[singular], varying, correlated, placed)
        diagonal_varies, modes_vary, matrices_vary = (bool(piece.varying) for piece in pieces)
        self.base_varies = diagonal_varies or matrices_vary or (modes_vary and self.structure.folds_modes)
        self.varies = self.base_varies or modes_vary

    def singular_points(self, *pieces: Tensor) -> np.ndarray:
        """Those at which the covariance is singular to rounding, in every row."""
        return self.structure.singular_points(self._base(*pieces))

    def _base(self, diagonals: Tensor, modes: Tensor, matrices: Tensor) -> Covariance:
        if self.into_variance is None:
            variance = self.reported
        elif self.may_be_uniform and not diagonals.stride(1):
            variance = (self.reported[:, :1] + diagonals[:, :1].square()).expand(-1, len(self.points))
        else:
            variance = self.reported + self.into_variance(diagonals.square())
        return self.structure.base(variance, modes, matrices)

    def forward(self, diagonals: Tensor, modes: Tensor, matrices: Tensor) -> Covariance:
        if "whole" in self.cached:
            return self.cached["whole"]
        base = self.cached.get("base") or self._base(diagonals, modes, matrices)
        whole = self.structure.with_modes(base, modes)
        # Tensors made under inference mode or inside a torch.func transform cannot be used outside it.
        if not torch.is_inference_mode_enabled() and not is_transforming():
            if not self.varies:
                self.cached = {"whole": whole}
            elif not self.base_varies:
                self.cached = {"base": base}
        return whole

    def moved(self) -> None:
        self.cached = {}

    def describe(self) -> str:
        if self.base_varies:
            return self.structure.describe()
        return self.structure.describe() + (", all but the modes factored once" if self.varies else ", factored once")

"""The first stage of a marginal-slope fit: calibrated scores, their correlation, and the effect of their errors."""

import math
from collections.abc import Iterable
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy, as_tensor, freeze, joined_columns
from torchcal.conditional.covariance.model import ConditionalCovariance
from torchcal.conditional.covariance.rao import Span, as_counts
from torchcal.conditional.slope.design import Risk, Scores, dense
from torchcal.conditional.slope.entry import Selection
from torchcal.conditional.slope.fit import Optimum, Survival, gradient_of, maximise
from torchcal.conditional.transformation.choice import FEWEST_VALUES
from torchcal.conditional.transformation.model import TransformationModel
from torchcal.formula.coding import model_matrix
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.parsing import parse
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.verdict import combined

_MOST_ROUNDS = 60
_SETTLED = 0.02  # standard errors
_DIFFERENCE = 1e-3  # likewise
_MOST_TIED = 0.05  # of the rows on one value. No chart can make more than that look normal


class FirstStage(nn.Module):
    """A score without one of the `charts` is standardised by the location and scale of `covariance`.

    But one that is in `units`, by name, has that mean and sd at all covariates.
    It is frozen: an outcome must not teach the scores what their distribution is.
    """

    def __init__(
        self,
        names: list[str],
        terms: ModelMatrix,
        charts: Iterable[TransformationModel],
        covariance: ConditionalCovariance,
        selection: Selection | None = None,
        units: dict[str, list[float]] | None = None,
    ) -> None:
        super().__init__()
        self.names = names
        self.terms = terms
        self.charts: Modules[TransformationModel] = freeze(Modules(charts))
        self.covariance = freeze(covariance)
        charted = [chart.response_name for chart in self.charts]
        self.is_charted = [name in charted for name in names]
        self.selection = selection
        self.units = units or {}

    @classmethod
    def fitted(
        cls,
        names: list[str],
        given: str,
        table: Table,
        weights: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray | None,
        device: torch.device,
    ) -> tuple["FirstStage", Scores]:
        """With `folds` the scores are charted, unless they are tied. Those returned are then cross-fitted.

        Its parts are fitted on the `device`, and come back to the CPU.
        """
        terms = model_matrix(parse(f"y ~ {given}").terms, table)
        charts = []
        columns = [table.constant(name) for name in names]
        counts = as_counts(weights)
        for j, name in enumerate(names):
            if folds is not None and not _is_tied(columns[j]):
                # Within bounds, a new score beyond one would be infinite.
                chart = TransformationModel(f"`{name}` ~ {given}", acts_on="score", support=None, resolution=None)
                chart.to(device).fit(table.frame, counts, groups=groups)
                columns[j] = as_tensor(chart.cross_fit(table.frame, counts, folds=folds).score)
                charts.append(chart.cpu())
        values = torch.stack(columns, 1)
        a = _covariates(terms, table)
        covariance = ConditionalCovariance().to(device).fit(values, a, weights, groups=groups)
        stage = cls(names, terms, charts, covariance.cpu())
        return stage, stage._standardised(values, a)

    @property
    def messages(self) -> list[str]:
        charts = ((f"The chart of {chart.response_name}", chart) for chart in self.charts)
        return combined([*charts, ("The scores' covariance", self.covariance)]).messages

    def _values(self, table: Table) -> Tensor:
        charted = {chart.response_name: chart.score(table.frame) for chart in self.charts}
        columns = [charted[name] if name in charted else table.numbers(name) for name in self.names]
        return joined_columns([as_tensor(column, self.covariance.placement)[..., None] for column in columns])

    def _moments(self, a: Tensor) -> tuple[Tensor, Tensor]:
        return as_tensor(self.covariance.mean(a), a), as_tensor(self.covariance.covariance(a), a)

    def _standardised(self, values: Tensor, a: Tensor) -> Scores:
        mean, covariance = self._moments(a)
        sd = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
        is_fixed = [
            is_charted or name in self.units for name, is_charted in zip(self.names, self.is_charted, strict=True)
        ]
        origin, unit = a.new_tensor([self.units.get(name, [0.0, 1.0]) for name in self.names]).unbind(1)
        z = torch.where(torch.tensor(is_fixed, device=a.device), (values - origin) / unit, (values - mean) / sd)
        return Scores(z, covariance / (sd[..., None, :] * sd[..., None]))

    def fix_units(self, table: Table, weights: Tensor, scores: Scores) -> Scores:
        """Gives each tied score one mean and sd, so that a carrier's effect is the same wherever carriers are rare."""
        z = scores.z.clone()
        shares = weights / weights.sum()
        for j in self.tied(table):
            values = table.constant(self.names[j])
            mean = shares @ values
            sd = (shares @ (values - mean).square()).sqrt()
            self.units[self.names[j]] = [float(mean), float(sd)]
            z[:, j] = (values - mean) / sd
        return scores._replace(z=z)

    def _scores(self, values: Tensor, table: Table) -> Scores:
        a = self.covariates(table)
        standard = self._standardised(values, a)
        return self.selection.undone(standard, self._located(a)) if self.selection else standard

    def correlation(self, table: Table) -> Tensor:
        return self._scores(self.covariance.placement.new_zeros(len(self.names)), table).covariance

    def forward(self, table: Table) -> Scores:
        return self._scores(self._values(table), table)

    def _located(self, a: Tensor) -> Tensor:
        """The columns on which the scores' location and scale were fitted."""
        return a[..., : self.terms.size] if all(self.is_charted) else a

    def _moving(self, a: Tensor) -> np.ndarray:
        """(2, K): whether each score's location and scale were fitted to the covariates."""
        mean, covariance = self._moments(a)
        moves = np.stack([_moves(mean), _moves(covariance.diagonal(dim1=1, dim2=2))])
        return moves & [name not in self.units for name in self.names] | self.is_charted

    def covariates(self, table: Table) -> Tensor:
        return _covariates(self.terms, table)

    def tied(self, table: Table) -> list[int]:
        return [j for j, name in enumerate(self.names) if _is_tied(table.constant(name))]

    def has_few_values(self, table: Table) -> bool:
        return any(len(table.constant(name).unique()) < FEWEST_VALUES for name in self.names)

    def moves_tied(self, table: Table) -> bool:
        """Whether it shifts or stretches a tied score by its covariates."""
        return bool(self._moving(self.covariates(table))[:, self.tied(table)].any())

    def turns(self, table: Table, scores: Scores) -> bool:
        """Whether a correlation moves between two scores that are not tied."""
        others = np.delete(np.arange(len(self.names)), self.tied(table))
        return bool(_moves(scores.covariance)[np.ix_(others, others)].any())

    def correct_for_entry(
        self, table: Table, outcome: Survival, standard: Scores, optimum: Optimum
    ) -> tuple[Optimum, Tensor]:
        """Alternates `selection` and the fit. Also gives the derivative of the fit's gradient through `selection`."""
        design = optimum.at.design
        R = optimum.at.R
        covariates = self.covariates(table)
        location_moves, scale_moves = self._moving(covariates)
        moves = np.r_[location_moves, (_moves(standard.covariance) | np.diag(scale_moves)).ravel()]
        a = self._located(covariates)
        span = Span(as_numpy(a), as_numpy(outcome.weights))

        def implied(at: Risk) -> Selection:
            return Selection.implied(span, moves, outcome, at, np.array(self.is_charted))

        for _ in range(_MOST_ROUNDS):
            before = optimum.at.coef
            self.selection = implied(optimum.at)
            scores = self.selection.undone(standard, a)
            optimum = maximise(design, outcome, R, scores, optimum.device, optimum)
            step = optimum.at.coef - before
            if optimum.messages or step @ optimum.information @ step < _SETTLED**2:
                break
        else:
            optimum.messages.append("The correction for late entry did not settle. See correct_entry=.")

        def gradient(change: Tensor | float) -> Tensor:
            moved = implied(Risk(design, optimum.at.coef + change, R, scores)).undone(standard, a)
            return gradient_of(outcome.pieces(Risk(design, optimum.at.coef, R, moved)))

        steps = _DIFFERENCE * (optimum.information.diagonal() + optimum.penalty).rsqrt()
        here = gradient(0.0)
        return optimum, torch.stack([gradient(change) - here for change in steps.diag()], 1) / steps

    def influence(self, table: Table, weights: np.ndarray, scores: Scores, optimum: Optimum, is_normal: bool) -> Tensor:
        """(rows, coefficients): what each row adds to the second stage's gradient by being in the first.

        Calibration makes the Hermite moments Heₖ₊₁(z) vanish on the span of the covariates. To first order it does so
        by moving z by −Heₖ(z) P[Heₖ₊₁(z)]/(k + 1)!, with P the projection on that span, or on constants for the shape.
        Unless the model takes the scores as normal, a constant location, scale or correlation cancels from it.
        """
        a = self.covariates(table)
        z, correlation = scores
        at = optimum.at
        span = Span(as_numpy(a), weights)
        by_shift, by_c, total = z.new_zeros(3, len(z), len(at.coef))
        for piece in optimum.pieces:
            weighted = -piece.information[:, None] * piece.jacobian
            by_shift[piece.chosen] += piece.by_shift * weighted
            by_c[piece.chosen] += piece.by_c[:, None] * weighted

        def projected(response: Tensor, rate: Tensor, moment: Tensor, moves: bool) -> Tensor:
            basis = torch.from_numpy(span.basis if moves else span.basis[:, :1])
            return (torch.from_numpy(span.weights) * moment)[:, None] * basis @ (basis.mT * rate @ response)

        moves = self._moving(a)
        r = at.r * self.selection.moments(self._located(a))[1] if self.selection else at.r
        hermite = torch.special.hermite_polynomial_he
        for j, score in enumerate(z.mT):
            for k in range(4 if self.is_charted[j] else 2):
                moment = hermite(score, k + 1) / math.factorial(k + 1)
                if is_normal or moves[min(k, 1), j]:
                    total -= projected(by_shift, r[:, j] * hermite(score, k), moment, k < 2 and moves[k, j])
        for j, k in combinations(range(z.shape[1] if is_normal else 0), 2):
            rho = correlation[:, j, k]
            moment = z[:, j] * z[:, k] - rho * (z[:, j] ** 2 + z[:, k] ** 2) / 2
            total += projected(by_c, r[:, j] * r[:, k] / at.c, moment, bool(_moves(rho)))
        return total

    def record(self) -> Record:
        return {
            "names": self.names,
            "effects": self.terms.record(),
            "charts": [chart.record() for chart in self.charts],
            "covariance": self.covariance.record(),
            "selection": self.selection and self.selection.record(),
            "units": list(self.units.items()),
        }

    @classmethod
    def from_record(cls, record: Record) -> "FirstStage":
        return cls(
            record["names"],
            ModelMatrix.from_record(record["effects"]),
            map(TransformationModel.from_record, record["charts"]),
            ConditionalCovariance.from_record(record["covariance"]),
            record["selection"] and Selection(**record["selection"]),
            dict(record.get("units", [])),  # which format 1 lacks
        )


def _is_tied(score: Tensor) -> bool:
    counts = score.unique(return_counts=True)[1]
    return len(counts) < FEWEST_VALUES or int(counts.max()) > max(_MOST_TIED * len(score), FEWEST_VALUES)


def _covariates(terms: ModelMatrix, table: Table) -> Tensor:
    """With the squares of linear terms: between unit variances, a coupling φ leaves d = 1 − φ²."""
    X = dense(terms, table)
    squares = (X[..., span].square() for basis, span in terms.placed() if basis.kind == "linear" and basis.multipliers)
    return torch.cat([X, *squares], -1)


def _moves(values: Tensor) -> np.ndarray:
    """Whether they differ between rows by more than rounding."""
    return as_numpy(values.amax(0) - values.amin(0) > 1e-13 * values.abs().amax(0))

"""A calibration problem as penalised regression: each mode u is a column, and its scale c gives λ = 1/c²."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchcal import linalg
from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.likelihoods import Gaussian
from torchcal.likelihoods.families import Family
from torchcal.linalg.indexing import joined
from torchcal.linalg.kronecker import GridStructure
from torchcal.parameters import Parameter
from torchcal.penalised.blocks import Blocks, scattered
from torchcal.problem import Problem


class Quadratic(Family):
    """log p = bη − wη²/2 on each row."""

    quadratic = True

    def __init__(self, origin: np.ndarray, weights: np.ndarray, slopes: np.ndarray) -> None:
        self.origin, self.weights, self.slopes = (as_tensor(values)[:, None] for values in (origin, weights, slopes))

    def log_prob(self, eta: Tensor) -> Tensor:
        return (eta * (self.slopes - self.weights * eta / 2))[:, 0]

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        return [self.slopes - self.weights * eta, -self.weights[..., None]]


class Parts(NamedTuple):
    """y ~ N(y − residual, base + modes modesᵀ), on the points that are fitted."""

    residual: np.ndarray
    base: sparse.csr_array
    modes: sparse.csc_array


class Linearised:
    """Knows which of `params` scales each mode (`axis`, or −1), and whether it is the scale or its `logarithm`."""

    def __init__(self, problem: Problem, params: Sequence[Parameter]) -> None:
        self.problem = problem
        self.columns = problem.columns(params)
        self.others = np.setdiff1d(np.arange(problem.ndim), self.columns)
        self.groups = [group for group in problem.evaluate(problem.probes).groups if group.weight]
        # A learned space describes the errors, so like a noise level it stays at its mode.
        spaces = [c.learned for k in problem.constraints for c in k.comparisons if c.learned is not None]
        self.integrated = np.setdiff1d(self.others, problem.columns(p for space in spaces for p in space.params))
        for group in self.groups:
            if type(group.likelihood) is not Gaussian or group.weight != 1 or len(group.views) > 1:
                raise InputError(
                    f"empirical_bayes needs Gaussian constraints of weight 1 that are not conditional on other points, "
                    f"and constraint {group.numbers[0]} is not one. Use tc.sample."
                )
            if isinstance(group.views[0].structure, GridStructure):
                raise InputError("empirical_bayes cannot take a process on a Kronecker grid. Use tc.find_map.")
        if not self.groups:
            raise InputError("The problem has no points to fit.")

        axis_of = {p: i for i, p in enumerate(params)}
        terms = [t for g in self.groups for i in g.numbers for t in problem.constraints[i].terms if t.kind == "mode"]
        self.axis = np.array([next((axis_of[p] for p in t.params if p in axis_of), -1) for t in terms], dtype=np.int64)
        self.logarithm = self._probe(params)

    def _probe(self, params: Sequence[Parameter]) -> np.ndarray:
        """Moves all the parameters, each by its own amount, and checks that only the sizes of their modes change."""
        extent = self.problem.prior.extent
        probes = self.problem.probes.flip(0)  # the median last: ym is often 0 there
        first = probes[self.problem.log_posterior(probes).isfinite().int().argmax()]
        high = extent.high[self.columns]
        second = first.clone()
        low = np.where(high > 0, extent.median[self.columns].clip(0), extent.median[self.columns])
        lower = high - np.minimum(high - low, 1 + 1e-3 * abs(high)) * np.linspace(0.3, 0.6, len(high))
        first[self.columns] = as_tensor(high)
        second[self.columns] = as_tensor(lower)
        a = self.parts(first)
        b = self.parts(second)
        if not all(np.isfinite(values).all() for values in (a.residual, a.base.data, a.modes.data)):
            raise InputError("The model or a term is not finite in the bulk of the priors. Centre them where it is.")
        size = a.modes.power(2).sum(0)
        chosen = self.axis >= 0

        def fits(ratios: np.ndarray) -> np.ndarray:
            expected = a.modes @ sparse.diags_array(np.where(chosen, ratios[self.axis], 1))
            return (b.modes - expected).power(2).sum(0) <= 1e-18 * size

        def all_fit(ratios: np.ndarray) -> np.ndarray:
            return np.bincount(self.axis[chosen], ~fits(ratios)[chosen], len(params)) == 0

        logarithm = all_fit(np.exp(lower - high))
        linear = all_fit(lower / np.where(high > 0, high, np.nan))
        used = np.bincount(self.axis[chosen], size[chosen], len(params)) > 0
        if (bad := np.flatnonzero(~used | ~(logarithm | linear))).size:
            raise InputError(
                f"{params[bad[0]].name!r} is not the scale c, or log c, of a mode on fitted points. empirical_bayes "
                "chooses the parameters of T.normalization, T.offset and T.systematic; leave others out of params."
            )
        if not np.array_equal(a.residual, b.residual) or (a.base != b.base).nnz:
            raise InputError("One of params is also used by a model, or by a term that is not a mode. Leave it out.")
        return logarithm

    def parts(self, theta: Tensor) -> Parts:
        evaluation = self.problem.evaluate(theta[None])
        size = evaluation.predictions["ym"].shape[1]
        bases = []
        modes = []
        residuals = []
        for group in self.groups:
            view = group.views[0]
            diagonals, own_modes, matrices = (piece.supports for piece in group.pieces)
            scoring = evaluation.score(group)
            sd, u, matrix = (as_numpy(values[0]) for values in scoring.pieces)
            row, column = (joined([spread(s, len(s)) for s in matrices]) for spread in (np.repeat, np.tile))
            variance = as_numpy(view.reported[0]) + np.bincount(joined(diagonals), sd**2, size)[view.points]
            dense = sparse.csr_array((matrix, (row, column)), shape=(size, size))[view.points][:, view.points]
            bases.append(sparse.diags_array(variance) + dense)
            owner = np.repeat(np.arange(len(own_modes)), [len(s) for s in own_modes])
            modes.append(sparse.csr_array((u, (joined(own_modes), owner)), shape=(size, len(own_modes)))[view.points])
            residuals.append(as_numpy(scoring.whole.y - scoring.whole.mean)[0])
        return Parts(np.concatenate(residuals), sparse.block_diag(bases, "csr"), sparse.block_diag(modes, "csc"))

    def rho(self, theta: Tensor) -> Tensor:
        """log λ = −2 log c."""
        return self.rho_of(theta[self.columns])

    def rho_of(self, values: Tensor) -> Tensor:
        return -2 * torch.where(torch.from_numpy(self.logarithm), values, values.clamp(min=0).log())

    def with_rho(self, theta: Tensor, rho: Tensor) -> Tensor:
        values = torch.where(torch.from_numpy(self.logarithm), -rho / 2, (-rho / 2).exp())
        inside = values.detach().clamp(*as_tensor(self.problem.bounds[self.columns]).T)  # rounding can overstep
        return theta.index_put((torch.from_numpy(self.columns),), inside + (values - values.detach()))

    def regression(self, theta: Tensor) -> tuple[sparse.csr_array, Quadratic, np.ndarray]:
        """The model matrix [modes, ∂ym/∂α] and its likelihood, about the mode in θ of the other parameters α.

        Also the α that have a column. The last rows hold their prior, tilted so that the mode is the problem's own.
        """
        residual, base, modes = self.parts(theta)
        unit = np.where(self.axis >= 0, as_numpy((self.rho(theta) / 2).exp())[self.axis], 1)
        jacobian = self._jacobian(theta)
        extent = self.problem.prior.extent
        moving = self.integrated[jacobian.any(0)]
        widths = (extent.high - extent.low)[moving]
        jacobian = jacobian[:, jacobian.any(0)] * widths
        whitener = _whitener(base)
        X = whitener @ sparse.hstack([modes @ sparse.diags_array(unit), sparse.csr_array(jacobian)], "csr")
        precisions, vectors = np.linalg.eigh(widths[:, None] * self._prior_precision(theta, moving) * widths)
        prior_rows = sparse.hstack([sparse.csr_array((len(moving), len(unit))), sparse.csr_array(vectors.T)])
        family = Quadratic(
            np.concatenate([whitener @ residual, np.zeros(len(moving))]),
            np.concatenate([np.ones(len(residual)), precisions.clip(0)]),
            np.concatenate([np.zeros(len(residual)), -(self._solved_residual(theta) @ jacobian) @ vectors]),
        )
        return sparse.vstack([X, prior_rows], "csr"), family, moving

    def _solved_residual(self, theta: Tensor) -> np.ndarray:
        """Σ⁻¹ r"""
        evaluation = self.problem.evaluate(theta[None])
        scored = [evaluation.score(group).whole for group in self.groups]
        return np.concatenate([as_numpy(cov.solve(y - mean))[0] for y, mean, cov in scored])

    def _jacobian(self, theta: Tensor) -> np.ndarray:
        """∂ym/∂α"""
        index = torch.from_numpy(self.integrated)
        if not len(index):
            return np.zeros((sum(len(group.views[0].points) for group in self.groups), 0))

        def predicted(values: Tensor) -> Tensor:
            rows = theta.expand(len(values), -1).index_copy(1, index, values)
            predictions = self.problem.evaluate(rows).predictions
            return torch.cat([g.views[0].select(g.in_space(rows, predictions)["ym"]) for g in self.groups], 1)

        return as_numpy(linalg.jacobian(predicted, theta[index], self.problem.chunk_rows))

    def _prior_precision(self, theta: Tensor, columns: np.ndarray) -> np.ndarray:
        if not len(columns):
            return np.zeros((0, 0))
        index = torch.from_numpy(columns)

        def log_prior(values: Tensor) -> Tensor:
            return self.problem.prior(theta.expand(len(values), -1).index_copy(1, index, values)) + 0 * values.sum(1)

        return -as_numpy(linalg.hessian(log_prior, theta[index], self.problem.chunk_rows))


def _whitener(covariance: sparse.csr_array) -> sparse.csr_array:
    entries = covariance.tocoo()
    blocks = Blocks(covariance.shape[0], entries.row, entries.col)
    stacks = []
    for members, block in blocks.by_width():
        stacked = blocks.stack(block[entries.row], entries.row, entries.col, entries.data, members.shape)
        try:
            stacks.append((members, np.tril(np.linalg.inv(np.linalg.cholesky(stacked)))))
        except np.linalg.LinAlgError as error:
            raise InputError(
                "empirical_bayes needs every point to have some variance besides its modes. Give y_err, or add T.noise."
            ) from error
    return scattered(covariance.shape[0], stacks)

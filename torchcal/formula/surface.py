"""Radial bases, of several columns at once: thin plate splines and Gaussian processes."""

import copy
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, device_for_float64, hold, refer
from torchcal.errors import InputError, brief
from torchcal.formula.placing import MOST_FUNCTIONS, by_roughness, constant_column, orthonormal, thin_plate_weights
from torchcal.formula.table import Table
from torchcal.io.savable import Record

if TYPE_CHECKING:
    from gpytorch.kernels import Kernel

Kernels: TypeAlias = "Mapping[str, Kernel]"

_KNOTS = 400  # or two for each function
_ROWS_PER_CHUNK = 1024
_NEGLIGIBLE = 1e-10  # of a kernel's largest eigenvalue
_LOG_REACH = 2.5  # lengths are sought up to 12 times beyond both the given one and the data's spread
_MATERN = {"matern": 2.5, "matern52": 2.5, "matern32": 1.5, "exponential": 0.5}


class Surface(nn.Module):
    """Combinations, by `mixing`, of a few polynomials and of one function about each knot. The first is constant.

    They are functions of (x − origin)/unit. `roughness` is their diagonal penalty, and `extent` the data's range.
    """

    origin: Tensor
    unit: Tensor
    knots: Tensor
    mixing: Tensor
    roughness: Tensor
    extent: Tensor

    def __init__(self, columns: Sequence[str], **arrays: ArrayLike) -> None:
        super().__init__()
        self.columns = list(columns)
        hold(self, **arrays)

    def parts(self, u: Tensor) -> Tensor:
        """(..., rows, polynomials + knots) at `u`, (..., rows, columns)."""
        raise NotImplementedError

    def forward(self, table: Table) -> Tensor:
        columns = [as_tensor(table.numbers(name)).to(device_for_float64(self.origin)) for name in self.columns]
        x = torch.stack(torch.broadcast_tensors(*columns), -1)
        u = ((x - self.origin.to(x)) / self.unit.to(x)).to(self.mixing)
        return torch.cat([self.parts(chunk) @ self.mixing for chunk in u.split(_ROWS_PER_CHUNK, -2)], -2)

    def record(self) -> Record:
        return {"columns": self.columns, **{name: array.tolist() for name, array in self.named_buffers()}}

    @staticmethod
    def from_record(record: Record, kernels: Kernels) -> "Surface":
        if "name" not in record:
            return ThinPlate(**record)
        kernel = kernel_named(record["name"], kernels)
        kernel.load_state_dict({name: as_tensor(value) for name, value in record["state"]})
        return Process(kernel=kernel, **{key: value for key, value in record.items() if key != "state"})


class ThinPlate(Surface):
    """The penalty is the integral of all squared derivatives of one order, so every direction counts alike."""

    @property
    def order(self) -> int:
        """The lowest at which the surface has a continuous slope."""
        return (len(self.columns) + 1) // 2 + 1

    def polynomials(self, u: Tensor) -> Tensor:
        """Those without a penalty: 1, each column, and any products."""
        choices = (combinations_with_replacement(range(u.shape[-1]), degree) for degree in range(self.order))
        return torch.stack([u[..., list(choice)].prod(-1) for group in choices for choice in group], -1)

    def radial(self, u: Tensor) -> Tensor:
        square = (u[..., None, :] - self.knots).square().sum(-1).clamp(min=1e-30)
        power = square ** (self.order - len(self.columns) / 2)
        return power if len(self.columns) % 2 else power * square.log()

    def parts(self, u: Tensor) -> Tensor:
        return torch.cat([self.polynomials(u), self.radial(u)], -1)

    @classmethod
    def placed(cls, columns: Sequence[str], x: np.ndarray, k: int | None) -> Self:
        k = k or (30 if len(columns) == 2 else 110)
        origin = x.mean(0)
        unit = np.full(len(columns), np.sqrt(x.var(0).sum()))
        surface = cls(columns, origin=origin, unit=unit, knots=(_knots(columns, x, k) - origin) / unit)
        polynomials = as_numpy(surface.polynomials(surface.knots))
        flat = polynomials.shape[1]
        if (k := min(k, len(polynomials))) <= flat or np.linalg.matrix_rank(polynomials) < flat:
            raise InputError(
                f"A surface in {', '.join(columns)} needs k above {flat}, and more points than that, not all in a line."
            )
        kernel = as_numpy(surface.radial(surface.knots))
        weights = thin_plate_weights(kernel, polynomials, k)
        energies, directions = np.linalg.eigh(weights.T @ kernel @ weights)
        space = torch.block_diag(torch.eye(flat, dtype=torch.float64), as_tensor(weights @ directions))
        values = surface.parts(surface.knots) @ space / len(kernel) ** 0.5
        straight, curved = orthonormal(values, torch.eye(k, flat, dtype=torch.float64))
        curved, roughness = by_roughness(curved, as_tensor(np.diag(np.r_[np.zeros(flat), abs(energies) ** 0.5])))
        mixing = space @ torch.cat([straight, curved], 1)
        hold(surface, mixing=mixing, roughness=np.r_[np.zeros(flat), as_numpy(roughness)], extent=_extent(x))
        return surface


class Process(Surface):
    """The leading eigenfunctions of a gpytorch kernel, scaled so that a ridge penalty is the process's prior."""

    kernel: "Kernel"

    def __init__(self, columns: Sequence[str], name: str, kernel: "Kernel", **arrays: ArrayLike) -> None:
        super().__init__(columns, **arrays)
        self.name = name
        refer(self, kernel=kernel)  # it stays in float64 on the CPU

    def parts(self, u: Tensor) -> Tensor:
        knots = self.knots.cpu().double()
        covariance = self.kernel(u.cpu().double(), knots.expand(*u.shape[:-2], -1, -1)).to_dense()
        return torch.cat([torch.ones_like(u[..., :1]), covariance.to(u)], -1)

    @classmethod
    def placed(
        cls, columns: Sequence[str], x: np.ndarray, k: int | None, name: str, kernels: Kernels, stretch: float
    ) -> Self:
        """A user's kernel sees the columns as they are, and a named one sees them standardised.

        The kernel's length scales, but for those that are frozen, are multiplied by `stretch`.
        """
        k = k or (50 if len(columns) == 1 else 100)
        origin, unit = (np.zeros(x.shape[1]), np.ones(x.shape[1])) if name in kernels else (x.mean(0), x.std(0))
        knots = (_knots(columns, x, k) - origin) / unit
        kernel = kernel_named(name, kernels, stretch)
        surface = cls(columns, name, kernel, origin=origin, unit=unit, knots=knots)
        try:
            values, vectors = torch.linalg.eigh(surface.parts(surface.knots)[:, 1:])
        except RuntimeError as error:
            raise InputError(f"The kernel {name!r} fails on the columns {list(columns)}: {brief(error)}") from error
        count = min(k, int((values > _NEGLIGIBLE * values[-1]).sum()))
        mixing = torch.block_diag(values.new_ones(1, 1), (vectors * values.abs().rsqrt()).flip(1)[:, :count])
        hold(surface, mixing=mixing, roughness=np.r_[0.0, np.ones(count)], extent=_extent(x))
        return surface

    def log_stretches(self, kernels: Kernels) -> tuple[float, float] | None:
        """The range in which to seek the log of a factor on its length scales, if it has any that are free."""
        parts = with_free_lengths(kernel_named(self.name, kernels, frozen=False))
        if not parts:
            return None
        given = float(torch.cat([part.lengthscale.detach().flatten() for part in parts]).log().mean())
        matching = float(self.knots.std(0).log().mean()) - given
        return min(matching, 0) - _LOG_REACH, max(matching, 0) + _LOG_REACH

    def record(self) -> Record:
        state = [[name, value.tolist()] for name, value in self.kernel.state_dict().items()]
        return super().record() | {"name": self.name, "state": state}


def kernel_named(name: str, kernels: Kernels, stretch: float = 1.0, frozen: bool = True) -> "Kernel":
    """A copy, in float64."""
    import gpytorch  # slow to import

    if name in kernels:
        kernel = copy.deepcopy(kernels[name])
    elif name in (*_MATERN, "rbf"):
        kernel = gpytorch.kernels.RBFKernel() if name == "rbf" else gpytorch.kernels.MaternKernel(_MATERN[name])
    else:
        raise InputError(
            f"There is no kernel {name!r}. Use one of {[*_MATERN, 'rbf']}, or give a gpytorch kernel that name: "
            f"kernels={{{name!r}: kernel}}, in GAM() or GAM.load()."
        )
    if not isinstance(kernel, gpytorch.kernels.Kernel):
        raise InputError(f"kernels[{name!r}] must be a gpytorch kernel, not a {type(kernel).__name__}.")
    kernel = kernel.to("cpu", torch.float64)
    for part in with_free_lengths(kernel):
        part.lengthscale = stretch * part.lengthscale.detach()
    return kernel.requires_grad_(False) if frozen else kernel


def with_free_lengths(kernel: "Kernel") -> list["Kernel"]:
    parts = [kernel, *kernel.sub_kernels()]
    return [part for part in parts if part.has_lengthscale and part.raw_lengthscale.requires_grad]


def _knots(columns: Sequence[str], x: np.ndarray, k: int) -> np.ndarray:
    """Distinct rows of x. If those are many, half are spread to cover all, and half follow the data's density."""
    if k > MOST_FUNCTIONS:
        raise InputError(f"k={k} for {', '.join(columns)} is above the limit of {MOST_FUNCTIONS}.")
    if (constant := np.flatnonzero(np.ptp(x, axis=0) == 0)).size:
        raise constant_column(columns[constant[0]])
    count = max(_KNOTS, 2 * k)
    rows = np.unique(x, axis=0)
    if len(rows) <= count:
        return rows
    rows = np.random.default_rng(0).permutation(rows)[: 20 * count]
    scaled = rows / rows.std(0).clip(1e-300)
    distance = np.full(len(rows), np.inf)
    chosen = []
    for number in range(count):
        chosen.append(number if number < count // 2 else int(distance.argmax()))
        distance = np.minimum(distance, np.square(scaled - scaled[chosen[-1]]).sum(1))
    return rows[chosen]


def _extent(x: np.ndarray) -> np.ndarray:
    return np.c_[x.min(0), x.max(0)]

"""A gpytorch kernel as a function of its hyperparameters. Importing this module imports gpytorch."""

import copy
import operator
from collections.abc import Hashable, Iterator
from functools import reduce
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from gpytorch import kernels
from linear_operator import to_dense
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError, brief
from torchcal.execution import CallFunction, Context, batched
from torchcal.internals import has_transform
from torchcal.memory import is_out_of_memory
from torchcal.modes import exclusive
from torchcal.parameters.families import as_typed
from torchcal.parameters.joint import LogOf

SCALES = ("outputscale", "variance", "constant")
_PLUMBING = set(vars(gpytorch.Module()))


class Hyperparameter(NamedTuple):
    """One element of one of a kernel's parameters."""

    name: str
    kind: str  # such as "lengthscale"
    value: float
    bounds: tuple[float, float]
    prior: LogOf | None
    dims: list[int] | None  # the inputs that it acts on
    sets_scale: bool  # whether it carries the units of y²
    in_log: bool


class Gram(CallFunction):
    """K(x, x) from the free hyperparameters' values, on a private float64 copy of a kernel."""

    def __init__(self, kernel: kernels.Kernel, log: bool) -> None:
        super().__init__()
        if not isinstance(kernel, kernels.Kernel) or kernel.batch_shape:
            raise InputError(f"T.kernel takes an unbatched gpytorch kernel, such as MaternKernel(2.5), not {kernel!r}.")
        own = copy.deepcopy(kernel)
        self.hyperparameters: list[Hyperparameter] = []
        self.slots: list[tuple[nn.Module, str, torch.Size]] = []
        for module, path, dims, sets_scale in _walk(own, "", None, True, set()):
            module.covar_dist = _distance  # type: ignore[assignment]
            for raw in list(dict(module.named_parameters(recurse=False))):
                self._take_over(module, raw, path, dims, sets_scale, log)
        self.kernel = own.double()
        # Kernels that agree in all but their free values are one function, which a problem calls once.
        free = {id(getattr(module, raw)) for module, raw, _ in self.slots}
        self._likeness = (*(_fingerprint(module, free) for module in own.modules()), log)

    def likeness(self) -> Hashable:
        return self._likeness

    def _take_over(
        self, module: kernels.Kernel, raw: str, path: str, dims: list[int] | None, sets_scale: bool, log: bool
    ) -> None:
        """Turns a raw parameter into a buffer that holds the constrained value itself."""
        kind = raw.removeprefix("raw_")
        parameter = getattr(module, raw)
        constraint = getattr(module, f"{raw}_constraint", None)
        value = as_typed(parameter if constraint is None else constraint.transform(parameter))
        edges = (-np.inf, np.inf) if constraint is None else (constraint.lower_bound, constraint.upper_bound)
        lower, upper = (np.broadcast_to(as_typed(e), value.shape) for e in edges)
        listed = module.named_priors() if isinstance(module, gpytorch.Module) else ()
        priors = {name: prior for name, owner, prior, *_ in listed if owner is module}
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        known = {f"{name.removeprefix('raw_')}_prior" for name, _ in own}
        if stray := [name for name, p in priors.items() if name not in known or has_transform(p)]:
            raise InputError(f"The kernel's prior {stray[0]!r} is not directly on a hyperparameter. Use params=.")
        delattr(module, raw)
        module.register_buffer(raw, as_tensor(value), persistent=False)
        if constraint is not None:
            setattr(module, f"{raw}_constraint", gpytorch.constraints.Positive(transform=None))
        if not parameter.requires_grad:
            return
        self.slots.append((module, raw, parameter.shape))
        for i, (v, low, high) in enumerate(zip(value.ravel(), lower.ravel(), upper.ravel(), strict=True)):
            name = path + kind + (f"_{i}" if value.size > 1 else "")
            is_ard = value.size > 1 and value.size == getattr(module, "ard_num_dims", None)
            own_dims = [dims[i] if dims else i] if is_ard else dims
            if isinstance(module, kernels.PeriodicKernel) and kind == "lengthscale":
                own_dims = []  # it divides a sine
            prior = priors.get(f"{kind}_prior")
            prior = LogOf.element(prior, i, value.shape) if prior is not None else None
            self.hyperparameters.append(
                Hyperparameter(name, kind, v, (low, high), prior, own_dims, sets_scale, log and low >= 0)
            )

    def forward(self, c: Context, *values: Tensor, part: int | None = None) -> Tensor:
        if not isinstance(x := c.x, Tensor):
            raise InputError("A kernel needs numeric coordinates. Give coords= to make them from x.")
        values = tuple(v.exp() if h.in_log else v for v, h in zip(values, self.hyperparameters, strict=True))
        x = x.reshape(len(x), -1)
        if self.fallbacks:
            return batched(self._looped)(part, x, *values)
        try:
            return self._one(part, x, *values)
        except RuntimeError as error:  # vmap cannot follow this kernel
            if is_out_of_memory(error):
                raise
            matrix = batched(self._looped)(part, x, *values)
            self.fallbacks = [f"{type(self.kernel).__name__} is evaluated row by row: {brief(error)}"]
            return matrix

    def product(self) -> list[kernels.Kernel]:
        """The two factors of a product kernel, perhaps scaled, if they act on different inputs; otherwise none."""
        inner = _unscaled(self.kernel)
        if not isinstance(inner, kernels.ProductKernel) or inner.active_dims is not None or len(inner.kernels) != 2:
            return []
        dims = [part.active_dims for part in inner.kernels]
        return [] if any(d is None for d in dims) or torch.isin(*dims).any() else list(inner.kernels)

    def _looped(self, part: int | None, x: Tensor, *values: Tensor) -> Tensor:
        if x.ndim == 2:
            return self._one(part, x, *values)
        return torch.stack([self._looped(part, *row) for row in zip(x, *values, strict=True)])

    def _one(self, part: int | None, x: Tensor, *values: Tensor) -> Tensor:
        remaining = iter(values)
        # Outside trace mode gpytorch's second derivatives in a length scale are wrong.
        with exclusive(), gpytorch.settings.trace_mode(True), gpytorch.settings.lazily_evaluate_kernels(False):
            saved = [getattr(module, raw) for module, raw, _ in self.slots]
            try:
                for module, raw, shape in self.slots:
                    setattr(module, raw, torch.stack([next(remaining) for _ in range(shape.numel())]).reshape(shape))
                if part is None:
                    return _dense(self.kernel, x)
                scale = self.kernel.outputscale if part == 0 and isinstance(self.kernel, kernels.ScaleKernel) else 1
                return scale * _dense(_unscaled(self.kernel).kernels[part], x)
            finally:
                for (module, raw, _), buffer in zip(self.slots, saved, strict=True):
                    setattr(module, raw, buffer)


def _unscaled(kernel: kernels.Kernel) -> kernels.Kernel:
    return kernel.base_kernel if isinstance(kernel, kernels.ScaleKernel) else kernel


def _walk(
    module: kernels.Kernel, path: str, dims: list[int] | None, sets_scale: bool, seen: set[int]
) -> Iterator[tuple[kernels.Kernel, str, list[int] | None, bool]]:
    """Each module of a kernel once, with a short name and its inputs. Of a product's scales, the first has units."""
    if id(module) in seen or isinstance(module, gpytorch.priors.Prior | gpytorch.constraints.Interval):
        return
    seen.add(id(module))
    if getattr(module, "active_dims", None) is not None and not isinstance(module, kernels.ScaleKernel):
        dims = [dims[i] if dims else i for i in module.active_dims.tolist()]
    yield module, path, dims, sets_scale
    if isinstance(module, kernels.AdditiveKernel | kernels.ProductKernel):
        for i, part in enumerate(module.kernels):
            has_scale = any(name.endswith(SCALES) for name, _ in part.named_parameters())
            yield from _walk(part, f"{path}{i}_", dims, sets_scale, seen)
            sets_scale = sets_scale and not (has_scale and isinstance(module, kernels.ProductKernel))
        return
    for name, child in module.named_children():
        is_plain = name == "base_kernel" and not isinstance(child, type(module))
        inner = sets_scale and not isinstance(module, kernels.ScaleKernel)
        yield from _walk(child, path if is_plain else f"{path}{name}_", dims, inner, seen)


def _fingerprint(module: nn.Module, free: set[int]) -> object:
    def key(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return tuple(value.shape), None if id(value) in free else as_numpy(value).tobytes()
        return value if isinstance(value, Hashable) else id(value)

    if isinstance(module, gpytorch.priors.Prior):
        return None
    settings = {name: value for name, value in vars(module).items() if name not in _PLUMBING}
    settings.update(module.named_buffers(recurse=False))
    return type(module), tuple((name, key(value)) for name, value in settings.items())


def _dense(kernel: kernels.Kernel, x: Tensor) -> Tensor:
    """Composites are combined here, as gpytorch multiplies through approximate roots."""
    if isinstance(kernel, kernels.ScaleKernel):
        return kernel.outputscale * _dense(kernel.base_kernel, x)
    if kernel.active_dims is not None:
        x = x.index_select(-1, kernel.active_dims)
    if isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
        combine = operator.add if isinstance(kernel, kernels.AdditiveKernel) else operator.mul
        return reduce(combine, (_dense(part, x) for part in kernel.kernels))
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise InputError(f"The kernel has ard_num_dims={kernel.ard_num_dims}, but its coordinates have {x.shape[-1]}.")
    if type(kernel) in (kernels.RBFKernel, kernels.MaternKernel) and kernel.lengthscale.numel() == 1:
        # The distances are then the same for every row, which saves most of the work.
        distance = _distance(x, x)
        length = kernel.lengthscale[0, 0]
        if type(kernel) is kernels.RBFKernel:
            return torch.exp(distance.square() * (-0.5 / length**2))
        s = distance * (-((2 * kernel.nu) ** 0.5) / length)
        return s.exp() if kernel.nu == 0.5 else s.exp() * (1 - s if kernel.nu == 1.5 else 1 + s * (s / 3 - 1))
    if type(kernel) is kernels.LinearKernel:  # gpytorch's compares its inputs' values, which cannot be recorded
        return (x * kernel.variance) @ x.mT
    return to_dense(kernel.forward(x, x))


def _distance(
    x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, square_dist: bool = False, **_: object
) -> Tensor:
    """From differences. gpytorch expands the square, which loses half the digits of a short distance."""
    if last_dim_is_batch:
        x1 = x1.mT[..., None]
        x2 = x2.mT[..., None]
    differences = x1 - x2 if diag else x1[..., :, None, :] - x2[..., None, :, :]
    if differences.shape[-1] == 1 and not square_dist:
        return differences[..., 0].abs()
    squares = differences.square().sum(-1)
    return squares if square_dist else torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)

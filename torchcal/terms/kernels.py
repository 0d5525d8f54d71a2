"""A Gaussian-process discrepancy, on any gpytorch kernel. Importing this module imports gpytorch."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np
from gpytorch import kernels
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution import CallFunction, Context
from torchcal.parameters import Parameter, as_parameters
from torchcal.parameters.joint import PriorLike
from torchcal.terms.gram import SCALES, Gram, Hyperparameter
from torchcal.terms.helpers import constant_amplitude
from torchcal.terms.term import Coords, Factor, Fixed, On, Shape, Term


class Outer(CallFunction):
    """a aᵀ"""

    def __init__(self, amplitude: Callable[..., ArrayLike]) -> None:
        super().__init__()
        self.amplitude = amplitude

    def likeness(self) -> Hashable:
        return Outer, id(self.amplitude)

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        a = self.amplitude(c, *values)
        a = a if isinstance(a, Tensor) else as_tensor(a)
        return (a * a).expand(len(c), len(c)) if a.ndim == 0 else a[:, None] * a


class _Part(nn.Module):
    def __init__(self, gram: Gram, part: int) -> None:
        super().__init__()
        self.gram = gram
        self.part = part

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        return self.gram(c, *values, part=self.part)


class KernelTerm(Term):
    fn: Gram

    def __init__(
        self,
        kernel: kernels.Kernel,
        on: On,
        coords: Coords,
        amplitude: Shape | None,
        amplitude_params: Iterable[Parameter],
        params: Iterable[Parameter] | None,
        log: bool | None,
        prefix: str,
    ) -> None:
        gram = Gram(kernel, log is not False)
        own = [_parameter(h, prefix) for h in gram.hyperparameters] if params is None else as_parameters(params)
        if len(own) != len(gram.hyperparameters) or any(p.shape for p in own):
            names = [h.name for h in gram.hyperparameters]
            raise InputError(f"params= needs one scalar Parameter for each of the kernel's {names}; got {len(own)}.")
        amplitude_params = as_parameters(amplitude_params)
        if amplitude_params and not callable(amplitude):
            raise InputError("amplitude_params needs amplitude=, a function such as T.constant_amplitude.")
        super().__init__(gram, own + amplitude_params, "matrix", on, coords, name=f"kernel[{type(kernel).__name__}]")
        self.own = len(own)
        self.made_its_params = params is None
        if log is None and params is not None:
            self.assumed_log = [p for p, h in zip(own, gram.hyperparameters, strict=True) if h.in_log]
        self.outer: Outer | None = None
        if amplitude is not None:
            self.outer = Outer(amplitude if callable(amplitude) else Fixed(amplitude, "an amplitude"))

    def factors(self) -> list[Factor]:
        gram = Factor(self.fn, self.params[: self.own])
        return [gram] if self.outer is None else [gram, Factor(self.outer, self.params[self.own :])]

    def separated(self) -> list[tuple[list[int], list[Factor]]] | None:
        parts = self.fn.product()
        amplitude = self.outer.amplitude if self.outer else constant_amplitude
        is_constant = amplitude is constant_amplitude or (isinstance(amplitude, Fixed) and not amplitude.values.ndim)
        if not parts or not is_constant:
            return None
        gram, *outer = self.factors()
        return [
            (part.active_dims.tolist(), [Factor(_Part(self.fn, i), gram.params), *(outer if i == 0 else [])])
            for i, part in enumerate(parts)
        ]

    def default_priors(self, context: Context) -> list[tuple[Parameter, PriorLike]]:
        """Unit normals in log space, about values that scale with the coordinates or with y."""
        if not self.made_its_params:
            return []
        x = as_numpy(context.x).reshape(len(context), -1).astype(float)
        variance = float(as_numpy(context.y).var()) or float(as_numpy(context.y)[0] ** 2) or 1.0
        priors = []
        for p, h in zip(self.params, self.fn.hyperparameters, strict=False):
            inputs = x if h.dims is None else x[:, h.dims]
            centre = h.value
            if h.kind in ("lengthscale", "period_length"):
                centre = np.linalg.norm(np.ptp(inputs, axis=0)) / 4 or 1.0
            elif h.kind in SCALES:
                centre = variance if h.sets_scale and self.outer is None else 1.0
                if h.kind == "variance":  # of a linear kernel, which multiplies x·x′
                    centre /= np.square(inputs).sum(1).mean() or 1.0
            if h.prior is None:
                centre = np.clip(centre, *h.bounds)
                positive = stats.norm(np.log(centre), 1) if h.in_log else stats.lognorm(1, scale=abs(centre) or 1)
                priors.append((p, positive if h.bounds[0] >= 0 else stats.norm(centre, 1)))
        return priors


def _parameter(h: Hyperparameter, prefix: str) -> Parameter:
    with np.errstate(divide="ignore", invalid="ignore"):
        lower, upper, value = np.log([*h.bounds, h.value]) if h.in_log else (*h.bounds, h.value)
    prior = h.prior if h.prior is None or h.in_log else h.prior.prior
    parameter = Parameter(f"{prefix}_{h.name}", prior, (lower, upper), value=value if prior is None else None)
    parameter.is_auto_named = True
    return parameter

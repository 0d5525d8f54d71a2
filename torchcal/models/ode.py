"""Models that are the solution of an initial value problem."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import vmap

from torchcal.arrays import UserData, as_numpy, as_tensor, hold, numeric_or_opaque
from torchcal.errors import InputError
from torchcal.execution import Setup, failure, require_arguments, takes
from torchcal.execution.compiled import Compiled
from torchcal.models.integration import Tolerances, integrate
from torchcal.models.model import Model
from torchcal.models.predictor import Member, Predictor
from torchcal.modes import default_dtype
from torchcal.parameters import Gather, Parameter

Output = int | Callable[..., ArrayLike] | None
_DRIFT = 1000  # times rtol: how far the errors of single steps may add up


class ODEModel(Model):
    """y(x), where dy/dt = rhs(t, y, *values). A solve that blows up gives NaN.

    `rhs` and a function `initial` are written in torch for one parameter point, and receive the data set's `meta` if
    they have an argument of that name.

    Args:
        initial: y(t0): numbers, or initial(*values).
        params: The parameters whose values those functions take.
        rtol, atol: Each step keeps the error of every state within atol + rtol |y|. By default atol is 10⁻⁶ rtol of the
            state's own size at the start.
        t0: The time of the start, in the units of x.
        max_steps: A solve that needs more gives NaN.
        output: What is predicted from several states: the number of one, or output(y, *values).
    """

    def __init__(
        self,
        rhs: Callable[..., ArrayLike],
        initial: ArrayLike | Callable[..., ArrayLike],
        params: Iterable[Parameter] = (),
        rtol: float = 1e-6,
        atol: float | None = None,
        *,
        t0: float = 0.0,
        max_steps: int = 2000,
        output: Output = None,
    ) -> None:
        super().__init__(rhs, params)
        if not callable(rhs):
            raise InputError(f"An ODEModel's first argument is a function rhs(t, y, *values), not {rhs!r}.")
        if not (0 < rtol < 1 and (atol is None or 0 < atol < math.inf) and max_steps >= 20):
            raise InputError(f"Expected 0 < rtol < 1, atol > 0 and max_steps ≥ 20; got {rtol}, {atol}, {max_steps}.")
        if not (output is None or isinstance(output, Integral) or callable(output)):
            raise InputError(f"An output is the index of a state, or a function output(y, *values), not {output!r}.")
        require_arguments(rhs, ["t", "y"], self.params, "The ODE's right-hand side")
        require_arguments(initial, [], self.params, "The ODE's initial state")
        require_arguments(output, ["y"], self.params, "The ODE's output")
        self.fn: Callable[..., ArrayLike]
        self.initial = initial
        self.t0 = t0
        self.chosen = output
        self.tolerances = Tolerances(rtol, atol, max_steps)

    def output(self, output: Output) -> "ODEModel":
        """The model of the state with the number `output`, or of output(y, *values). All outputs share one solve."""
        rtol, atol, max_steps = self.tolerances
        return ODEModel(self.fn, self.initial, self.params, rtol, atol, t0=self.t0, max_steps=max_steps, output=output)

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> Predictor:
        times = numeric_or_opaque(x)
        if not isinstance(times, Tensor) or times.ndim != 1 or not len(times) or not times.isfinite().all():
            raise InputError("The x of an ODEModel is its times: one finite number for each point.")
        if times.min() < self.t0:
            raise InputError(f"The time {times.min():g} is before the initial state, at t0={self.t0:g}. Set t0=.")
        return ODEPredictor(self, as_numpy(times) - self.t0, meta or {})

    def __repr__(self) -> str:
        chosen = "" if self.chosen is None else f".output({getattr(self.chosen, '__name__', self.chosen)})"
        return super().__repr__() + chosen


class ODEPredictor(Predictor):
    def __init__(self, model: ODEModel, elapsed: np.ndarray, meta: Mapping[str, UserData]) -> None:
        super().__init__(model.params)
        self.model = model
        self.elapsed = elapsed
        self.meta = meta if takes(model.fn, "meta") or takes(model.initial, "meta") else {}

    def kind(self) -> object:
        model = self.model
        meta = tuple(
            (key, value if isinstance(value, int | float | str) else id(value)) for key, value in self.meta.items()
        )
        return ODEPredictor, id(model.fn), id(model.initial), tuple(self.params), model.t0, model.tolerances, meta

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        like = values[0] if values else next(self.parameters(), as_tensor(0.0))
        with failure("the ODE model"):
            return _Solve([self]).predict(like.new_zeros(len(like) if values else 1), values, self.model.tolerances)

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        solve = _Compiled([member.predictor for member in members], setup)
        with failure(f"the ODE model of {members[0].label}"):
            solve(setup.probes[:1])
        return solve


class _Solve(Compiled):
    """One solve, at the times of all the predictors that share it."""

    times: Tensor

    def __init__(self, predictors: Sequence[ODEPredictor]) -> None:
        super().__init__()
        model = predictors[0].model
        self.meta = predictors[0].meta
        self.rhs = model.fn
        self.initial = model.initial
        self.t0 = model.t0
        self.tolerances = model.tolerances
        times = np.unique(np.concatenate([p.elapsed for p in predictors]))
        hold(self, times=times)
        self.outputs = [(p.model.chosen, np.searchsorted(times, p.elapsed)) for p in predictors]
        self.networks = nn.ModuleList(output for output, _ in self.outputs if isinstance(output, nn.Module))

    def predict(self, zeros: Tensor, values: Sequence[Tensor], tolerances: Tolerances) -> Tensor:
        """`zeros` has one entry for each row."""
        rhs = _with_meta(self.rhs, self.meta)
        initial = _with_meta(self.initial, self.meta) if callable(self.initial) else self.initial
        y0 = vmap(lambda _, *point: _stacked(initial(*point) if callable(initial) else initial, zeros))(zeros, *values)
        shape = y0.shape[1:]

        @vmap
        def slope(t: Tensor, y: Tensor, *point: Tensor) -> Tensor:
            result = _stacked(rhs(t, y if len(shape) == 1 else y.reshape(shape), *point), zeros)
            if result.shape != shape and not result.numel() == shape.numel() == 1:
                raise InputError(f"rhs gives shape {tuple(result.shape)} for a state of shape {tuple(shape)}.")
            return result.flatten()

        shifted = (lambda t, *rest: slope(t + self.t0, *rest)) if self.t0 else slope
        states = integrate(shifted, y0.reshape(len(y0), -1), values, self.times.to(zeros), tolerances)
        return torch.cat([_output(output, states[:, places], shape, values) for output, places in self.outputs], 1)


class _Compiled(_Solve):
    def __init__(self, predictors: Sequence[ODEPredictor], setup: Setup) -> None:
        super().__init__(predictors)
        self.gather = Gather(setup.layout, [predictors[0].params])
        self.call_count = 1
        self.label = repr(predictors[0].model)
        self.work_per_row = 1000 + 20 * len(self.times)

    def forward(self, theta: Tensor, tolerances: Tolerances | None = None) -> Tensor:
        return self.predict(theta.new_zeros(len(theta)), self.gather(theta), tolerances or self.tolerances)

    @torch.no_grad()
    def verify(self, theta: Tensor) -> list[str]:
        rtol, atol, max_steps = self.tolerances
        tighter = max(0.01, 10 * torch.finfo(theta.dtype).eps / rtol)
        with default_dtype(theta.dtype):
            used = self(theta)
            hurried = self(theta, Tolerances(rtol, atol, max(20, max_steps * 2 // 3)))
            exact = self(theta, Tolerances(tighter * rtol, None, 4 * max_steps))
        complaints = []
        if (hurried.isnan() & (used.isfinite() | exact.isfinite())).any():
            complaints.append(
                f"Solving {self.label} takes most of its max_steps={max_steps}, so failed solves may have cut off "
                "part of the posterior. Raise max_steps."
            )
        sizes = [len(places) for _, places in self.outputs]
        errors, scales = ([part.amax(1) for part in a.abs().split(sizes, 1)] for a in (used - exact, exact))
        drift = float((torch.stack(errors) / torch.stack(scales)).nan_to_num(0).max())
        if drift > min(_DRIFT * rtol, 0.01):
            complaints.append(f"The solution of {self.label} is off by {drift:.1g} of its size. Lower rtol and atol.")
        return complaints


def _output(output: Output, states: Tensor, shape: torch.Size, values: Sequence[Tensor]) -> Tensor:
    if callable(output):
        failed = states.isnan().any(2)

        def along(path: Tensor, *point: Tensor) -> Tensor:
            return cast(Tensor, vmap(lambda y: output(y.reshape(shape), *point))(path))

        result = vmap(along)(states, *values)
        if result.shape != failed.shape:
            raise InputError(f"An output must give one number at each time, not shape {tuple(result.shape[2:])}.")
        return result.masked_fill(failed, torch.nan)
    count = states.shape[2]
    if (output is None and count > 1) or not -count <= (output or 0) < count:
        raise InputError(f"The ODE has {count} states. Pick one with model.output(i), for i from 0 to {count - 1}.")
    return states[..., output or 0]


def _stacked(state: ArrayLike, like: Tensor) -> Tensor:
    if isinstance(state, tuple | list):
        return torch.stack([as_tensor(part, like) for part in state])
    return as_tensor(state, like)


def _with_meta(fn: Callable[..., ArrayLike], meta: Mapping[str, UserData]) -> Callable[..., ArrayLike]:
    return partial(fn, meta=meta) if takes(fn, "meta") else fn

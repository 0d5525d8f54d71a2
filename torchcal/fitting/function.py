"""From a user's function and a dict of priors to a model."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Array, ArrayLike, as_numpy, as_tensor
from torchcal.copies import on_copies
from torchcal.errors import InputError, brief
from torchcal.execution.blackbox import Broadcasting
from torchcal.fitting.points import Arrangement, Measured
from torchcal.fitting.tied import TiedModel, is_tied
from torchcal.models import Model
from torchcal.modes import default_dtype, exclusive
from torchcal.parameters import Parameter
from torchcal.parameters.prior import PriorLike
from torchcal.rows import mapped

Function: TypeAlias = Callable[..., ArrayLike]
PriorEntry: TypeAlias = PriorLike | tuple[float, float] | float | Parameter

_Kind = inspect.Parameter
_TRIED = (0.2, 0.35, 0.5, 0.65, 0.8)  # places within the bulk of each prior
_ROUNDING = 1e-10  # by which NumPy and torch may differ on one formula


class Arguments(NamedTuple):
    """Those of the function after x."""

    params: dict[str, Parameter]
    fixed: dict[str, object]
    by_position: list[str]  # the others go by keyword
    left_at_defaults: list[str]


def parameter(name: str, prior: PriorEntry) -> Parameter:
    if isinstance(prior, Parameter):
        return prior
    if not isinstance(prior, tuple | list | np.ndarray):
        return Parameter(name, prior)  # type: ignore[arg-type]
    if len(prior) != 2 or not all(isinstance(end, Real) and math.isfinite(end) for end in prior):
        raise InputError(
            f"The prior of {name!r} is {prior!r}. A pair is the finite range of a uniform prior. For no upper limit, "
            "give a distribution, such as stats.lognorm(1, scale=typical) or stats.halfnorm(0, large)."
        )
    return Parameter(name, bounds=(prior[0], prior[1]))


def argument_names(fn: Function) -> list[str]:
    return [each.name for each in _after_x(fn) if each.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]


def arguments(fn: Function, priors: Mapping[str, PriorEntry]) -> Arguments:
    """A function with *args takes the priors that it does not name, in their order."""
    declared = _after_x(fn)
    kinds = {each.kind for each in declared}
    named = argument_names(fn)
    others = [name for name in priors if name not in named]
    if others and not kinds & {_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD}:
        raise InputError(f"priors has {others[0]!r}, but the function's arguments after x are {named}.")
    defaults = {each.name: each.default for each in declared if each.default is not _Kind.empty}
    if missing := [name for name in named if name not in priors and name not in defaults]:
        example = ", ".join(f'"{name}": (low, high)' for name in missing)
        raise InputError(f"Say what is plausible for {', '.join(missing)}, as in priors={{{example}}}.")

    left = {name: value for name, value in defaults.items() if name not in priors}
    fixed = left | {name: value for name, value in priors.items() if isinstance(value, Real)}
    params = {name: parameter(name, priors[name]) for name in [*named, *others] if name not in fixed}
    if not params:
        raise InputError("There is nothing to fit. Give at least one of the function's arguments a prior in priors=.")
    by_position = [each.name for each in declared if each.kind <= _Kind.POSITIONAL_OR_KEYWORD]
    by_position += others if _Kind.VAR_POSITIONAL in kinds else []
    return Arguments(params, fixed, by_position, list(left))


def _after_x(fn: Function) -> list[inspect.Parameter]:
    try:
        first, *others = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"fit's first argument is a function fn(x, a, b, ...), not {fn!r}.") from None
    return [first, *others] if first.kind is _Kind.VAR_POSITIONAL else others


class _Curve(nn.Module):
    """The user's function, of a data set's x and the free values."""

    def __init__(self, fn: Function, given: Arguments, arrangement: Arrangement) -> None:
        super().__init__()
        self.fn = fn
        self.names = list(given.params)
        self.fixed = given.fixed
        self.by_position = given.by_position
        self.arrangement = arrangement
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)

    def forward(self, x: Array, *values: ArrayLike) -> ArrayLike:
        named = self.fixed | dict(zip(self.names, values, strict=True))
        positional = [named.pop(name) for name in self.by_position]
        return self.fn(self.arrangement.as_given(x), *positional, **named)


def model(fn: Function, given: Arguments, points: Measured, prefers_torch: bool) -> Model:
    curve = _Curve(fn, given, points.arrangement)
    params = list(given.params.values())
    rows = [np.stack([_within(p, place) for place in _TRIED]) for p in params]
    is_torch = _is_torch(curve, points.whole_x, rows, prefers_torch)

    def build(module: nn.Module) -> Model:
        return Model(module if is_torch else Broadcasting(module.forward, curve.__name__), params)

    plain = build(curve)
    if not is_tied(plain, points.whole_x, rows):
        return plain
    if len(points.whole_x) < len(points.data) + points.masked_count:
        raise InputError("x is masked, but the function's value at one x depends on the others. Mask y alone.")
    return TiedModel(curve, build, points.whole_x, rows)


def _is_torch(curve: _Curve, x: np.ndarray, rows: list[np.ndarray], prefers_torch: bool) -> bool:
    """Some functions run under both and differ, as x.std() does. They mean what they do on the data's kind of array."""

    def on_tensors(*values: Tensor) -> Tensor:
        return cast(Tensor, on_copies(curve, as_tensor(x), *values))

    in_torch = _attempt(lambda: mapped(on_tensors, [as_tensor(row) for row in rows]))
    in_numpy = _attempt(lambda: np.stack([_on_numpy(curve, x, values) for values in zip(*rows, strict=True)]))
    if not isinstance(in_numpy, Exception):
        return not isinstance(in_torch, Exception) and (prefers_torch or _agree(in_torch, in_numpy))
    if isinstance(alone := _attempt(lambda: on_tensors(*(as_tensor(row[0]) for row in rows))), Exception):
        raise InputError(
            f"The function fails on these data, given NumPy arrays ({brief(in_numpy)}) and given tensors "
            f"({brief(alone)})."
        ) from in_numpy
    return True


def _within(p: Parameter, place: float) -> np.ndarray:
    return (p.extent.low + place * (p.extent.high - p.extent.low)).reshape(p.shape)


def _on_numpy(curve: _Curve, x: np.ndarray, values: tuple[np.ndarray, ...]) -> np.ndarray:
    result = curve(x.copy(), *(value.copy() if value.ndim else float(value) for value in values))
    if isinstance(result, Tensor):
        raise TypeError("it returns a tensor")
    return np.asarray(result)


def _attempt(call: Callable[[], ArrayLike]) -> np.ndarray | Exception:
    try:
        with exclusive(), default_dtype(torch.float64), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("error", "__array_wrap__", DeprecationWarning)  # a NumPy function on a tensor
            result = as_numpy(call())
    except Exception as error:
        return error
    if np.iscomplexobj(result):
        raise InputError("The function returns complex numbers. Return real and imaginary parts as separate points.")
    return result


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    return found.shape == expected.shape and np.allclose(found, expected, rtol=_ROUNDING, atol=0, equal_nan=True)

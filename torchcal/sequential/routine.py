"""A program as a function of tensors, with first and second derivatives that are programs too."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.devices import Pace, pace
from torchcal.internals import is_transforming
from torchcal.ops import backend, machine
from torchcal.sequential.assembly import Tables, assemble
from torchcal.sequential.expressions import Expr, detach, equal, read, where
from torchcal.sequential.program import DIRECTION_OF, Program, Stream, with_gradient, with_tangents

Method = Callable[[int], Program]  # from the order of the derivative that is wanted, 0 to 2, to the program

# A row's status. A program may define higher ones, for ways of giving up.
DONE = 0
NO_SOLUTION = 1
TRY_NEXT_METHOD = 2

_ROUTINES: WeakValueDictionary[int, "Routine"] = WeakValueDictionary()
_NUMBERS = itertools.count()
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Routine:
    """result = f(fixed, series), row by row.

    A row that has no solution is infinite, and one that was given up is NaN. Their gradients are NaN unless unused.

    Args:
        methods: Tried in turn on each row, and assembled when they are first needed.
        width: The length of a row's result.
        is_adaptive: Whether the programs choose their steps, for which they follow a derivative as well as the value.
        tables: Those whose places a series gives, in order.
    """

    def __init__(self, methods: Sequence[Method], width: int, is_adaptive: bool, tables: Sequence[bytes] = ()) -> None:
        self.methods = methods
        self.width = width
        self.is_adaptive = is_adaptive
        self.tables = tables
        self.assembled: dict[tuple[Method, int, bool], machine.Code] = {}
        self.number = next(_NUMBERS)
        _ROUTINES[self.number] = self

    def __call__(self, fixed: Tensor, series: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the status as (rows, 1). Each row of `series` may serve several of `fixed` in succession."""
        is_plain = not is_transforming() and not (fixed.requires_grad or series.requires_grad)
        is_plain = is_plain and torch.is_inference_mode_enabled()
        result, status = (_Value.forward if is_plain else _Value.apply)(self, fixed, series)
        return result, status

    def code(self, method: Method, order: int, in_series: bool) -> machine.Code:
        if (key := (method, order, in_series)) not in self.assembled:
            streams = [Stream.FIXED, Stream.SERIES] if in_series else [Stream.FIXED]
            program = method(order)
            if order == 2:
                program = with_tangents(program, streams, _given_direction, as_result=True)
            elif order == 1 and self.is_adaptive:
                program = with_tangents(program, streams, _generic_direction, as_result=False)
            if order:
                program = with_gradient(program, streams, keeps_result=order == 2)
            self.assembled[key] = assemble(program, Tables(self.tables))
        return self.assembled[key]

    def shapes(self, order: int, in_series: bool, fixed: Tensor, series: Tensor) -> dict[Stream, tuple[int, int]]:
        """Those of what `run` returns."""
        lengths = {} if order == 1 else {Stream.RESULT: self.width}
        if order:
            lengths |= {Stream.FIXED_GRADIENT: fixed.shape[1], Stream.SERIES_GRADIENT: in_series * series.shape[1]}
        else:
            lengths[Stream.STATUS] = 1
        return {stream: (len(fixed), length) for stream, length in lengths.items()}

    def run(self, order: int, in_series: bool, given: Sequence[Tensor]) -> list[Tensor]:
        """`given` is fixed and series, then the cotangent for a derivative, then their directions for the second."""
        names = Stream.FIXED, Stream.SERIES, Stream.COTANGENT, Stream.FIXED_DIRECTION, Stream.SERIES_DIRECTION
        sources = dict(zip(names, given, strict=False))
        fixed, series = given[:2]
        results = {name: fixed.new_zeros(shape) for name, shape in self.shapes(order, in_series, fixed, series).items()}
        status = results[Stream.STATUS] if order == 0 else fixed.new_zeros(len(fixed), 1)
        targets = {Stream.STATUS: status, **results}
        may_wait = pace() is Pace.WAITING  # if not, every method is launched, though perhaps for no row
        chosen = None
        for method in self.methods:
            machine.run(self.code(method, order, in_series), sources, targets, chosen)
            if not self.is_adaptive or (may_wait and not status.any()):
                return list(results.values())
            chosen = status[:, 0] == TRY_NEXT_METHOD
            if method is self.methods[-1] or (may_wait and not chosen.any()):
                break
            for target in targets.values():
                target.masked_fill_(chosen[:, None], 0)
        failed = status != DONE
        for name, result in results.items():
            if name != Stream.STATUS:
                result.masked_fill_(failed, torch.nan)
            if name == Stream.RESULT and order == 0:
                result.masked_fill_(status == NO_SOLUTION, torch.inf)
            if name in (Stream.FIXED_GRADIENT, Stream.SERIES_GRADIENT):
                result.masked_fill_(~sources[Stream.COTANGENT].any(1, keepdim=True), 0)
        return list(results.values())


def _given_direction(x: Expr) -> Expr:
    return read(DIRECTION_OF[x.value], x.args[0])


def _generic_direction(x: Expr) -> Expr:
    """Each input changes in proportion to its size, with weights that no symmetry of a model will cancel."""
    weight = 0.5 + ((x.args[0].value + 1) ** 2 * _GOLDEN_RATIO) % 1
    return weight * detach(where(equal(x, 0), 1, x))


def _outline(number: int, order: int, in_series: bool, given: Sequence[Tensor]) -> list[Tensor]:
    return [given[0].new_empty(shape) for shape in _ROUTINES[number].shapes(order, in_series, *given[:2]).values()]


@backend.recordable(_outline)
def run_routine(number: int, order: int, in_series: bool, given: Sequence[Tensor]) -> list[Tensor]:
    return _ROUTINES[number].run(order, in_series, given)


def _launch(routine: Routine, order: int, in_series: bool, *given: Tensor) -> tuple[Tensor, ...]:
    return tuple(run_routine(routine.number, order, in_series, given))


class _Context(Saved, Protocol):
    routine: Routine
    in_series: bool

    def save_for_forward(self, *tensors: Tensor) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class _ByRow(torch.autograd.Function):
    """Its arguments are some settings, `fixed`, `series` and more tensors with rows."""

    @classmethod
    def vmap(
        cls, info: Mapped, in_dims: tuple[int | None, ...], *arguments: object
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        """The mapped dimension becomes more rows. It is the inner one, so that a shared series stays shared."""
        settings = [argument for argument in arguments if not isinstance(argument, Tensor)]
        pairs = [(x, dim) for x, dim in zip(arguments, in_dims, strict=True) if isinstance(x, Tensor)]
        mapped = [x[:, None].expand(-1, info.batch_size, -1) if dim is None else x.movedim(dim, 1) for x, dim in pairs]
        rows = len(mapped[0])
        series, series_dim = pairs[1]
        folded = [
            series if i == 1 and series_dim is None else _for_each_row(x, rows).flatten(0, 1)
            for i, x in enumerate(mapped)
        ]
        results = cls.apply(*settings, *folded)
        return tuple(result.unflatten(0, (rows, info.batch_size)) for result in results), (1,) * len(results)


def _for_each_row(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else x.repeat_interleave(rows // len(x), 0)


def _summed_to(gradient: Tensor, series: Tensor) -> Tensor | None:
    return gradient.unflatten(0, (len(series), -1)).sum(1) if gradient.shape[1] else None


@backend.quick_apply
class _Value(_ByRow):
    @staticmethod
    def forward(routine: Routine, fixed: Tensor, series: Tensor) -> tuple[Tensor, ...]:
        return _launch(routine, 0, False, fixed, series)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Routine, Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.routine = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: _Context, cotangent: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        fixed, series = ctx.saved_tensors
        gradient = _Gradient.apply if torch.is_grad_enabled() or is_transforming() else _Gradient.forward
        in_fixed, in_series = gradient(ctx.routine, ctx.needs_input_grad[2], fixed, series, cotangent)
        return None, in_fixed, _summed_to(in_series, series)

    @staticmethod
    def jvp(ctx: _Context, _: None, *directions: Tensor) -> tuple[Tensor, None]:
        fixed, series = ctx.saved_tensors
        unused = fixed.new_zeros(len(fixed), ctx.routine.width)
        return _curvature(ctx.routine, not ctx.routine.is_adaptive, fixed, series, unused, *directions)[0], None


@backend.quick_apply
class _Gradient(_ByRow):
    """Jᵀ cotangent, in `fixed` and, for each row, in `series`."""

    @staticmethod
    def forward(
        routine: Routine, in_series: bool, fixed: Tensor, series: Tensor, cotangent: Tensor
    ) -> tuple[Tensor, ...]:
        return _launch(routine, 1, in_series, fixed, series, cotangent)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Routine, bool, Tensor, Tensor, Tensor], output: object) -> None:
        ctx.routine, ctx.in_series = inputs[:2]
        ctx.save_for_backward(*inputs[2:])
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    def backward(ctx: _Context, *directions: Tensor) -> tuple[Tensor | None, ...]:
        in_cotangent, in_fixed, in_series = _curvature(ctx.routine, ctx.in_series, *ctx.saved_tensors, *directions)
        return None, None, in_fixed, _summed_to(in_series, ctx.saved_tensors[1]), in_cotangent

    @staticmethod
    def jvp(ctx: _Context, no_routine: None, no_setting: None, *directions: Tensor) -> tuple[Tensor, Tensor]:
        fixed, series, cotangent = ctx.saved_tensors
        moves_series = not ctx.routine.is_adaptive
        _, in_fixed, in_series = _curvature(ctx.routine, moves_series, fixed, series, cotangent, *directions[:2])
        linear = _Gradient.apply(ctx.routine, ctx.in_series, fixed, series, directions[2])
        return linear[0] + in_fixed, linear[1] + in_series if ctx.in_series else linear[1]


def _curvature(
    routine: Routine, in_series: bool, fixed: Tensor, series: Tensor, cotangent: Tensor, *directions: Tensor
) -> tuple[Tensor, ...]:
    """J direction, and the gradients of cotangent · J direction."""
    if not routine.is_adaptive or not fixed.shape[1]:
        return tuple(_Curvature.apply(routine, in_series, fixed, series, cotangent, *directions))
    # The choice of steps expects a direction of about the inputs' own size.
    size = (directions[0] / fixed.where(fixed != 0, 1)).detach().abs().amax(1, keepdim=True)
    size = size.where(size > 0, 1)
    results = _Curvature.apply(routine, in_series, fixed, series, cotangent, directions[0] / size)
    return tuple(result * size for result in results)


class _Curvature(_ByRow):
    @staticmethod
    def forward(routine: Routine, in_series: bool, *given: Tensor) -> tuple[Tensor, ...]:
        return _launch(routine, 2, in_series, *given)

    @staticmethod
    def setup_context(ctx: _Context, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        raise NotImplementedError("An ODEModel and tc.scan have first and second derivatives, but no third.")

"""`scan`: a recurrence, run natively."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.errors import InputError, SpeedWarning
from torchcal.internals import tree_flatten, tree_flatten_with_path
from torchcal.ops import machine
from torchcal.sequential.data import with_gaps
from torchcal.sequential.expressions import ONE, Expr, as_expr, hoist, read, variable, variables
from torchcal.sequential.lowering import lower
from torchcal.sequential.program import Block, Program, Stream, Write, loop
from torchcal.sequential.routine import Routine
from torchcal.sequential.surroundings import surroundings
from torchcal.sequential.tracing import Outline, Trace, Unlowerable, require_no_memory, trace

Tree: TypeAlias = Any  # a tensor, a number or None, or tuples, lists and dicts of them
Step = Callable[[Tree, Tree], tuple[Tree, Tree]]

Kept = TypeVar("Kept")

_NUMBER = int | float | np.number | np.bool_
_MOST_REMEMBERED = 64


def scan(step: Step, carry: Tree, inputs: Tree = None, length: int | None = None) -> tuple[Tree, Tree]:
    """Runs `carry, output = step(carry, input)` for each input in turn, natively and with a native gradient.

    It works inside any model, term or Pyro program, and under `torch.vmap`.

    Args:
        step: Written in torch. It may use parameters and other tensors from around it, and must return a carry of
            the shape that it was given. Its output may be None.
        carry: The first one: a tensor or a number, or tuples, lists and dicts of them.
        inputs: The same, with a first dimension that runs along the sequence. Masked entries arrive as NaN.
        length: The number of steps, if there are no inputs. The step's second argument is then None.

    Returns:
        The last carry, and the outputs stacked along a new first dimension.

    Example:
        ```python
        def garch(variance, r):
            return omega + alpha * r**2 + beta * variance, variance

        _, variances = tc.scan(garch, returns.var(), returns)
        ```
    """
    call = _Call(step, _Leaves(carry), _Leaves(inputs), length)
    try:
        results = call.natively()
    except Unlowerable as obstacle:
        warnings.warn(f"A scan runs as a slow Python loop, as {obstacle}.", SpeedWarning, stacklevel=2)
        results = call.in_a_loop()
    count = len(call.carry.tensors)
    return call.carry.tree(results[:count]), call.output.tree(results[count:])


class _Leaves:
    """The entries of a tree that are not None."""

    def __init__(self, tree: Tree, converts: bool = True) -> None:
        # A list of plain numbers is an array, and not many scalars.
        self.all, self.structure = tree_flatten(tree, is_leaf=_is_array if converts else None)
        self.tensors = [_as_array(leaf) if converts else leaf for leaf in self.all if leaf is not None]

    def form(self) -> Hashable:
        return str(self.structure), *(leaf is None for leaf in self.all)

    def tree(self, tensors: Sequence[Tensor]) -> Tree:
        remaining = iter(tensors)
        return self.structure.unflatten([None if leaf is None else next(remaining) for leaf in self.all])

    def in_own_order(self, other: "_Leaves") -> list[Tensor]:
        """The entries of a tree like this one, whose dicts may list their keys in another order."""
        if other.structure == self.structure:
            return other.tensors
        own, others = (dict(tree_flatten_with_path(x.structure.unflatten(x.all), _is_array)[0]) for x in (self, other))
        if own.keys() != others.keys():
            raise InputError(
                "The step of a scan must return a carry like the one that it takes, part for part. "
                "A list of plain numbers is one part, and a tuple is several."
            )
        return [others[path] for path, leaf in own.items() if leaf is not None]


def _is_array(tree: Tree) -> bool:
    return isinstance(tree, list) and bool(tree) and all(isinstance(x, _NUMBER) or _is_array(x) for x in tree)


def _as_array(leaf: object) -> Tensor:
    """Arrays of integers or of conditions keep their type, for use as indices and masks."""
    if isinstance(leaf, Tensor):
        return leaf
    array = with_gaps(leaf)
    if array.dtype.kind in "mMSUc":
        raise InputError(f"A scan takes real numbers, not {array.dtype}. Count dates in days, say, and number labels.")
    if array.ndim and array.dtype.kind in "iu":
        return torch.from_numpy(array.astype(np.int64))
    return torch.from_numpy(array) if array.dtype.kind == "b" else as_tensor(array)


def _length(inputs: Sequence[Tensor], length: int | None) -> int:
    lengths = {len(x) if x.ndim else None for x in inputs} | ({length} - {None})
    if len(lengths) != 1 or not (found := lengths.pop()) or found < 0:
        shapes = [tuple(x.shape) for x in inputs]
        raise InputError(f"A scan needs one length of at least 1, but has inputs of shapes {shapes} and {length=}.")
    return found


class _Recurrence(NamedTuple):
    routine: Routine
    results: list[Outline]  # the last carry, and then the stacked outputs


class _Remembered(NamedTuple):
    recurrence: _Recurrence
    captured: list[int]  # places among the inputs of the step's surroundings
    output: _Leaves


_REMEMBERED: dict[Hashable, _Remembered] = {}  # by the step's surroundings
_BY_TRACE: dict[Hashable, _Recurrence] = {}


def _remember(cache: dict[Hashable, Kept], key: Hashable, value: Kept) -> Kept:
    if len(cache) >= _MOST_REMEMBERED:
        cache.pop(next(iter(cache)), None)
    return cache.setdefault(key, value)


class _Call:
    """One call of `scan`. Each way of running it gives the last carry and the stacked outputs, as one list."""

    def __init__(self, step: Step, carry: _Leaves, inputs: _Leaves, length: int | None) -> None:
        self.step = step
        self.carry = carry
        self.inputs = inputs
        self.length = _length(inputs.tensors, length)
        self.output = _Leaves(None)  # once the step has run

    def flat_step(self, *leaves: Tensor) -> list[object]:
        count = len(self.carry.tensors)
        returned = self.step(self.carry.tree(leaves[:count]), self.inputs.tree(leaves[count:]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError("The step of a scan must return a pair, (carry, output). The output may be None.")
        new, self.output = (_Leaves(part, converts=False) for part in returned)
        return [*self.carry.in_own_order(new), *self.output.tensors]

    def in_a_loop(self) -> list[Tensor]:
        """The twin, in plain torch."""
        carry = self.carry.tensors
        outputs = []
        for i in range(self.length):
            arguments = [x.clone() for x in (*carry, *(series[i] for series in self.inputs.tensors))]
            results = [_as_array(x).clone() for x in self.flat_step(*arguments)]
            outputs.append(results[len(carry) :])
            carry = results[: len(carry)]
        return [*carry, *map(torch.stack, zip(*outputs, strict=True))]

    def recorded(self) -> tuple[_Recurrence, list[Tensor]]:
        """Also the tensors that the step takes from around it."""
        carry = tuple(map(Outline.of, self.carry.tensors))
        inputs = tuple(Outline(whole.shape[1:], whole.dtype) for whole in map(Outline.of, self.inputs.tensors))
        around = surroundings(self.step, keeps_constants=False)
        key = around and (around.description, carry, inputs, self.length, self.carry.form(), self.inputs.form())
        if around and (known := _REMEMBERED.get(key)):
            self.output = known.output
            return known.recurrence, [around.inputs[place] for place in known.captured]
        traced = trace(self.flat_step, [*carry, *inputs], keeps_constants=False)
        form = traced, carry, inputs, tuple(map(Outline.of, traced.captured)), self.length
        if (recurrence := _BY_TRACE.get(form)) is None:
            require_no_memory(self.flat_step, [*carry, *inputs], False, "The step of a scan")
            recurrence = _remember(_BY_TRACE, form, _recurrence(*form))
        places = {id(tensor): place for place, tensor in enumerate(around.inputs if around else [])}
        if around and all(id(tensor) in places for tensor in traced.captured):
            _remember(_REMEMBERED, key, _Remembered(recurrence, [places[id(x)] for x in traced.captured], self.output))
        return recurrence, traced.captured

    def natively(self) -> list[Tensor]:
        (routine, results), captured = self.recorded()
        fixed = [*self.carry.tensors, *captured]
        everything = [*fixed, *self.inputs.tensors]
        device = next((x.device for x in everything if not x.is_cpu), torch.device("cpu"))
        if not machine.KERNEL.serves(device):
            return self.in_a_loop()
        # Numbers became float64 scalars, which do not decide the precision.
        floats = [x for x in everything if x.is_floating_point()]
        types = {x.dtype for x in floats if x.ndim or x.requires_grad} or {x.dtype for x in floats}
        dtype = torch.float32 if types == {torch.float32} else torch.float64
        row, _ = routine(_one_row(fixed, device), _one_row(self.inputs.tensors, device))
        parts = row.split([math.prod(result.shape) for result in results], 1)
        return [
            part.reshape(result.shape).to(dtype if result.dtype == torch.float64 else result.dtype)
            for part, result in zip(parts, results, strict=True)
        ]


def _one_row(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    rows = [x.reshape(1, -1).to(device, torch.float64) for x in tensors]
    return rows[0] if len(rows) == 1 else torch.cat(rows or [torch.zeros(1, 0, dtype=torch.float64, device=device)], 1)


def _recurrence(
    traced: Trace, carry: tuple[Outline, ...], inputs: tuple[Outline, ...], captured: tuple[Outline, ...], length: int
) -> _Recurrence:
    position = variable("position")
    state = [np.array(variables("carry", math.prod(x.shape))).reshape(x.shape) for x in carry]
    fixed = [_reads(Stream.FIXED, places) for places in _places([*carry, *captured])]
    series = [_reads(Stream.SERIES, places) for places in _places(inputs, position, length)]
    lowered = lower(traced, [*state, *series, *fixed[len(carry) :]])
    if lowered.obstacle:
        raise Unlowerable(lowered.obstacle)
    results = [Outline(x.shape, dtype) for x, dtype in zip(lowered.results, lowered.dtypes, strict=True)]
    for old, new in zip(carry, results, strict=False):
        if old.shape != new.shape:
            raise InputError(f"The step of a scan takes a carry of shape {old.shape}, but returns one of {new.shape}.")
        if not torch.can_cast(new.dtype, old.dtype):
            raise InputError(
                f"The step of a scan takes a carry of {old.dtype}, but returns {new.dtype}. Start with that."
            )

    last = results[: len(carry)]
    outputs = results[len(carry) :]
    names = _flat(state)
    values, invariants = hoist(_flat(lowered.results), [position, *names])
    places = _flat(_places(outputs, position, length, start=len(names)))
    running = variable("running")
    step = Block(
        dict(zip(names, values, strict=False)) | {position: position + 1, running: position + 1 < length},
        [Write(Stream.RESULT, place, value) for place, value in zip(places, values[len(names) :], strict=True)],
    )
    program: Program = [
        Block(dict(zip(names, _flat(fixed), strict=False)) | invariants | {running: ONE}),
        loop(running, [step]),
        Block({}, [Write(Stream.RESULT, as_expr(place), name) for place, name in enumerate(names)]),
    ]
    routine = Routine([lambda order: program], len(names) + length * len(places), is_adaptive=False)
    stacked = [Outline((length, *x.shape), x.dtype) for x in outputs]
    return _Recurrence(routine, [*last, *stacked])


def _places(outlines: Sequence[Outline], position: Expr | int = 0, length: int = 1, start: int = 0) -> list[np.ndarray]:
    """Those of one step's numbers, in arrays for the whole sequence that lie end to end."""
    sizes = [math.prod(x.shape) for x in outlines]
    starts = accumulate((size * length for size in sizes), initial=start)
    return [
        np.array([as_expr(position * size + (first + i)) for i in range(size)]).reshape(outline.shape)
        for outline, size, first in zip(outlines, sizes, starts, strict=False)
    ]


def _reads(stream: Stream, places: np.ndarray) -> np.ndarray:
    return np.array([read(stream, place) for place in places.flat]).reshape(places.shape)


def _flat(arrays: Sequence[np.ndarray]) -> list[Expr]:
    return [x for array in arrays for x in array.flat]

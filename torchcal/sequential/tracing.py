"""Runs a function on stand-ins, and notes each call of torch that it makes.

That is quick enough to repeat at every evaluation, so whatever the function reads from outside is never out of date:
equal traces mean equal functions. Nothing that varies can leave the trace unnoticed. A Python `if` on such a value is
followed both ways, and any other reading of it is an obstacle.
"""

import dis
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchcal.errors import InputError
from torchcal.internals import is_mapped, is_transforming, outside_modes, outside_transforms, plain_values, tree_map
from torchcal.modes import default_dtype, unvalidated
from torchcal.sequential.operators import memory_of, tensors_in

_MOST_PATHS = 256
_FEW_PATHS = 8
_MOST_DECISIONS = 64  # on one path
_MOST_CALLS = 50_000
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_OVERWRITING = {"__setitem__", "copy_", "fill_", "zero_"}
_AUGMENTING = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__iand__", "__ior__"}
# These say something of a tensor, but nothing of its values.
_HARMLESS = {
    *("__get__", "__len__", "__repr__", "__format__", "__hash__", "size", "dim", "ndimension", "numel", "nelement"),
    *("stride", "is_contiguous", "is_floating_point", "is_complex", "is_tensor", "result_type", "__setitem__"),
}

# An argument in a form that can be compared and hashed: a kind, and then what `decoded` needs.
Encoded = tuple[Any, ...]


class Unlowerable(BaseException):
    """The message says why. It is no error of the user's, so no `except Exception` of theirs may catch it."""


class Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float64

    @classmethod
    def of(cls, tensor: Tensor) -> "Outline":
        return cls(tuple(tensor.shape), torch.float64 if tensor.is_floating_point() else tensor.dtype)

    def stand_in(self) -> Tensor:
        return torch.ones(self.shape, dtype=self.dtype, device="cpu")


class Call(NamedTuple):
    """Its tensors take the next numbers. In place of a function it may be "input", "constant" or "decision"."""

    function: Callable[..., Any] | str
    args: Encoded


class Path(NamedTuple):
    """One way through the function's branches. It has no results if it raised."""

    calls: tuple[Call, ...]
    results: Encoded | None


@dataclass(frozen=True)
class Trace:
    paths: tuple[Path, ...]
    obstacle: str | None  # why the paths are not the whole truth about the function and its derivative
    is_blind: bool  # whether a value went where it could not be followed
    captured: list[Tensor] = field(compare=False)  # from outside the function. They are inputs after its arguments


def trace(fn: Callable[..., Sequence[object]], arguments: Sequence[Outline], keeps_constants: bool) -> Trace:
    """`fn` returns a list, each entry of which is a tensor, a number, or a nested sequence of them.

    With `keeps_constants`, a tensor from outside that needs no gradient is part of the trace, and not an input.
    """
    tracer = _Tracer(fn, arguments, keeps_constants)
    with _isolated():
        paths = [path for _, path in tracer.every_path()]
    return Trace(tuple(paths), tracer.obstacle, tracer.is_blind, tracer.captured)


def require_no_memory(
    fn: Callable[..., Sequence[object]], arguments: Sequence[Outline], keeps_constants: bool, label: str
) -> None:
    """Refuses a function that does something else at a later call, as by a counter, a flag or NumPy's random numbers.

    One call stands for thousands, so each path is run again after the others.
    """
    tracer = _Tracer(fn, arguments, keeps_constants)
    with _isolated():
        tracer.every_path()  # in which it may fill a cache
        known = tracer.every_path()
        order = [run for pair in product(known, known) for run in pair] if len(known) <= _FEW_PATHS else known[::-1]
        is_repeatable = all(_without_places(tracer.follow(plan)) == _without_places(path) for plan, path in order)
    if tracer.has_remembered or not is_repeatable:
        raise InputError(
            f"{label} does something else each time that it is called, as through a counter, a list, a flag or random "
            "numbers. Keep what it must remember in its state or carry, and draw random numbers outside it."
        )


def _without_places(path: Path) -> Path:
    """A tensor that is made anew from outside takes a new place each time."""
    return path._replace(calls=tuple(Call("input", c.args[1:]) if c.function == "input" else c for c in path.calls))


@contextmanager
def _isolated() -> Iterator[None]:
    with (
        outside_modes(),
        outside_transforms(),
        torch.inference_mode(False),
        default_dtype(torch.float64),
        unvalidated(),
    ):
        yield


def _is_refusal(error: Exception) -> bool:
    """A function may refuse some values by its own `raise` or `assert`. Any other error is a mistake."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_explicit = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_explicit and isinstance(error, ValueError | AssertionError) and not isinstance(error, InputError)


def is_input(captured: Tensor, keeps_constants: bool) -> bool:
    """Whether a trace leaves its values open."""
    return captured.requires_grad or is_mapped(captured) or (captured.is_floating_point() and not keeps_constants)


def decoded(encoded: Encoded, tensors: Sequence[Tensor]) -> Any:  # noqa: ANN401
    kind, *parts = encoded
    if kind is Tensor:
        return tensors[parts[0]]
    if kind is np.ndarray:
        return np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
    if kind in (list, tuple, dict, slice):
        items = [decoded(part, tensors) for part in parts]
        return slice(*items) if kind is slice else kind(items)
    return parts[0]


def outlined(function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
    """Calls a function of stand-ins for the shape of its result. Their values may not suit it, as a singular matrix."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        try:
            args, kwargs = tree_map(lambda x: x.to("meta") if isinstance(x, Tensor) else x, (args, kwargs))
            result = function(*args, **kwargs)
        except Exception:
            raise error from None
    return tree_map(lambda x: torch.zeros_like(x, device="cpu") if isinstance(x, Tensor) else x, result)


class _Tracer(TorchFunctionMode):
    def __init__(
        self, fn: Callable[..., Sequence[object]], arguments: Sequence[Outline], keeps_constants: bool
    ) -> None:
        super().__init__()
        self.fn = fn
        self.arguments = arguments
        self.keeps_constants = keeps_constants
        self.captured: list[Tensor] = []
        self.obstacle: str | None = None
        self.is_blind = False
        self.refusal: Exception | None = None
        self.earlier: dict[int, Tensor] = {}  # what varied on earlier paths, by id
        self.has_remembered = False
        self.begin([])

    def every_path(self) -> list[tuple[list[bool], Path]]:
        """With the decisions that lead along each."""
        found: list[tuple[list[bool], Path]] = []
        plans: list[list[bool]] = [[]]
        while plans:
            if len(found) == _MOST_PATHS:
                raise Unlowerable(f"its branches on values make more than {_MOST_PATHS} paths")
            plan = plans.pop()
            path = self.follow(plan)
            found.append((self.decisions, path))
            plans += [[*self.decisions[:i], False] for i in range(len(plan), len(self.decisions))]
        if self.refusal and all(path.results is None for _, path in found):
            raise self.refusal
        return found

    def follow(self, plan: list[bool]) -> Path:
        self.begin(plan)
        stand_ins = [self.input(place, outline) for place, outline in enumerate(self.arguments)]
        try:
            with self:
                returned = self.fn(*stand_ins)
            results = self.encoded(self.own(list(returned)))
        except Exception as error:
            if not _is_refusal(error):
                raise
            self.refusal = error
            results = None
        self.earlier |= {id(x): x for x in self.tensors if x.numel() and memory_of(x) in self.varying}
        return Path(tuple(self.calls), results)

    def begin(self, plan: list[bool]) -> None:
        """Starts a path that makes the decisions of `plan`, and then says yes to all."""
        self.plan = plan
        self.decisions: list[bool] = []
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self.varying: set[int] = set()
        self.was_read: dict[int, bool] = {}  # for the memory of each captured tensor, until it is overwritten

    def note(self, call: Call, made: Sequence[Tensor]) -> None:
        if len(self.calls) == _MOST_CALLS:
            raise Unlowerable(f"it makes more than {_MOST_CALLS} calls")
        self.calls.append(call)
        for tensor in made:
            self.numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)

    def input(self, place: int, outline: Outline) -> Tensor:
        stand_in = outline.stand_in()
        self.note(Call("input", (place, outline)), [stand_in])
        self.varying.add(memory_of(stand_in))
        return stand_in

    def constant(self, array: np.ndarray) -> Tensor:
        array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype, order="C")
        tensor = torch.from_numpy(array)
        self.note(Call("constant", (np.ndarray, array.dtype.str, array.shape, array.tobytes())), [tensor])
        return tensor

    def capture(self, tensor: Tensor) -> Tensor:
        self.has_remembered |= id(tensor) in self.earlier
        if not is_input(tensor, self.keeps_constants):
            return self.constant(plain_values(tensor))
        if not any(tensor is known for known in self.captured):
            self.captured.append(tensor)
        place = next(i for i, known in enumerate(self.captured) if known is tensor)
        return self.input(len(self.arguments) + place, Outline.of(tensor))

    def own(self, value: Any) -> Any:  # noqa: ANN401
        """With stand-ins for the arrays from outside."""
        if isinstance(value, Tensor):
            if id(value) in self.numbers:
                return value
            if id(value) not in self.stand_ins:
                self.stand_ins[id(value)] = value, self.capture(value)
                self.was_read[memory_of(self.stand_ins[id(value)][1])] = False
            return self.stand_ins[id(value)][1]
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.own, value))
        if isinstance(value, slice):
            return slice(*self.own((value.start, value.stop, value.step)))
        if isinstance(value, np.ndarray):
            return self.own(value.tolist()) if value.dtype == object else self.constant(value)
        return value

    def encoded(self, value: object) -> Encoded:
        if isinstance(value, Tensor):
            return Tensor, self.numbers[id(value)]
        if isinstance(value, list | tuple):
            return list if isinstance(value, list) else tuple, *map(self.encoded, value)
        if isinstance(value, slice):
            return slice, *map(self.encoded, (value.start, value.stop, value.step))
        if not isinstance(value, Hashable):
            raise Unlowerable(f"it passes a {type(value).__name__} to torch")
        return type(value), value

    def lose_sight(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.is_blind = True

    def note_use(self, name: str, operands: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """A tensor from outside that is read and then written to would carry a value to the next call."""
        memories = [memory_of(tensor) for tensor in operands if tensor.numel()]
        overwrites = name in _OVERWRITING
        writes = overwrites or name in _AUGMENTING or (name.endswith("_") and not name.endswith("__"))
        is_view = not writes and all(memory_of(tensor) in memories for tensor in made)
        for memory in [] if is_view else memories[overwrites:]:
            if memory in self.was_read:
                self.was_read[memory] = True
        if writes and memories:
            self.has_remembered |= self.was_read.pop(memories[0], False)

    def decide(self, condition: Tensor) -> bool:
        if (count := len(self.decisions)) == _MOST_DECISIONS:
            raise Unlowerable("it has a loop whose length depends on a value")
        self.decisions.append(self.plan[count] if count < len(self.plan) else True)
        self.note(Call("decision", (self.numbers[id(condition)], self.decisions[-1])), [])
        return self.decisions[-1]

    def stacked(self, entries: object) -> Tensor:
        """What `torch.tensor` would make of nested lists, if it kept their derivatives."""
        if isinstance(entries, list | tuple):
            return self.call(torch.stack, ([self.stacked(entry) for entry in entries],), {})  # type: ignore[no-any-return]
        return self.own(entries) if isinstance(entries, Tensor) else self.constant(np.array(entries, dtype=float))  # type: ignore[no-any-return]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if is_transforming():
            self.lose_sight("it uses a transform of torch.func")
            return func(*args, **kwargs)
        if name == "__array_wrap__":  # NumPy's result, on its way back
            return func(*args, **kwargs)
        if name in _CONSTRUCTORS and args and not isinstance(args[-1], Tensor):
            if tensors_in(args[-1]):
                return self.stacked(args[-1])
            return self.constant(plain_values(func(*self.own(args[:-1]), args[-1], **kwargs)))
        return self.call(func, args, kwargs)

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
        name = getattr(func, "__name__", "")
        args = self.own(args)
        kwargs = {key: self.own(value) for key, value in kwargs.items()}
        operands = tensors_in([args, *kwargs.values()])
        varies = any(memory_of(tensor) in self.varying for tensor in operands)
        if varies and name == "__bool__" and args[0].numel() == 1:
            return self.decide(args[0])
        result = outlined(func, args, kwargs)
        made = tensors_in(result)
        if self.was_read:
            self.note_use(name, operands, made)
        if varies:
            if not made and name not in _HARMLESS:
                self.lose_sight(f"it reads a value by {name.strip('_')}")
            elif name == "requires_grad_":
                self.lose_sight("it takes a derivative itself")
            elif made and not torch.is_grad_enabled():
                self.obstacle = self.obstacle or "it uses no_grad or a derivative of its own"
            self.varying.update(map(memory_of, args[:1] if name == "__setitem__" else made))
        if made or name == "__setitem__":
            self.note(Call(func, (self.encoded(args), (dict, *map(self.encoded, kwargs.items())))), made)
        return result

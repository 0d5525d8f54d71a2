"""From a trace to scalar expressions.

The calls are made again, with ATen's operators intercepted. Each stand-in's memory has a shadow, which holds an
expression for each of its numbers. So views, writes in place and all of torch's composite functions need no rules.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from torchcal.errors import InputError
from torchcal.internals import (
    OperatorMode,
    OpOverload,
    argument_names,
    decomposition,
    outside_modes,
    outside_transforms,
    tree_map,
)
from torchcal.modes import default_dtype
from torchcal.sequential import rules
from torchcal.sequential.expressions import NAN, ZERO, Expr, as_expr, detach, node, where
from torchcal.sequential.operators import (
    MOVING,
    OF_SHAPE_ALONE,
    makes_view,
    memory_length,
    memory_of,
    name_of,
    tensors_in,
)
from torchcal.sequential.rules import each
from torchcal.sequential.tracing import Outline, Path, Trace, Unlowerable, decoded, outlined

_LARGEST = 100_000  # numbers computed by one function. Beyond this, torch's own kernels are the better way
_MOVING = MOVING | {"block_diag", "reflection_pad1d", "replication_pad1d", "diagonal_scatter", "diagonal_copy"}
_MOVING |= {"index_put", "index_add", "scatter_add"}  # which may also add where they arrive
_PLACES = {"index", "indices", "mask"}
_SOURCES = {"values", "source", "src"}


class LoweredTrace(NamedTuple):
    results: list[np.ndarray]  # of expressions
    dtypes: list[torch.dtype]  # that torch gives them, with float64 for every float
    obstacle: str | None  # if there is one, they show the function's structure but cannot stand for it


class _Outcome(NamedTuple):
    decisions: list[tuple[Expr, bool]]
    results: list[np.ndarray] | None
    dtypes: list[torch.dtype]


def lower(trace: Trace, inputs: Sequence[np.ndarray]) -> LoweredTrace:
    """`inputs` has an array of expressions for each argument, and then for each captured tensor."""
    shadows = _Shadows()
    with outside_modes(), outside_transforms(), torch.inference_mode(False), default_dtype(torch.float64):
        outcomes = [_replayed(path, inputs, shadows) for path in trace.paths]
    results = _merged(outcomes, 0)
    assert results is not None  # or tracing would have raised
    if trace.is_blind:
        unseen = _opaque(inputs)
        results = [each(lambda x: x + unseen, result) for result in results]
    dtypes = [
        reduce(torch.promote_types, kinds) for kinds in zip(*(o.dtypes for o in outcomes if o.dtypes), strict=True)
    ]
    return LoweredTrace(results, dtypes, trace.obstacle or shadows.obstacle)


def _opaque(arrays: Sequence[np.ndarray]) -> Expr:
    return node("opaque", tuple(dict.fromkeys(x for array in arrays for x in array.flat)))


def _replayed(path: Path, inputs: Sequence[np.ndarray], shadows: "_Shadows") -> _Outcome:
    tensors: list[Tensor] = []
    decisions = []
    for function, args in path.calls:
        if function == "input":
            place, outline = args
            tensors.append(outline.stand_in())
            shadows.assign(tensors[-1], inputs[place])
        elif function == "constant":
            tensors.append(torch.from_numpy(decoded(args, tensors)))
        elif function == "decision":
            decisions.append((shadows.of(tensors[args[0]]).item(), args[1]))
        elif callable(function):
            tensors += tensors_in(shadows.call(function, *(decoded(part, tensors) for part in args)))
    if path.results is None:
        return _Outcome(decisions, None, [])
    results = decoded(path.results, tensors)
    dtypes = [Outline.of(x).dtype if isinstance(x, Tensor) else torch.float64 for x in results]
    return _Outcome(decisions, [shadows.of(result) for result in results], dtypes)


def _merged(outcomes: list[_Outcome], depth: int) -> list[np.ndarray] | None:
    """The results of paths that share their first `depth` decisions. Where the function raises, they are NaN."""
    if len(outcomes) == 1:
        return outcomes[0].results
    condition = outcomes[0].decisions[depth][0]
    then, otherwise = (
        _merged([o for o in outcomes if o.decisions[depth][1] is yes], depth + 1) for yes in (True, False)
    )
    if (either := then or otherwise) is None:
        return None
    undefined = [np.array(NAN)] * len(either)
    return [each(where, condition, a, b) for a, b in zip(then or undefined, otherwise or undefined, strict=True)]


class _Shadows(OperatorMode):
    """A tensor with no shadow is a constant, whose own values count."""

    def __init__(self) -> None:
        super().__init__()
        self.shadows: dict[int, tuple[np.ndarray, Tensor]] = {}  # the tensor keeps its memory from being used again
        self.obstacle: str | None = None
        self.size = 0
        self.decomposing: set[OpOverload] = set()

    def varies(self, value: object) -> bool:
        return any(memory_of(tensor) in self.shadows for tensor in tensors_in(value))

    def of(self, value: object) -> np.ndarray:
        """The expressions in a tensor, a number or a nested sequence."""
        if isinstance(value, list | tuple):
            return np.stack([self.of(part) for part in value]) if value else np.empty(0, dtype=object)
        if value is None:
            raise InputError("The function returns None, at least on one branch. Give each a `return` of its numbers.")
        if not isinstance(value, Tensor):
            return each(as_expr, np.array(value, dtype=float))
        if value.is_complex():
            raise Unlowerable("it uses complex numbers")
        if not self.varies(value):
            return each(as_expr, value.detach().double().numpy())
        return np.asarray(self.shadows[memory_of(value)][0][_places(value)])

    def assign(self, tensor: Tensor, expressions: np.ndarray) -> None:
        if not tensor.numel():
            return
        if tensor.is_complex():
            raise Unlowerable("it uses complex numbers")
        if not self.varies(tensor):
            length = memory_length(tensor)
            is_whole = length == tensor.numel()
            shadow = np.full(length, ZERO) if is_whole else self.of(tensor.as_strided((length,), (1,), 0))
            self.shadows[memory_of(tensor)] = shadow, tensor
        if expressions.size == tensor.numel():  # a reduction's rule need not keep dimensions
            expressions = expressions.reshape(tensor.shape)
        self.shadows[memory_of(tensor)][0][_places(tensor).ravel()] = np.broadcast_to(expressions, tensor.shape).ravel()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if function in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            result = args[0].clone()
            self.assign(result, each(detach, self.of(args[0])))
            return result
        if function == Tensor.__getitem__:
            first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            if isinstance(first, Tensor) and first.ndim == 0 and self.varies(first):  # which torch would read
                with self:
                    return args[0][first[None]][(0, *rest)]
        with self:
            return function(*args, **kwargs)

    def handle(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        name = name_of(operator)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise InputError("The function draws random numbers. Draw them outside it, or make them parameters.")
        operands = tensors_in([args, *kwargs.values()])
        if name == "linalg_check_errors":
            return None
        if not self.varies(operands) or name in OF_SHAPE_ALONE or makes_view(operator):
            return operator(*args, **kwargs)

        named = dict(zip(argument_names(operator), args, strict=False)) | kwargs
        found = self.by_rule(operator, name, named)
        lacks_rule = found is None and name not in rules.RULES
        if lacks_rule and (result := self.decomposed(operator, args, kwargs)) is not None:
            return result
        full_name = operator.overloadpacket.__name__
        written = args[0] if full_name.endswith("_") and not full_name.endswith("__") else kwargs.get("out")
        result = outlined(operator, args, kwargs) if written is None else written
        if not tensors_in(result):
            raise Unlowerable("it uses a value as a Python number")
        if found is None:
            self.obstacle = self.obstacle or f"it uses {name}" + (" on large arrays" if name in rules.RULES else "")
            found = [np.array(_opaque([self.of(tensor) for tensor in operands]))] * len(tensors_in(result))
        # A rule leaves out results that only torch's own derivatives read, such as pivots.
        for tensor, expressions in zip(tensors_in(result), found, strict=False):
            self.assign(tensor, rules.converted(expressions, name, operands[-1].dtype, tensor.dtype))
        return result

    def decomposed(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """None if it has no decomposition, or if that leads back to it."""
        if operator in self.decomposing:
            return None
        self.decomposing.add(operator)
        try:
            with self:
                result = operator.decompose(*args, **kwargs)
                if result is NotImplemented and (simpler := decomposition(operator)):
                    result = simpler(*args, **kwargs)
        finally:
            self.decomposing.remove(operator)
        return None if result is NotImplemented else result

    def by_rule(self, operator: OpOverload, name: str, named: dict[str, Any]) -> list[np.ndarray] | None:
        if name in _MOVING and not self.varies([value for key, value in named.items() if key in _PLACES]):
            return None if "reduce" in named else [self.moved(operator, name, named)]
        if name not in rules.RULES:
            return None
        given = tree_map(lambda x: self.of(x) if isinstance(x, Tensor) else x, named)
        given.pop("out", None)
        if self.size + (work := rules.work(name, given)) > _LARGEST:
            return None
        self.size += work
        if name in ("index", "index_put"):
            given["is_mask"] = any(index.dtype == torch.bool for index in tensors_in(named["indices"]))
        found = rules.by_name(name, given)
        return None if found is None else [np.asarray(x) for x in (found if isinstance(found, tuple) else [found])]

    def moved(self, operator: OpOverload, name: str, named: dict[str, Any]) -> np.ndarray:
        """Lets the operator itself move serial numbers of the expressions. What it fills with zeros is ZERO."""
        listed = [ZERO]

        def numbered(value: object) -> object:
            expressions = self.of(value)
            numbers = torch.arange(len(listed), len(listed) + expressions.size, dtype=torch.float64)
            listed.extend(expressions.flat)
            return numbers.reshape(expressions.shape) if isinstance(value, Tensor) else numbers.item()

        def run(arguments: dict[str, Any]) -> np.ndarray:
            positional = [arguments[key] for key in argument_names(operator)[:1]]
            return operator(*positional, **dict(list(arguments.items())[1:])).long().numpy()  # type: ignore[no-any-return]

        data = {
            key: tree_map(numbered, value)
            for key, value in named.items()
            if key not in _PLACES and (tensors_in(value) or key == "value")
        }
        if not (name.endswith("_add") or named.get("accumulate")):
            return np.asarray(np.array(listed)[run(named | data)])
        # A sum: each number of the source is sent alone, to see where it arrives.
        (source,) = _SOURCES & data.keys()
        result = self.of(named["self"])
        for number in data[source].flatten().tolist():
            alone = {"self": torch.zeros_like(data["self"]), source: (data[source] == number).double()}
            counts = run(named | alone | ({"alpha": 1} if "alpha" in named else {}))
            for place in map(tuple, np.argwhere(counts)):
                result[place] += listed[int(number)] * (int(counts[place]) * named.get("alpha", 1))
        return result


def _places(tensor: Tensor) -> np.ndarray:
    """Where in its memory each of its numbers lies."""
    everywhere = np.arange(memory_length(tensor))[tensor.storage_offset() :]
    return as_strided(everywhere, tensor.shape, [stride * everywhere.itemsize for stride in tensor.stride()])

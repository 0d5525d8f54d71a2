"""Lists all that a plain function can read apart from its arguments, which is ten times quicker than tracing it.

If that has not changed, neither has its trace. It is only a short cut: at anything whose contents cannot be listed,
such as an object or a module of the user's, there is no answer, and the function is traced again.
"""

import dis
from collections.abc import Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.internals import outside_modes, plain_values
from torchcal.sequential.tracing import Outline, is_input

_PLAIN = (type(None), bool, int, float, str, range, np.number, np.bool_, torch.dtype, torch.device)
_STATELESS_PACKAGES = {"torch", "torchcal", "math", "numpy", "operator", "_operator"}
_STATELESS_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "len", "list", "map", "max", "min", "pow"),
    *("range", "reversed", "round", "sum", "tuple", "zip"),
}
_MOST_VALUES = 20_000


class Surroundings(NamedTuple):
    description: Hashable
    inputs: list[Tensor]  # those that a trace would capture. Only their shapes are in the description


class _UnlistableError(Exception):
    pass


def surroundings(value: object, keeps_constants: bool) -> Surroundings | None:
    """Those of a function, or of tuples, lists and dicts of functions and data."""
    lister = _Lister(keeps_constants)
    try:
        return Surroundings(lister.described(value), lister.inputs)
    except _UnlistableError:
        return None


class _Lister:
    def __init__(self, keeps_constants: bool) -> None:
        self.keeps_constants = keeps_constants
        self.inputs: list[Tensor] = []
        self.seen: dict[int, tuple[int, object]] = {}

    def described(self, value: Any) -> Hashable:  # noqa: ANN401
        if isinstance(value, _PLAIN):
            return type(value).__name__, value
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        if len(self.seen) > _MOST_VALUES:
            raise _UnlistableError
        if isinstance(value, Tensor):
            if is_input(value, self.keeps_constants):
                self.inputs.append(value)
                return Outline.of(value)
            with outside_modes():
                return Tensor, self.described(plain_values(value))
        if type(value) is np.ndarray and value.dtype != object:
            return value.dtype.str, value.shape, value.tobytes()
        if type(value) in (tuple, list, dict):
            return type(value), *map(self.described, value.items() if isinstance(value, dict) else value)
        if type(value) is partial:
            return self.described((value.func, value.args, value.keywords))
        if _is_stateless(value):
            return value  # type: ignore[no-any-return]
        if type(value) is FunctionType and not vars(value):
            return value.__code__, self.described(_read_by(value))
        raise _UnlistableError


def _is_stateless(value: object) -> bool:
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, BuiltinFunctionType | type) or (isinstance(value, FunctionType) and not value.__closure__):
        name = f"{value.__module__}.{value.__name__}"
    else:
        return False
    return name.partition(".")[0] in _STATELESS_PACKAGES and "random" not in name


def _read_by(fn: FunctionType) -> list[object]:
    names = _global_names(fn.__code__)
    if names is None or not (names - _STATELESS_BUILTINS) <= fn.__globals__.keys():
        raise _UnlistableError
    try:
        cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        raise _UnlistableError from None
    return [fn.__defaults__, fn.__kwdefaults__, *cells, *map(fn.__globals__.get, names)]


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> frozenset[str] | None:
    """None if it may reach further, as by an import."""
    instructions = list(dis.get_instructions(code))
    reaches_further = any(instruction.opname in ("IMPORT_NAME", "LOAD_NAME") for instruction in instructions)
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    if reaches_further or None in inner or not {"random", "load", "loadtxt", "genfromtxt"}.isdisjoint(code.co_names):
        return None
    own = (instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*filter(None, inner))

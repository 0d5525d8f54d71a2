"""Tells one version of a simulator from another, in any process."""

import ast
import inspect
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from hashlib import sha256
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
from torch import Tensor, nn

from torchcal.arrays import as_numpy


def digest(simulator: object) -> str:
    """Of its source, and of the data that it names and the functions and classes of its own module that it uses."""
    return sha256(b"\0".join(_parts(simulator, _home(simulator), {}))).hexdigest()[:12]


def digest_of_helpers(simulator: object) -> str:
    """Of the code, less comments, of the user's other modules that it names, and of those that they name."""
    home = _home(simulator)
    named: dict[int, object] = {}
    list(_parts(simulator, home, named))
    waiting = list(named.values())
    code: dict[str, str] = {}
    while waiting:
        value = waiting.pop()
        has_module = inspect.isroutine(value) or inspect.isclass(value)
        module = value if isinstance(value, ModuleType) else inspect.getmodule(value if has_module else type(value))
        if module is not None and module.__name__ not in (home, *code) and (file := _users_file(module)):
            with suppress(OSError, SyntaxError):
                code[module.__name__] = ast.unparse(ast.parse(file.read_bytes()))
                waiting += vars(module).values()
    return sha256(repr(sorted(code.items())).encode()).hexdigest()[:12]


def _home(simulator: object) -> str | None:
    while isinstance(simulator, partial):
        simulator = simulator.func
    return getattr(simulator, "__module__", None)


def _users_file(module: ModuleType) -> Path | None:
    """Its source, unless it is installed."""
    file = Path(vars(module).get("__file__") or "")
    if file.suffix != ".py" or module.__name__.partition(".")[0] in ("torchcal", "__main__"):
        return None
    is_in_a_package = "site-packages" in file.parts or "dist-packages" in file.parts
    return None if is_in_a_package or file.is_relative_to(sysconfig.get_path("stdlib")) else file


def _parts(value: object, module: str | None, seen: dict[int, object]) -> Iterator[bytes]:
    if isinstance(value, Number | str | bytes | range | slice | PurePath | Enum):
        yield str(value).encode()
    elif isinstance(value, np.ndarray | np.generic | Tensor) and value.dtype != object:
        yield str(tuple(value.shape)).encode() + as_numpy(value).tobytes()
    elif id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id is not used again
        for part in _contents(value, module):
            yield from _parts(part, module, seen)


def _contents(value: object, module: str | None) -> Sequence[object]:
    if isinstance(value, list | tuple | Mapping):
        return list(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(str(list(_parts(item, module, {}))) for item in value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, pd.DataFrame | pd.Series):
        return [value.to_csv()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value) or isinstance(value, classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if inspect.isfunction(value) and value.__module__ == module:
        codes = _nested(value.__code__)
        source: object = [(code.co_code.hex(), code.co_names, code.co_consts) for code in codes]  # typed at a prompt
        with suppress(OSError):
            source = inspect.getsource(value)
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        return [source, named, inspect.getclosurevars(value).nonlocals, value.__defaults__, value.__kwdefaults__]
    if inspect.isclass(value):
        members = [member for name, member in vars(value).items() if callable(member) or not name.startswith("__")]
        return [value.__bases__, *members] if value.__module__ == module != "builtins" else [value.__qualname__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, nn.Module):
        return [type(value), value.state_dict(), {k: v for k, v in vars(value).items() if not k.startswith("_")}]
    if callable(value) and hasattr(value, "__wrapped__"):  # by a decorator, such as cache or numba's jit
        return [value.__wrapped__]
    if isinstance(value, SimpleNamespace) or is_dataclass(value) or type(value).__module__ == module != "builtins":
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        return [getattr(value, "__dict__", None), slots, type(value)]
    return [getattr(value, "__qualname__", None)]


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in _nested(part))]

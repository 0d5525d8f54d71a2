"""The public names: those of the modules that the reference shows."""

import inspect
import re
from functools import cached_property, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torchcal as tc
from torchcal.conditional.transformation.predictions import Predictions
from torchcal.formula.basis import Basis
from torchcal.io.savable import Savable
from torchcal.smoothing.posterior import Predicting
from torchcal.verdict import Judged

REFERENCE = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/reference/*.md")))
SHOWN = [f"tc{path}" for path in re.findall(r"^::: torchcal(\S*)$", REFERENCE, re.MULTILINE)]
MODULES = [path for path in SHOWN if not path.endswith(".safe_bayes")]  # a function that hides its own module

# Base classes with no entry of their own, whose members are listed under each class that has them.
SHARED = (Basis, Judged, Predicting, Predictions, Savable)


def module(path: str) -> ModuleType:
    return reduce(getattr, path.split(".")[1:], tc)


def exported(path: str) -> dict[str, Any]:
    """A module's `__all__`, or else the functions that it defines."""
    own = module(path)
    defined = [k for k, v in inspect.getmembers(own, inspect.isfunction) if v.__module__ == own.__name__]
    names = [*getattr(own, "__all__", defined), *getattr(own, "_LAZY", ())]
    return {name: getattr(own, name) for name in sorted(names, key=str.lower) if not name.startswith("_")}


def docstring(thing: object) -> str:
    """Its own: neither one inherited from torch, nor the signature that a dataclass or a named tuple makes up."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text


def members(cls: type) -> dict[str, Any]:
    """The methods and properties that a class introduces or has from `SHARED`. Overrides are described once."""
    inherited = {name for base in cls.__mro__[1:] for name in vars(base)}
    kinds = (FunctionType, property, cached_property, classmethod, staticmethod)
    own = [k for k, v in vars(cls).items() if isinstance(v, kinds) and (k not in inherited or getattr(cls, k).__doc__)]
    found = {name: getattr(cls, name) for name in own}
    for base in SHARED:
        if issubclass(cls, base):
            found |= {k: getattr(base, k) for k, v in vars(base).items() if isinstance(v, kinds) and k not in found}
    hidden = ("_", "extra_repr", "record", "from_record")
    return {name: member for name, member in found.items() if not name.startswith(hidden)}

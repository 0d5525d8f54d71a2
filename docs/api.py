"""Writes api.md, beside this file, from the docstrings."""

import inspect
import re
from collections.abc import Iterator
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

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "tc",
    "tc.terms",
    "tc.transforms",
    "tc.predictive",
    "tc.diagnostics",
    "tc.workflows",
    "tc.plot",
    "tc.reactions",
    "tc.reactions.potentials",
    "tc.reactions.koning_delaroche",
    "tc.reactions.chapel_hill",
    "tc.reactions.whitehead_lim_holt",
    "tc.reactions.dispersive",
    "tc.smoothing",
    "tc.conditional",
    "tc.preimage",
    "tc.cryoem",
    "tc.ops",
]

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


def signature(name: str, thing: object) -> str:
    if isinstance(thing, property | cached_property):
        return name
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return f"{name}({thing.__base__.__name__})"
    given = inspect.signature(thing).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
    return name + re.sub(r"<[^<>]*>", "...", str(plain))  # a default with no literal, whose repr may hold an address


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


def markdown(text: str) -> str:
    """Arguments become a list. Outside code, what Markdown would read as emphasis or a tag is a formula."""
    text = re.sub(r"^Args:\n((?:    .*\n?)+)", lambda block: argument_list(block[1]), text, flags=re.MULTILINE)
    text = re.sub(r"^Returns:\n((?:    .*\n?)+)", lambda m: f"Returns: {unwrapped(m[1])}\n", text, flags=re.MULTILINE)
    text = re.sub(r"^Example:\n", "Example:\n\n", text, flags=re.MULTILINE)
    return re.sub(r"(`[^`]*`|^    .*$|^\* )|([*<])", lambda m: m[1] or f"\\{m[2]}", text, flags=re.MULTILINE).rstrip()


def argument_list(block: str) -> str:
    entries = (unwrapped(entry).split(": ", 1) for entry in re.split(r"\n(?=    \S)", block))
    return "".join(f"* `{names.replace(', ', '`, `')}`: {text}\n" for names, text in entries)


def unwrapped(text: str) -> str:
    return " ".join(text.split())


def blocks() -> Iterator[str]:
    yield "# API reference"
    yield "`tc` is `import torchcal as tc`. `python docs/api.py` writes this page from the docstrings."
    yield " · ".join(f"[`{path}`](#{path.replace('.', '')})" for path in MODULES)
    first_name: dict[int, str] = {}
    for path in MODULES:
        yield f"## `{path}`\n\n{markdown(docstring(module(path)))}"
        for name, thing in exported(path).items():
            if inspect.ismodule(thing):
                continue
            yield f"### `{path}.{name}`"
            if (first := first_name.setdefault(id(thing), f"{path}.{name}")) != f"{path}.{name}":
                yield f"The same as [`{first}`](#{first.replace('.', '').lower()})."
                continue
            if inspect.isclass(thing) or inspect.isroutine(thing):
                yield f"`{signature(name, thing)}`\n\n{markdown(docstring(thing))}"
            else:
                yield f"A constant of type `{type(thing).__name__}`."
            for key, member in members(thing).items() if inspect.isclass(thing) else ():
                yield f"- `{signature(key, member)}` {markdown(docstring(member))}".replace("\n", "\n  ")


def page() -> str:
    return re.sub(r" +$", "", "\n\n".join(blocks()), flags=re.MULTILINE).replace("\n\n- `", "\n- `") + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

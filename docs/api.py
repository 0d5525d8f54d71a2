"""Writes api.md, beside this file, from the docstrings."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torchcal as tc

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
    "tc.smoothing",
    "tc.conditional",
    "tc.preimage",
    "tc.cryoem",
    "tc.ops",
]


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
    """The methods and properties that a class introduces, and `save` and `load`. Overrides are described once."""
    inherited = {name for base in cls.__mro__[1:] for name in vars(base)}
    kinds = (FunctionType, property, cached_property, classmethod, staticmethod)
    own = [k for k, v in vars(cls).items() if isinstance(v, kinds) and (k not in inherited or getattr(cls, k).__doc__)]
    names = [*own, *inherited & {"save"}, *inherited & {"load"}]
    return {name: getattr(cls, name) for name in names if not name.startswith("_") and not name.endswith("record")}


def markdown(text: str) -> str:
    """Outside code, what Markdown would read as emphasis or a tag is a formula."""
    return re.sub(r"(`[^`]*`|^    .*$)|([*<])", lambda m: m[1] or f"\\{m[2]}", text, flags=re.MULTILINE)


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

"""A config's `arguments`, as its author meant them. YAML 1.2 takes `no` for text, which Python takes for true."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, SafeConstructor, ScalarNode
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from torchcal.errors import InputError

_MEANINGS = {"yes": True, "on": True, "no": False, "off": False, "none": None}


class _Word(str):
    """One of those, written without quotation marks."""


class _Constructor(SafeConstructor):
    def construct_text(self, node: ScalarNode) -> str:
        return _Word(node.value) if not node.style and node.value.lower() in _MEANINGS else node.value


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)


def read_yaml(path: Path) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml.load(path)


def write_yaml(entries: dict[str, Any], path: Path) -> None:
    def quoted(text: str) -> str:
        return DoubleQuotedScalarString(text) if text.lower() in _MEANINGS else str(text)

    YAML().dump(_with_texts(entries, quoted), path)


def for_function(arguments: dict[str, Any], function: Callable[..., object]) -> dict[str, Any]:
    """Each word has its meaning, unless the function's annotation or default asks for text."""
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in function
        parameters = {}
    return {str(name): _meant(name, value, _kinds(parameters.get(name))) for name, value in arguments.items()}


def _kinds(parameter: inspect.Parameter | None) -> set[str]:
    """The names in its annotation, which may be unevaluated text, and the type of its default."""
    if parameter is None:
        return set()
    return {*re.findall(r"\w+", str(parameter.annotation)), type(parameter.default).__name__}


def _meant(name: str, value: object, kinds: set[str]) -> object:
    if kinds & {"str", "Literal", "Path"} and "bool" not in kinds:
        return _with_texts(value, str)
    value = _with_texts(value, lambda text: _MEANINGS[text.lower()] if isinstance(text, _Word) else text)
    if "bool" not in kinds or kinds & {"str", "Literal"} or not isinstance(value, str):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f"The argument {name!r} is {value!r}. Write true or false.") from None


def _with_texts(value: object, convert: Callable[[str], object]) -> object:
    if isinstance(value, dict):
        return {str(key) if isinstance(key, str) else key: _with_texts(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value

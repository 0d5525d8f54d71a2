"""Results that are saved field by field."""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from torch import nn

from torchcal.io.savable import Record, Savable

UNSAVED = {"is_saved": False}  # the metadata of a field that takes its default when loaded


class SavedFields(Savable):
    """A dataclass of arrays, plain values and more dataclasses. A subclass gives its `KIND`.

    A module, such as a problem, holds the user's functions, so it is saved and loaded as its printed description.
    The fields are the file's format: a new one needs a default.
    """

    def record(self) -> Record:
        return _encoded(self)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return _decoded(record, cls)


def _encoded(value: Any) -> Any:  # noqa: ANN401
    if isinstance(value, nn.Module):
        return repr(value)
    if is_dataclass(value):
        saved = [field.name for field in fields(value) if field.metadata.get("is_saved", True)]
        return {name: _encoded(getattr(value, name)) for name in saved}
    if isinstance(value, dict):  # as pairs, since the keys of a record must be names
        return [[_encoded(key), _encoded(item)] for key, item in value.items()]
    return [_encoded(item) for item in value] if isinstance(value, list | tuple) else value


def _decoded(value: Any, kind: Any) -> Any:  # noqa: ANN401
    """`kind` is the annotation of the field that held `value`."""
    container = get_origin(kind)
    inner = get_args(kind)
    if value is None or isinstance(value, str):
        return value
    if container is UnionType:
        return _decoded(value, next(option for option in inner if option is not NoneType))
    if container is dict:
        return {tuple(key) if isinstance(key, list) else key: _decoded(item, inner[1]) for key, item in value}
    if container in (list, tuple):
        return container(_decoded(item, inner[0]) for item in value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _decoded(item, get_type_hints(kind)[name]) for name, item in value.items()})
    return kind(*value) if isinstance(kind, type) and issubclass(kind, tuple) else value

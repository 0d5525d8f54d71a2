"""What users may give for a number of a reaction model, as one kind of function: f(workspace, *values).

Equal inputs give equal functions, so that models of different quantities share their solves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor

from torchcal.errors import InputError
from torchcal.execution import require_arguments
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import Workspace
from torchcal.reactions.observables.stacking import key_of
from torchcal.reactions.solvers.interaction import protected

Number = float | Parameter
Function = Callable[..., Any]


def parameters_in(given: object) -> Iterator[Parameter]:
    if isinstance(given, Parameter):
        yield given
    elif isinstance(given, Mapping | tuple | list):
        for item in given.values() if isinstance(given, Mapping) else given:
            yield from parameters_in(item)


def as_function(given: object, role: str, listed: Sequence[Parameter], params: Sequence[Parameter]) -> Function:
    """From a number, a parameter, a tuple or a mapping of those, or a function of the `listed` parameters.

    The result takes a value for each of `params`, which start with those.
    """
    if isinstance(given, Parameter):
        if given.shape:
            raise InputError(f"{role} needs a single number, but {given.name!r} has shape {given.shape}.")
        return _Value(params.index(given))
    if isinstance(given, Real):
        return _Constant(float(given))
    if isinstance(given, Mapping):
        return _ByKey(tuple((key, as_function(item, role, listed, params)) for key, item in given.items()))
    if isinstance(given, tuple | list):
        return _Several(tuple(as_function(item, role, listed, params) for item in given))
    if not callable(given):
        raise InputError(f"{role} takes numbers, tc.Parameters or a function f(workspace, *values), not {given!r}.")
    require_arguments(given, ["workspace"], listed, role)
    return _OfListed(given, key_of(given), len(listed))


@dataclass(frozen=True)
class _Constant:
    value: float

    def __call__(self, *_: object) -> float:
        return self.value


@dataclass(frozen=True)
class _Value:
    index: int

    def __call__(self, _: Workspace, *values: Tensor) -> Tensor:
        return values[self.index]


@dataclass(frozen=True)
class _Several:
    parts: tuple[Function, ...]

    def __call__(self, *arguments: object) -> list[Tensor | float]:
        return [part(*arguments) for part in self.parts]


@dataclass(frozen=True)
class _ByKey:
    parts: tuple[tuple[object, Function], ...]

    def __call__(self, *arguments: object) -> dict[object, Tensor | float]:
        return {key: part(*arguments) for key, part in self.parts}


@dataclass(frozen=True)
class _OfListed:
    function: Function = field(compare=False)
    key: object
    count: int

    def __call__(self, workspace: Workspace, *values: Tensor) -> object:
        return protected(self.function, workspace, *values[: self.count])

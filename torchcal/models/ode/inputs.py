"""What a user declares about an ODE, and its functions as one data set calls them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np
from torch import Tensor

from torchcal.arrays import ArrayLike, UserData
from torchcal.copies import copied, on_copies
from torchcal.errors import InputError
from torchcal.execution import require_arguments, takes
from torchcal.execution.signatures import argument_names
from torchcal.parameters import Parameter, unique
from torchcal.sequential.data import with_gaps

Function = Callable[..., Any]
# Numbers, a parameter, a key of the data set's meta, a function of the values, or a list of any of these.
Quantity: TypeAlias = ArrayLike | Parameter | str | Function | Sequence[Any]
Output: TypeAlias = int | Function | None
Solver = Literal["auto", "stiff", "nonstiff", "torchdiffeq"]

# A steady state is what the system reaches in this many times the span of the data.
STEADY_HORIZON = 1e6
# Of its time: an infusion that is shorter cannot be resolved, and is given at once.
SHORTEST_INFUSION = 1e-12


@dataclass(frozen=True, eq=False)
class Dose:
    """Adds `amount` to one state of an `ODEModel`, at once or at a constant rate over `duration`.

    Each of `time`, `amount` and `duration` is a number, a `Parameter`, the name of an entry in the data set's `meta`,
    or a function of the model's values, with `meta` if it has an argument of that name. Arrays and lists make several
    doses, and broadcast. A reading at the very time of a dose is taken after it.

    Args:
        time: When it starts, in the units of x.
        state: The number of the state that receives it.
        amount: In the units of that state.
        duration: In the units of x.

    Example:
        ```python
        tc.Dose([0, 12, 24], state=0, amount="mg")
        ```
    """

    time: Quantity
    state: int
    amount: Quantity
    duration: Quantity = 0

    def __post_init__(self) -> None:
        if not isinstance(self.state, Integral):
            raise InputError(f"A Dose is (time, state, amount), and its state is a state's number, not {self.state!r}.")


@dataclass(frozen=True, eq=False)
class SteadyState:
    """As the `initial` of an `ODEModel`: where it comes to rest, with its inputs as they are just before t0.

    Args:
        start: Where it sets out from: numbers, or start(*values). That fixes any conserved total, and picks among
            several steady states.

    Example:
        ```python
        tc.ODEModel(rhs, tc.SteadyState([1.0, 0.0]), params)
        ```
    """

    start: Quantity


class Tolerances(NamedTuple):
    """A step's error in a state is within atol + floor × the state's scale + rtol × its size."""

    rtol: float
    atol: float
    floor: float
    max_steps: int | None


class Equations:
    """An initial value problem, which the models of its outputs share."""

    def __init__(
        self,
        rhs: Function,
        initial: Quantity | SteadyState,
        params: Sequence[Parameter],
        t0: float,
        doses: Sequence[Dose] | Dose | Function,
        breakpoints: Quantity,
        solver: Solver,
        tolerances: Tolerances,
    ) -> None:
        self.rhs = rhs
        self.is_steady = isinstance(initial, SteadyState)
        self.initial = initial.start if isinstance(initial, SteadyState) else initial
        self.t0 = float(t0)
        self.doses = doses if callable(doses) else [doses] if isinstance(doses, Dose) else list(doses)
        self.breakpoints = breakpoints
        self.solver = solver
        self.tolerances = tolerances
        listed = [] if callable(self.doses) else _checked(self.doses)
        quantities = [self.initial, breakpoints, *((dose.time, dose.amount, dose.duration) for dose in listed)]
        self.parts = [*_parts(quantities), *([self.doses] if callable(self.doses) else [])]
        self.taken = len(params)  # functions take these; one that only stands for a quantity comes after them
        self.params = [*params, *unique(p for p in self.parts if isinstance(p, Parameter) and p not in params)]
        _require_time_first(rhs)
        require_arguments(rhs, ["t", "y"], params, "The ODE's right-hand side")
        for part in self.parts:
            if not isinstance(part, Parameter):
                label = "initial state" if part is self.initial else "function for a dose or a breakpoint"
                require_arguments(part, [], params, f"The ODE's {label}")

    def sources(self) -> list[object]:
        """The user's functions and data."""
        doses = [self.doses] if callable(self.doses) else [list(vars(dose).values()) for dose in self.doses]
        return [self.rhs, *_without_parameters([self.initial, self.breakpoints, doses])]


def _require_time_first(rhs: Function) -> None:
    names = argument_names(rhs)
    is_time = [name.strip("_") in ("t", "time") for name in names[:2]]
    if is_time == [False, True]:
        raise InputError(f"rhs takes ({', '.join(names)}), but is called with the time first: rhs(t, y, *values).")


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, int | float | str | np.generic | np.ndarray)


def _checked(doses: Sequence[Dose]) -> Sequence[Dose]:
    if wrong := [dose for dose in doses if not isinstance(dose, Dose)]:
        raise InputError(f"Each of an ODE's doses is a tc.Dose(time, state, amount), not {wrong[0]!r}.")
    return doses


def _parts(quantity: object) -> list[object]:
    """The parameters, keys and functions in it."""
    if isinstance(quantity, list | tuple):
        return [part for entry in quantity for part in _parts(entry)]
    return [quantity] if callable(quantity) or isinstance(quantity, str) else []


def _without_parameters(quantities: Sequence[object]) -> list[object]:
    return [
        _without_parameters(entry) if isinstance(entry, list | tuple) else entry
        for entry in quantities
        if not isinstance(entry, Parameter)
    ]


class _Meta(dict[str, UserData]):
    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(f"{key!r} is not in the data set's meta, which has {list(self)}")


class Experiment:
    """The equations under one data set's conditions. Each method returns a list, as tracing needs."""

    def __init__(self, equations: Equations, meta: Mapping[str, UserData]) -> None:
        self.equations = equations
        self.meta = copied(_Meta(meta))
        # Equal for experiments that are surely the same, where no recording can say so.
        self.identity = equations, *((key, x if isinstance(x, int | float | str) else id(x)) for key, x in meta.items())
        self.given_meta = meta  # which keeps those ids from being used again
        self.takes_meta: dict[int, bool] = {}
        self.dosed: list[int] = []  # the state of each dose, once `start` has run

    def call(self, fn: Function, *arguments: Tensor) -> Any:  # noqa: ANN401
        """On copies, which it may write to."""
        if id(fn) not in self.takes_meta:
            self.takes_meta[id(fn)] = takes(fn, "meta")
        return on_copies(fn, *arguments, **({"meta": self.meta} if self.takes_meta[id(fn)] else {}))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"takes_meta": {}}

    def slope(self, t: Tensor, y: Tensor, *values: Tensor) -> list[object]:
        return [self.call(self.equations.rhs, t, y, *values[: self.equations.taken])]

    def start(self, *values: Tensor) -> list[object]:
        """The initial state, the breakpoints, and then the time, amount and duration of each dose."""
        equations = self.equations
        doses = self.value(equations.doses, values) if callable(equations.doses) else equations.doses
        doses = _checked([doses] if isinstance(doses, Dose) else doses)
        self.dosed = [int(dose.state) for dose in doses]
        given = [quantity for dose in doses for quantity in (dose.time, dose.amount, dose.duration)]
        return [self.value(quantity, values) for quantity in (equations.initial, equations.breakpoints, *given)]

    def value(self, quantity: object, values: Sequence[Tensor]) -> Any:  # noqa: ANN401
        if isinstance(quantity, Parameter):
            if quantity not in self.equations.params:
                raise InputError(f"A dose uses the parameter {quantity.name!r}. List it in the ODEModel's params.")
            return values[self.equations.params.index(quantity)]
        if isinstance(quantity, str):
            if quantity not in self.meta:
                raise InputError(f"The ODE needs {quantity!r} in the data set's meta, which has {list(self.meta)}.")
            return self.value(self.meta[quantity], values)
        if isinstance(quantity, list | tuple):
            return [self.value(entry, values) for entry in quantity]
        if callable(quantity):
            return self.call(quantity, *values[: self.equations.taken])
        if isinstance(quantity, Tensor | float | int):
            return quantity
        return with_gaps(quantity).astype(np.float64)

    def shared(self) -> list[object]:
        """The numbers and arrays of the meta are its own, but a function or an object there is still the user's."""
        return [x for x in self.meta.values() if not _is_data(x)]

    def observer(self, output: Function) -> Function:
        return lambda y, *values: [self.call(output, y, *values[: self.equations.taken])]


class Readings(NamedTuple):
    """What one data set wants of a solve."""

    experiment: Experiment
    output: Output
    elapsed: np.ndarray  # since t0
    columns: list[np.ndarray]  # where each parameter's value lies in θ, in its shape


def state_number(number: int | None, count: int, owner: str) -> int:
    if number is None and count > 1:
        raise InputError(f"The ODE has {count} states. Pick one with model.output(i), for i from 0 to {count - 1}.")
    if not -count <= (number or 0) < count:
        raise InputError(f"The ODE has {count} states, from 0 to {count - 1}, but {owner} is state {number}.")
    return (number or 0) % count


def require_shape(slope: tuple[int, ...], state: tuple[int, ...]) -> None:
    if slope != state and not np.prod(slope) == np.prod(state) == 1:
        raise InputError(f"rhs gives shape {slope} for a state of shape {state}, which is that of `initial`.")

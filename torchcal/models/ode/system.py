"""An ODE's functions, recorded as expressions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchcal.errors import InputError
from torchcal.models.ode.inputs import Function, Readings, require_shape, state_number
from torchcal.sequential.expressions import ONE, ZERO, Expr, depending, node, ordered
from torchcal.sequential.lowering import LoweredTrace, lower
from torchcal.sequential.tracing import Outline, Trace, Unlowerable, require_no_memory, trace

TIME = node("variable", (), "time")  # since t0

# Beyond these, writing out a step takes longer than a fit gains, and a network is better left to torch's kernels.
_MOST_EXPRESSIONS = 20_000
_MOST_WEIGHTS = 1000
_MOST_WEIGHTS_SURVEYED = 100_000


def states(count: int) -> list[Expr]:
    return [node("variable", (), ("state", i)) for i in range(count)]


def column(number: int) -> Expr:
    """An input of the solve: an entry of θ, or of a tensor from outside, such as a network's weight."""
    return node("column", (), number)


class Given(NamedTuple):
    """One dose."""

    state: int
    time: Expr
    amount: Expr
    duration: Expr
    weight: Expr = ONE  # or zero, for one that only fills a place


@dataclass(frozen=True)
class System:
    """dy/dt = slope, in TIME and the `states`. Equal systems have equal solutions."""

    slope: tuple[Expr, ...]
    initial: tuple[Expr, ...]
    doses: tuple[Given, ...] = ()
    breakpoints: tuple[Expr, ...] = ()
    outputs: tuple[Expr, ...] = ()
    t0: float = 0.0

    @property
    def state(self) -> list[Expr]:
        return states(len(self.slope))

    def roots(self) -> list[Expr]:
        doses = [x for dose in self.doses for x in dose[1:]]
        return [*self.slope, *self.initial, *doses, *self.breakpoints, *self.outputs]

    def with_roots(self, roots: Sequence[Expr]) -> "System":
        remaining = iter(roots)

        def take(count: int) -> tuple[Expr, ...]:
            return tuple(islice(remaining, count))

        return System(
            take(len(self.slope)),
            take(len(self.initial)),
            tuple(Given(dose.state, *take(4)) for dose in self.doses),
            take(len(self.breakpoints)),
            take(len(self.outputs)),
            self.t0,
        )


class Traced(NamedTuple):
    fn: Function
    arguments: list[Outline]
    trace: Trace

    def is_current(self) -> bool:
        """Whether the function still does what it did. It may read a global, or a dict, that has changed since."""
        try:
            again = trace(self.fn, self.arguments, keeps_constants=True)
        except Unlowerable:
            return False
        return again == self.trace and list(map(id, again.captured)) == list(map(id, self.trace.captured))


class Recording(NamedTuple):
    system: System | None  # with no outputs. It is None if not even the structure could be seen
    output: Expr
    obstacle: str | None  # why the system cannot be run natively
    traced: list[Traced]


class Recorder:
    """Records many data sets' functions, on one set of columns: those of θ, and then the captured tensors'."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.captured: list[Tensor] = []
        self.places: dict[int, np.ndarray] = {}
        self.checked: set[object] = set()
        self.lowered: dict[object, LoweredTrace] = {}

    def record(self, readings: Readings) -> Recording:
        experiment = readings.experiment
        values = [_columns(numbers) for numbers in readings.columns]
        traced: list[Traced] = []
        obstacles: list[str] = []

        def expressions(fn: Function, *arguments: np.ndarray) -> list[np.ndarray]:
            outlines = [Outline(argument.shape) for argument in arguments]
            if (checked := (experiment.equations, len(traced), id(readings.output))) not in self.checked:
                require_no_memory(fn, outlines, True, "A function of the ODE")
                self.checked.add(checked)
            found = trace(fn, outlines, keeps_constants=True)
            traced.append(Traced(fn, outlines, found))
            weights = sum(tensor.numel() for tensor in found.captured)
            if weights > _MOST_WEIGHTS:
                obstacles.append(f"it has {weights} weights")
            if weights > _MOST_WEIGHTS_SURVEYED:
                raise Unlowerable(obstacles[-1])
            inputs = [*arguments, *map(self.columns_of, found.captured)]
            if (key := (found, *(x for array in inputs for x in array.flat))) not in self.lowered:
                self.lowered[key] = lower(found, inputs)
            obstacles.extend(filter(None, [self.lowered[key].obstacle]))
            return self.lowered[key].results

        t0 = experiment.equations.t0
        try:
            initial, breakpoints, *dosing = expressions(experiment.start, *values)
            if not initial.size:
                raise InputError("The ODE's initial state is empty.")
            if any(map(_is_missing, initial.flat)):
                raise InputError(f"The ODE's initial state must be finite, not {initial.tolist()}.")
            state = np.array(states(initial.size)).reshape(initial.shape)
            (slope,) = expressions(experiment.slope, np.array(TIME + t0), state, *values)
            require_shape(slope.shape, state.shape)
            _require_no_instants(list(slope.flat), t0)
            if callable(readings.output):
                (output,) = expressions(experiment.observer(readings.output), state, *values)
            else:
                output = np.array(state.flat[state_number(readings.output, state.size, "the output")])
        except Unlowerable as obstacle:
            return Recording(None, ZERO, str(obstacle), [])
        if output.shape:
            raise InputError(f"An output must give one number at each time, not shape {output.shape}.")
        doses = [
            dose
            for i, number in enumerate(experiment.dosed)
            for dose in _doses(state_number(number, state.size, "a dose's"), t0, *dosing[3 * i : 3 * i + 3])
        ]
        system = System(tuple(slope.flat), tuple(initial.flat), tuple(doses), tuple(breakpoints.flat), t0=t0)
        if (size := len(ordered(system.slope))) > _MOST_EXPRESSIONS:
            obstacles.append(f"it takes {size} scalar operations")
        return Recording(system, output.item(), next(iter(obstacles), None), traced)

    def columns_of(self, tensor: Tensor) -> np.ndarray:
        if id(tensor) not in self.places:
            self.captured.append(tensor)
            self.places[id(tensor)] = _columns(self.width + np.arange(tensor.numel()).reshape(tensor.shape))
            self.width += tensor.numel()
        return self.places[id(tensor)]


def _require_no_instants(slope: Sequence[Expr], t0: float) -> None:
    """`t == 3` is meant as a dose, unless it guards a division or a logarithm."""
    timed = depending(slope, [TIME])
    parts = ordered(slope)
    if any(x.op in ("div", "log", "pow") and x.args[x.op == "div"] in timed for x in parts):
        return
    if any(x.op == "equal" and x.args[0] is TIME + t0 and x.args[1].op in ("constant", "column") for x in parts):
        raise InputError("rhs tests `t ==`, but a slope at one instant changes nothing. For a bolus, use tc.Dose.")


def _is_missing(x: Expr) -> bool:
    return x.op == "constant" and not math.isfinite(x.value)


def _columns(numbers: np.ndarray) -> np.ndarray:
    return np.array([column(int(number)) for number in numbers.flat], dtype=object).reshape(numbers.shape)


def _doses(state: int, t0: float, *quantities: np.ndarray) -> list[Given]:
    try:
        arrays = np.broadcast_arrays(*quantities)
    except ValueError:
        shapes = ", ".join(str(quantity.shape) for quantity in quantities)
        raise InputError(
            f"A dose's time, amount and duration must have equal lengths, but have shapes {shapes}."
        ) from None
    doses = [Given(state, *entries) for entries in zip(*(array.flat for array in arrays), strict=True)]
    for dose in doses:
        if any(map(_is_missing, dose[1:])):
            raise InputError(f"A dose's time, amount and duration must be finite, not {dose[1:4]}.")
        if dose.time.op == "constant" and dose.time.value < t0:
            raise InputError(f"A dose at {dose.time.value:g} is before the initial state, at t0={t0:g}. Set t0=.")
        if dose.duration.op == "constant" and dose.duration.value < 0:
            raise InputError(f"A dose's duration cannot be negative, but is {dose.duration.value:g}.")
    return doses

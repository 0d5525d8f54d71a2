"""Moves the density of a long run up the rungs, from counts of its work and never from the clock.

The times here are those of an ordinary core. They only weigh one cost against another, so a seed repeats a run.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.devices import Pace, going_at, pace
from torchcal.errors import brief
from torchcal.execution.graphs import go_without
from torchcal.execution.lowered import Lowered
from torchcal.execution.recording import Function, Record, UnrecordableError
from torchcal.memory import is_out_of_memory

_SECONDS_TO_RECORD = 1.5
_SECONDS_TO_COMPILE = 12.0
_SECONDS_TO_COMPILE_AN_OPERATION = 0.03
_SAVED_ON_AN_OPERATION = 3.5e-6  # by compiling, in seconds
_SAVED_ON_A_NUMBER = 1.0e-9
_CORES_IN_AN_ACCELERATOR = 100  # by the rate at which it goes through numbers
_MOST_COMPILED_OPERATIONS = 3000  # past which the compiler's time grows faster than their number
_NUDGE = 1e-6  # of the row at which a function is lowered, so that no row of the check is that one
_TOLERANCE = 1e-6  # in float64, relative to the largest entry


class Rung(IntEnum):
    EAGER = 0
    RECORDED = 1
    COMPILED = 2


class Wanted(IntEnum):
    """Besides the log prior and the log likelihood."""

    NOTHING = 0
    GRADIENT = 1
    TEMPERED_GRADIENT = 2  # at a β for each row, which is the input after z


class Batch(NamedTuple):
    """A record holds for one kind of batch."""

    rows: int
    wanted: Wanted


class Climb:
    """One kind of batch on its way up. `fn` takes rows of z and further tensors, and gives what the batch wants."""

    def __init__(self, fn: Function, overhead: float) -> None:
        self.fn = fn
        self.overhead = overhead
        self.record: Record | None = None
        self.rung = Rung.EAGER

    def worthwhile(self, calls: float) -> Rung:
        """The next rung, if this many more calls would repay it, or else the present one."""
        if self.record is None:
            return Rung.RECORDED if calls * self.overhead > _SECONDS_TO_RECORD else Rung.EAGER
        operations = self.record.operations
        numbers = self.record.numbers / (1 if self.record.device.type == "cpu" else _CORES_IN_AN_ACCELERATOR)
        saving = calls * (operations * _SAVED_ON_AN_OPERATION + numbers * _SAVED_ON_A_NUMBER)
        cost = _SECONDS_TO_COMPILE + operations * _SECONDS_TO_COMPILE_AN_OPERATION
        return Rung.COMPILED if saving > cost and operations <= _MOST_COMPILED_OPERATIONS else self.rung

    def step_up(self, inputs: Sequence[Tensor]) -> None:
        """Raises, and stays as it was, unless the next rung matches the function at other rows than it was made at."""
        z, *others = inputs
        below = self.record and self.record.replay
        try:
            if self.record is None:
                self.record = Record(self.fn, [z.roll(1, 0).lerp(z, 0.25), *others])
            else:
                self.record.compile(inputs)
            if not self.agrees(inputs):
                raise ArithmeticError("it gave other values than the function")
        except Exception:
            if self.record is not None and below is not None:
                self.record.replay = below
            else:
                self.record = None
            raise
        self.rung = Rung(self.rung + 1)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.record is not None:
            try:
                return self.record(*inputs)
            except (RuntimeError, IndexError) as error:  # a record also evaluates rows that the function leaves out
                if is_out_of_memory(error):
                    raise
        if pace() is Pace.CAPTURING:  # a graph would bake in all that a record refuses to
            raise UnrecordableError("the density is not recorded")
        return self.fn(*inputs)

    def agrees(self, inputs: Sequence[Tensor]) -> bool:
        return _agree(self(*inputs), self.fn(*inputs))


class Lowering:
    """The rung that most runs on the CPU end on. It takes the place of the others, for any number of rows."""

    def __init__(self, fn: Function, wanted: Wanted) -> None:
        self.fn = fn
        self.inputs_with_rows = 2 if wanted is Wanted.TEMPERED_GRADIENT else 1
        self.program: Lowered | None = None
        self.obstacle = ""

    def serves(self, inputs: Sequence[Tensor]) -> bool:
        """Whether it is the fastest way for so many rows. The first call lowers the function."""
        if self.program is None and not self.obstacle:
            self._lower(inputs)
        return self.program is not None and self.program.beats_a_record(len(inputs[0]))

    def _lower(self, inputs: Sequence[Tensor]) -> None:
        """Near the best of these rows, and checked at all of them."""
        expected = self.fn(*inputs)
        levels = (expected[0] + expected[1]).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        if not levels.isfinite().any():  # which would check nothing
            return
        best = levels.argmax(0, keepdim=True)
        z, *others = (x[best] if i < self.inputs_with_rows else x for i, x in enumerate(inputs))
        try:
            program = Lowered(self.fn, [z * (1 - _NUDGE), *others])
            if not _agree(program(*inputs), expected):
                raise ArithmeticError("it gave other values than the function")
            self.program = program
        except Exception as error:  # being unable to speed a function up is no reason to refuse it
            self.obstacle = brief(error)

    def agrees(self, inputs: Sequence[Tensor]) -> bool:
        return self.program is None or _agree(self.program(*inputs), self.fn(*inputs))


def _agree(results: Sequence[Tensor], true_results: Sequence[Tensor]) -> bool:
    """Whether a rung gave what the function does, in the rows where that is finite."""
    found_prior, found_likelihood, *found_gradient = results
    log_prior, log_likelihood, *gradient = true_results
    found = found_prior + found_likelihood
    expected = log_prior + log_likelihood
    is_finite = expected.isfinite()
    tolerance = _TOLERANCE if expected.dtype == torch.float64 else _TOLERANCE**0.5
    if gradient:
        ours, theirs = (rows[is_finite].nan_to_num(0, 0, 0) for rows in (*found_gradient, *gradient))
        if not ((ours - theirs).norm(dim=1) <= 100 * tolerance * theirs.norm(dim=1)).all():
            return False
    is_close = torch.allclose(found[is_finite], expected[is_finite], tolerance / 100, 100 * tolerance)
    return is_close and torch.equal(found.isfinite(), is_finite)


class Ladder:
    """The rungs of each kind of batch that a run has. `function_for` gives the eager code."""

    def __init__(self, function_for: Callable[[Wanted], Function], overhead: float, ceiling: Rung) -> None:
        self.function_for = function_for
        self.overhead = overhead
        self.ceiling = ceiling
        self.obstacle = ""  # why the ceiling is lower than it was
        self.climbs: dict[Batch, Climb] = {}
        self.lowerings = self._no_lowerings()
        self.replacements = 0  # of one record by another, which a graph of the first does not follow

    def of(self, batch: Batch) -> Climb:
        if batch not in self.climbs:
            self.climbs[batch] = Climb(self.function_for(batch.wanted), self.overhead)
        return self.climbs[batch]

    def lowered(self, batch: Batch, inputs: Sequence[Tensor]) -> Lowered | None:
        """If the function can be lowered, and is fastest so."""
        z = inputs[0]
        lowering = self.lowerings[batch.wanted]
        is_possible = self.ceiling > Rung.EAGER and batch.rows and z.is_cpu and z.dtype == torch.float64
        return lowering.program if is_possible and lowering.serves(inputs) else None

    def climb(self, batch: Batch, rung: Rung, inputs: Sequence[Tensor]) -> None:
        """As far as works."""
        climb = self.of(batch)
        while climb.rung < min(rung, self.ceiling):
            try:
                with going_at(Pace.WAITING):
                    climb.step_up(inputs)
                self.replacements += climb.rung > Rung.RECORDED
            except Exception as error:  # being unable to speed a function up is no reason to refuse it
                if is_out_of_memory(error):
                    raise
                self.ceiling = climb.rung
                self.obstacle = brief(error)
                if climb.record is None:
                    go_without(inputs[0].device, f"the density cannot be recorded ({self.obstacle[:160]})")

    def recorded(self) -> list[Batch]:
        return [batch for batch, climb in self.climbs.items() if climb.record is not None]

    def forget(self) -> None:
        self.climbs = {}
        self.lowerings = self._no_lowerings()
        self.replacements += 1

    def _no_lowerings(self) -> dict[Wanted, Lowering]:
        return {wanted: Lowering(self.function_for(wanted), wanted) for wanted in Wanted}

"""Moves the gradient of a long run up the rungs, from counts of its work and never from the clock.

The times here are those of an ordinary core. They only weigh one cost against another, so a seed repeats a run.
"""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from torchcal.errors import brief
from torchcal.execution.recording import Function, Record

_SECONDS_TO_RECORD = 1.5
_SECONDS_TO_COMPILE = 12.0
_SECONDS_TO_COMPILE_AN_OPERATION = 0.03
_SAVED_ON_AN_OPERATION = 3.5e-6  # by compiling, in seconds
_SAVED_ON_A_NUMBER = 1.0e-9
_MOST_COMPILED_OPERATIONS = 3000  # past which the compiler's time grows faster than their number
_TOLERANCE = 1e-6  # in float64, relative to the largest entry


class Rung(IntEnum):
    EAGER = 0
    RECORDED = 1
    COMPILED = 2


class Ladder:
    """`fn` takes rows of z and further tensors, and gives the log prior, the log likelihood and the gradient."""

    def __init__(self, fn: Function, overhead: float) -> None:
        self.fn = fn
        self.overhead = overhead
        self.record: Record | None = None
        self.rung = Rung.EAGER
        self.ceiling = Rung.COMPILED
        self.obstacle = ""  # why the ceiling is lower

    def worthwhile(self, calls: float) -> Rung:
        """The next rung, if this many more calls would repay it, or else the present one."""
        if self.record is None:
            return Rung.RECORDED if calls * self.overhead > _SECONDS_TO_RECORD else Rung.EAGER
        operations = self.record.operations
        saving = calls * (operations * _SAVED_ON_AN_OPERATION + self.record.numbers * _SAVED_ON_A_NUMBER)
        cost = _SECONDS_TO_COMPILE + operations * _SECONDS_TO_COMPILE_AN_OPERATION
        return Rung.COMPILED if saving > cost and operations <= _MOST_COMPILED_OPERATIONS else self.rung

    def climb(self, rung: Rung, inputs: Sequence[Tensor]) -> None:
        """As far as works. Each rung is checked against the function, at other rows than it was made at."""
        z, *others = inputs
        while self.rung < min(rung, self.ceiling):
            below = self.record and self.record.replay
            try:
                if self.record is None:
                    self.record = Record(self.fn, [z.roll(1, 0).lerp(z, 0.25), *others])
                else:
                    self.record.compile(inputs)
                if not self.agrees(inputs):
                    raise ArithmeticError("it gave other values than the function")
                self.rung = Rung(self.rung + 1)
            except Exception as error:  # being unable to speed a function up is no reason to refuse it
                self.ceiling = self.rung
                self.obstacle = brief(error)
                if self.record is not None and below is not None:
                    self.record.replay = below
                else:
                    self.record = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.record is not None:
            try:
                return self.record(*inputs)
            except (RuntimeError, IndexError):  # a record also evaluates the rows that the function would leave out
                pass
        return self.fn(*inputs)

    def agrees(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the record gives what the function does, in the rows where that is finite."""
        *found_parts, found_gradient = self(*inputs)
        *parts, gradient = self.fn(*inputs)
        found = torch.add(*found_parts)
        expected = torch.add(*parts)
        is_finite = expected.isfinite()
        tolerance = _TOLERANCE if expected.dtype == torch.float64 else _TOLERANCE**0.5
        found_gradient, gradient = (rows[is_finite].nan_to_num(0, 0, 0) for rows in (found_gradient, gradient))
        return (
            torch.equal(found.isfinite(), is_finite)
            and torch.allclose(found[is_finite], expected[is_finite], tolerance / 100, 100 * tolerance)
            and bool(((found_gradient - gradient).norm(dim=1) <= 100 * tolerance * gradient.norm(dim=1)).all())
        )

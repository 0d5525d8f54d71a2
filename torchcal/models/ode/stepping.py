"""The program of a whole solve.

    start
    while running:
        if at a switch or a dose: cross it
        if at a reading's time:   write the outputs
        choose a step that ends by the next of those, and hides no pulse
        try it, and keep it if it was accurate and passed no watched switch

Steps land on the times of the readings, so there is no interpolant. The derivatives of the solve are those of this
program, with its times held fixed; `events` accounts for a switch that moves, and `switches`
defines the words for them.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torchcal.models.ode.accuracy import Accuracy
from torchcal.models.ode.events import Events
from torchcal.models.ode.guards import first_crossing
from torchcal.models.ode.methods import EIGHTH_ORDER, FIFTH_ORDER, STIFF, Method
from torchcal.models.ode.system import TIME, System
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
    Operand,
    any_of,
    clamp,
    detach,
    equal,
    exp,
    hoist,
    is_finite,
    log,
    maximum,
    minimum,
    read,
    variable,
    variables,
    where,
)
from torchcal.sequential.intervals import is_rough_between
from torchcal.sequential.program import Block, Branch, Program, Stream, Write, loop
from torchcal.sequential.routine import NO_SOLUTION, TRY_NEXT_METHOD


class Setting(IntEnum):
    """The first entries of a subject's series. Its constants follow, and then the times of its readings."""

    RTOL = 0
    ATOL = 1
    FLOOR = 2
    MAX_STEPS = 3
    READINGS = 4


class Failure(IntEnum):
    """A row's status, after those that every routine has."""

    OUT_OF_STEPS = TRY_NEXT_METHOD + 1
    UNDERFLOW = TRY_NEXT_METHOD + 2
    CHATTER = TRY_NEXT_METHOD + 3
    UNSETTLED = TRY_NEXT_METHOD + 4
    SINGULAR = TRY_NEXT_METHOD + 5


_FEWEST_STEPS = 16
_FEW_READINGS = 100
_FEW_STATES = 20  # with more, a long step takes long to write out
_FIRST_CHANGE = 0.05  # of the state, in the first step
_FIRST_STEP_AT_REST = 1e-4  # of the span, where the state or its slope is zero
_SAFETY = 0.9
_MOST_SHRINKING = 0.2
_MOST_GROWTH = 8.0
_SHORTEST_STEP = 2.0**-70  # of the time. A transient may be followed by steps that are too short to move the clock
_NARROWEST_PULSE = 2.0**-40  # of the span
_ERROR_OF_A_SKIP = 40.0  # which about halves the step
_OVERFLOWING = 1e150  # a state whose square is about to be infinite
_RUNNING_OFF = 1e10  # d log y / d log t, which only a pole reaches
_LOCATION = 0.01  # of rtol × the step: how closely a watched switch is found
_MOST_SWITCHES_IN_A_ROW = 50
_STIFF_STEPS = 15  # at the limit of stability, before a row counts as stiff
_FORGIVEN = 0.2  # of such a step, for each that is not
_WORTH_CHANGING = 400  # explicit steps still to go. Fewer cost less than starting again


class Attempt(NamedTuple):
    """One way to solve. A row that it cannot finish may be handed on to the next."""

    is_stiff: bool
    slides: bool = False  # whether a state may slide along a switch. If not, one that tries to is handed on
    hands_on_stiff_rows: bool = False


class _Trial(NamedTuple):
    """The variables that hold what a step found."""

    end: list[Expr]
    error: Expr
    is_stiff: Expr
    share: Expr  # of the step, before a watched switch
    is_dip: Expr


class Stepper:
    """Builds the program. Its attributes are the program's variables.

    Args:
        system: In terms of reads from the streams.
        times_from: The place of the first reading's time in the series.
        readings: The most that a subject has.
        order: That of the derivative for which the program is meant.
    """

    def __init__(self, system: System, times_from: int, readings: int, attempt: Attempt, order: int) -> None:
        self.attempt = attempt
        self.order = order
        self.times_from = times_from
        self.y = system.state
        roots, self.constants = hoist(system.roots(), [TIME, *self.y])
        self.system = system.with_roots(roots)

        self.settings = {setting: variable(setting.name) for setting in Setting}
        self.span = variable("span")
        self.t = variable("t")
        self.h = variable("h")
        self.ideal = variable("the step that the error allows")
        self.limit = variable("the step to a watched switch")
        self.steps = variable("steps")
        self.stiff_steps = variable("stiff steps")
        self.switches_in_a_row = variable("switches in a row")
        self.reading = variable("the number of the next reading")
        self.reading_time = variable("its time")
        self.running = variable("running")
        self.status = variable("status")
        self.was_rejected = variable("was rejected")
        rtol, atol, floor = (self.settings[setting] for setting in (Setting.RTOL, Setting.ATOL, Setting.FLOOR))
        self.events = Events(self.system, self.constants, order, attempt.slides, self.t, self.span, rtol)
        self.field = self.events.field
        self.method = STIFF if attempt.is_stiff else self.explicit_method(readings)
        self.accuracy = Accuracy(self.y, rtol, atol, floor, self.span, self.method.stiff_product)

    def explicit_method(self, readings: int) -> Method:
        """The higher order takes a quarter as many steps at twice the cost, where nothing else keeps them short."""
        has_table = any(switch.live.op == "search" for switch in self.events.switches.all)
        is_cut_up = readings > _FEW_READINGS or has_table or bool(self.events.guards)
        return FIFTH_ORDER if is_cut_up or len(self.y) > _FEW_STATES else EIGHTH_ORDER

    def program(self) -> Program:
        step = [*self.choosing(), *self.stepping()]
        return [
            *self.starting(),
            loop(self.running, [*self.crossing(), *self.writing(), Branch(self.running, step)]),
            Block({}, [Write(Stream.STATUS, ZERO, self.status)]),
        ]

    def ending(self, condition: Expr, status: Expr | int) -> Block:
        return Block({self.running: ZERO, self.status: ZERO + status}).only_if(self.running & condition)

    def starting(self) -> Program:
        system = self.system
        count = self.settings[Setting.READINGS]
        slope = self.field(self.t, self.y)
        size, speed = (maximum(*map(abs, vector)) for vector in (self.y, slope))
        is_outside = any_of((dose.time < system.t0) | (dose.duration < 0) for dose in system.doses)
        quantities = [*system.initial, *(x for dose in system.doses for x in dose[1:])]
        return [
            Block(self.constants | {name: read(Stream.SERIES, setting) for setting, name in self.settings.items()}),
            Block(
                dict(zip(self.y, system.initial, strict=True))
                | {self.span: read(Stream.SERIES, self.times_from + count - 1)}
                | {self.reading_time: read(Stream.SERIES, self.times_from), self.running: ONE, self.limit: INFINITY}
            ),
            self.ending(is_outside | ~is_finite(maximum(*map(abs, quantities))), NO_SOLUTION),
            *self.events.starting(),
            Block({self.ideal: where(size / speed > 0, _FIRST_CHANGE * size / speed, _FIRST_STEP_AT_REST * self.span)}),
        ]

    def crossing(self) -> Program:
        events = self.events
        singular = [self.ending(events.is_singular, Failure.SINGULAR)] if events.may_be_singular else []
        return [*events.crossing(self.running), *singular]

    def writing(self) -> Program:
        outputs = self.system.outputs
        arrives = variable("arrives")
        following = self.reading + 1
        write = Block(
            {
                self.reading: following,
                self.reading_time: read(Stream.SERIES, self.times_from + following),
                self.running: following < self.settings[Setting.READINGS],
            },
            [Write(Stream.RESULT, self.reading * len(outputs) + i, output) for i, output in enumerate(outputs)],
        )
        return [
            Block({arrives: self.running & (self.t >= self.reading_time)}),
            Branch(arrives, [write.only_if(arrives)]),
        ]

    def is_long(self) -> Expr:
        """Whether the step may still be shortened for the sake of a pulse."""
        return self.h > _NARROWEST_PULSE * self.span + 4 * self.events.resolution(self.t)

    def choosing(self) -> Program:
        wanted = minimum(self.ideal, self.span / _FEWEST_STEPS, self.limit)
        distance = self.events.landing(self.reading_time) - self.t
        # Two equal steps are better than a full one and a sliver.
        even = where((distance < 2 * wanted) & ~is_finite(self.limit), distance / 2, wanted)
        chosen = Block({self.h: detach(where(distance <= wanted, distance, even))})
        hides = self.events.hides_something(self.h)
        if hides is ZERO:
            return [chosen]
        shrinks = variable("shrinks")
        halving = [
            Block({shrinks: self.running & self.is_long() & hides}),
            Block({self.h: self.h / 2}).only_if(shrinks),
        ]
        return [chosen, Block({shrinks: ONE}), loop(shrinks, halving)]

    def stepping(self) -> Program:
        """The trial is a block of its own, so that the way back repeats the step but not the judgement of it."""
        step = self.method.step(self.field, self.t, self.h)
        judgement = self.accuracy.judge(step, self.h, self.field(self.t, self.y), with_tangent=self.order > 0)
        # A pulse in a state, such as a clock, shows only once the step has said where that state goes.
        ends = {TIME: (self.t, self.t + self.h)} | {y: (y, end) for y, end in zip(self.y, step.end, strict=True)}
        skips = self.is_long() & is_rough_between(self.events.switches.slope, ends, self.y)
        error = where(skips, maximum(judgement.error, _ERROR_OF_A_SKIP), judgement.error)
        crossing = first_crossing(self.events.guards_over(self.h, step.end))

        trial = _Trial(variables("end", len(self.y)), *map(variable, _Trial._fields[1:]))
        found = dict(zip([*trial.end, *trial[1:]], [*step.end, error, judgement.is_stiff, *crossing], strict=True))
        scales = Block(judgement.scales).only_if(self.running & (error <= 1))
        return [Block(found | dict(scales.assignments)), *self.deciding(trial), *self.giving_up()]

    def deciding(self, trial: _Trial) -> Program:
        """Keeps the step or not, and sizes the next."""
        events = self.events
        t = self.t
        h = self.h
        accepted = variable("accepted")
        is_accurate = trial.error <= 1
        landing = events.landing(self.reading_time)
        lands = h >= landing - t
        advance = dict(zip(self.y, trial.end, strict=True)) | {t: detach(where(lands, landing, t + h))}
        advance[self.stiff_steps] = maximum(self.stiff_steps + where(trial.is_stiff, 1, -_FORGIVEN), 0)

        factor = clamp(_SAFETY * exp(-log(trial.error) / self.method.error_order), _MOST_SHRINKING, _MOST_GROWTH)
        factor = where(trial.error < INFINITY, where(self.was_rejected, minimum(factor, 1), factor), _MOST_SHRINKING)
        # A step that was cut short says little against a longer one.
        ideal = where(is_accurate & (factor >= 1) & (h < self.ideal), maximum(self.ideal, h * factor), h * factor)
        is_free = accepted & (t >= self.reading_time)
        control = {self.ideal: ideal, self.was_rejected: ~is_accurate, self.steps: self.steps + ~is_free}

        overshoots = ZERO
        if events.guards:
            location = _LOCATION * self.settings[Setting.RTOL] * minimum(self.ideal, self.span / _FEWEST_STEPS)
            location += events.resolution(t)
            passes = is_finite(trial.share) & ~trial.is_dip
            overshoots = ((1 - trial.share) * h > location) & (h > location) & ~events.thawed
            advance[events.has_switched] = passes | events.thawed
            advance[self.switches_in_a_row] = where(h > self.ideal / 100, 0, self.switches_in_a_row) + passes
            control[self.limit] = where(is_accurate & ~accepted, trial.share * h + location / 2, INFINITY)
            control[events.thawed] = ~accepted & (events.thawed | ~is_finite(trial.error))
        return [
            Block({accepted: self.running & is_accurate & ~overshoots}),
            Block(advance).only_if(accepted),
            Block(control),
        ]

    def giving_up(self) -> Sequence[Block | Branch]:
        steps_left = self.settings[Setting.MAX_STEPS] - self.steps
        underflows = ~(self.ideal > _SHORTEST_STEP * maximum(self.t, _SHORTEST_STEP * self.span))
        chatters = self.switches_in_a_row > _MOST_SWITCHES_IN_A_ROW if self.events.guards else ZERO
        is_stiff = ZERO
        if self.attempt.hands_on_stiff_rows:
            is_far = self.span - self.t > self.ideal * minimum(_WORTH_CHANGING, steps_left / 2)
            is_stiff = (self.stiff_steps >= _STIFF_STEPS) & is_far
        # There is no solution if a state runs off to infinity, or the very first slope is undefined.
        # One that comes to the edge of a root's domain may well go on, so that is a failure.
        slope = self.field(self.t, self.y)
        runs_off = any_of(
            (abs(y) >= scale) & (y * rate * self.t > _RUNNING_OFF * y * y)
            for y, rate, scale in zip(self.y, slope, self.accuracy.scales, strict=True)
        )
        is_undefined = ~is_finite(maximum(*map(abs, slope)))
        has_no_solution = runs_off | (is_undefined & (equal(self.t, 0) | (maximum(*map(abs, self.y)) > _OVERFLOWING)))
        status: Operand = where(underflows, Failure.UNDERFLOW, Failure.OUT_OF_STEPS)
        status = TRY_NEXT_METHOD if self.attempt.hands_on_stiff_rows else status
        status = where(chatters, Failure.CHATTER if self.attempt.slides else TRY_NEXT_METHOD, status)
        fails = variable("fails")
        return [
            Block({fails: self.running & (underflows | (steps_left <= 0) | chatters | is_stiff)}),
            Branch(fails, [self.ending(fails, where(underflows & has_no_solution, NO_SOLUTION, status))]),
        ]

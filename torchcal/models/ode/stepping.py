"""The program of a whole solve.

    start
    while running:
        if at a switch or a dose: cross it
        if at a reading's time:   write the outputs
        choose a step that ends by the next of those, and hides no pulse
        try it, and keep it if it was accurate and passed no watched switch

Steps land on the times of the readings, so there is no interpolant. The derivatives of the solve are those of this
program, with its times held fixed; a switch that moves is accounted for where it is crossed. `switches` defines
the words for them.
"""

from collections.abc import Sequence
from enum import IntEnum

from torchcal.models.ode.accuracy import Accuracy, Guard, first_crossing
from torchcal.models.ode.methods import Field, Method, Vector
from torchcal.models.ode.switches import Switches, resolution
from torchcal.models.ode.system import TIME, System
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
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
    product,
    read,
    substitute,
    variable,
    variables,
    where,
)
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


_FEWEST_STEPS = 16
_SAFETY = 0.9
_MOST_SHRINKING = 0.2
_MOST_GROWTH = 8.0
_SHORTEST_STEP = 2.0**-70  # of the time. A transient may be followed by steps that are too short to move the clock
_NARROWEST_PULSE = 2.0**-40  # of the span
_LOCATION = 0.01  # of rtol × the step: how closely a watched switch is found
_MOST_SWITCHES_IN_A_ROW = 1000
_STIFF_STEPS = 15  # at the limit of stability, before a row counts as stiff
_WORTH_CHANGING = 400  # explicit steps still to go. Fewer cost less than starting again


class Stepper:
    """Builds the program. Its attributes are the program's variables.

    Args:
        system: In terms of reads from the streams.
        times_from: The place of the first reading's time in the series.
        may_change_method: Whether a row that is stiff is handed on.
        order: That of the derivative for which the program is meant.
    """

    def __init__(self, system: System, times_from: int, method: Method, may_change_method: bool, order: int) -> None:
        self.method = method
        self.may_change_method = may_change_method
        self.order = order
        self.times_from = times_from
        self.y = system.state
        roots, self.constants = hoist(system.roots(), [TIME, *self.y])
        self.system = system.with_roots(roots)
        self.switches = Switches(self.system)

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
        self.stop = variable("the time of the next scheduled switch")
        self.running = variable("running")
        self.status = variable("status")
        self.has_switched = variable("whether the last step ended on a watched switch")
        self.was_rejected = variable("was rejected")
        self.thawed = variable("thawed")
        rtol, atol, floor = (self.settings[setting] for setting in (Setting.RTOL, Setting.ATOL, Setting.FLOOR))
        self.accuracy = Accuracy(self.y, rtol, atol, floor, self.span)

        # What changes only at a switch is computed there, so that a step costs the same however many doses there are.
        guards = [guard for switch in self.switches.watched for guard in switch.guards]
        modes = self.switches.live_modes(self.thawed)
        thawing = substitute(self.switches.slope, modes)
        parts, self.held = hoist([*thawing, *guards], [TIME, *self.y, self.thawed])
        self.field = Field(parts[: len(self.y)], self.y, self.inside)
        self.guards = parts[len(self.y) :]

    def program(self) -> Program:
        step = [*self.choosing(), *self.stepping()]
        return [
            *self.starting(),
            loop(self.running, [*self.crossing(), *self.writing(), Branch(self.running, step)]),
            Block({}, [Write(Stream.STATUS, ZERO, self.status)]),
        ]

    def resolution(self, t: Expr) -> Expr:
        return resolution(t, self.system.t0, self.span)

    def inside(self, t: Expr) -> Expr:
        if not self.switches.scheduled:
            return t
        since = self.switches.since
        return clamp(t, since, maximum(since, minimum(self.stop, 2 * self.span) - self.resolution(since + self.h)))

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
            # The modes start as they are just before t0, so that a switch or a dose at t0 is crossed like any other.
            Block({self.switches.since: -self.resolution(self.t)}),
            *self.settling(),
            Block({self.has_switched: ONE}),
            Block(
                self.accuracy.first_scales(slope)
                | {self.ideal: where(size / speed > 0, 0.05 * size / speed, 1e-4 * self.span)}
            ),
        ]

    def settling(self) -> list[Block]:
        """Sets the modes at the time `since`, and all that follows from them."""
        since = self.switches.since
        modes = self.switches.live_modes()
        stop = maximum(self.switches.next_stop(self.switches.scheduled), since + self.resolution(since))
        return [
            Block(dict(zip(modes, substitute(modes.values(), {TIME: since}), strict=True))),
            Block(self.held | {self.stop: detach(where(equal(stop, stop), stop, INFINITY))}),
        ]

    def crossing(self) -> Program:
        """If a switch came later by δ, the state would follow the old slope for δ more, and the new one for δ less.

        δ is zero, but its derivative is that of the switch's time.
        """
        switches = self.switches
        if not switches.all:
            return []
        is_due = self.stop <= self.t + self.resolution(self.t)
        now = where(is_due, maximum(self.stop, self.t), self.t)
        since = maximum(now + self.resolution(now), switches.since)
        delay = variable("delay")
        jumped = self.flowed(self.t, delay)
        for bolus in switches.boluses:
            is_new = substitute([bolus.is_given], {switches.since: since})[0] - bolus.is_given
            jumped[bolus.state] += product(is_new, bolus.amount)
        crosses = variable("crosses")
        body = [
            Block({delay: self.delay(since) if self.order else ZERO}),
            Block(dict(zip(self.y, jumped, strict=True)) | {switches.since: since, self.has_switched: ZERO}),
            *self.settling(),
            Block(dict(zip(self.y, self.flowed(self.t + delay, -delay), strict=True))),
        ]
        return [
            Block({crosses: self.running & (is_due | self.has_switched)}),
            Branch(crosses, [block.only_if(crosses) for block in body]),
        ]

    def flowed(self, t: Expr, delay: Expr) -> list[Expr]:
        """The state after a time of zero, with the derivatives that are wanted."""
        if self.order == 0:
            return list(self.y)
        if self.order == 1:
            return [
                y + product(detach(rate), delay) for y, rate in zip(self.y, self.field(self.t, self.y), strict=True)
            ]
        field = self.field._replace(inside=lambda time: self.inside(self.t) + (time - self.t))
        terms = zip(self.y, field(t, self.y), field.at(field.rates(field.slope), t, self.y), strict=True)
        return [y + product(rate, delay) + product(detach(bend), delay * delay / 2) for y, rate, bend in terms]

    def delay(self, since: Expr) -> Expr:
        """δ, of the first switch that changes. Any others that change with it are taken to follow from it."""
        switches = self.switches
        arguments = [switch.argument for switch in switches.all]
        rates = self.field.rates(arguments)
        bends = self.field.rates(rates) if self.order == 2 else [ZERO] * len(rates)
        changes = substitute((~equal(switch.live, switch.mode) for switch in switches.all), {TIME: since})
        now = (substitute(parts, {TIME: self.t}) for parts in (arguments, rates, bends))
        delay = ZERO
        for has_changed, argument, rate, bend in reversed(list(zip(changes, *now, strict=True))):
            first = product(detach(argument) - argument, 1 / (rate if self.order == 2 else detach(rate)))
            second = product(detach(bend / rate), first * first / 2)
            delay = where(has_changed & (abs(rate) > 0) & is_finite(argument), first - second, delay)
        return delay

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

    def landing(self) -> Expr:
        return minimum(self.reading_time, self.stop) if self.switches.scheduled else self.reading_time

    def choosing(self) -> Program:
        wanted = minimum(self.ideal, self.span / _FEWEST_STEPS, self.limit)
        distance = self.landing() - self.t
        # Two equal steps are better than a full one and a sliver.
        even = where((distance < 2 * wanted) & ~is_finite(self.limit), distance / 2, wanted)
        chosen = Block({self.h: detach(where(distance <= wanted, distance, even))})
        switches = self.switches
        hides = switches.hides_something(switches.slope, switches.watched, self.t, self.t + self.h)
        if hides is ZERO:
            return [chosen]
        definitions = {value: name for name, value in self.held.items()}
        is_long = self.h > _NARROWEST_PULSE * self.span + 4 * self.resolution(self.t)
        shrinks = variable("shrinks")
        halving = [
            Block({shrinks: self.running & is_long & substitute([hides], definitions)[0]}),
            Block({self.h: self.h / 2}).only_if(shrinks),
        ]
        return [chosen, Block({shrinks: ONE}), loop(shrinks, halving)]

    def stepping(self) -> Program:
        t = self.t
        h = self.h
        step = self.method.step(self.field, t, h)
        judgement = self.accuracy.judge(step, h, with_tangent=self.order > 0)
        # The trial is a block of its own, so that the way back repeats the step but not the judgement of it.
        end = variables("end", len(self.y))
        error = variable("error")
        is_stiff = variable("is stiff")
        share = variable("the share of the step before a watched switch")
        is_dip = variable("is a dip")
        accepted = variable("accepted")
        is_accurate = error <= 1
        guarded = first_crossing(self.guards_over(step.end))
        trial = dict(zip(end, step.end, strict=True)) | {error: judgement.error, is_stiff: judgement.is_stiff}
        trial |= dict(zip((share, is_dip), guarded, strict=True))
        trial |= {name: where(self.running & (judgement.error <= 1), x, name) for name, x in judgement.scales.items()}

        passes = overshoots = ZERO
        location = _LOCATION * self.settings[Setting.RTOL] * minimum(self.ideal, self.span / _FEWEST_STEPS)
        location += self.resolution(t)
        if self.guards:
            passes = is_finite(share) & ~is_dip
            overshoots = is_finite(share) & ((1 - share) * h > location) & (h > location) & ~self.thawed
        lands = h >= self.landing() - t
        advance = dict(zip(self.y, end, strict=True)) | {t: detach(where(lands, self.landing(), t + h))}
        advance[self.stiff_steps] = maximum(self.stiff_steps + where(is_stiff, 1, -0.2), 0)
        advance[self.has_switched] = passes | self.thawed if self.guards else ZERO
        advance[self.switches_in_a_row] = where(h > self.ideal / 100, 0, self.switches_in_a_row) + passes

        factor = clamp(_SAFETY * exp(-log(error) / self.method.error_order), _MOST_SHRINKING, _MOST_GROWTH)
        factor = where(error < INFINITY, where(self.was_rejected, minimum(factor, 1), factor), _MOST_SHRINKING)
        # A step that was cut short says little against a longer one.
        ideal = where(is_accurate & (factor >= 1) & (h < self.ideal), maximum(self.ideal, h * factor), h * factor)
        control = {self.ideal: ideal, self.was_rejected: ~is_accurate, self.steps: self.steps + ~(accepted & lands)}
        if self.guards:
            control[self.limit] = where(is_accurate & overshoots, share * h + location / 2, INFINITY)
            control[self.thawed] = ~accepted & (self.thawed | ~is_finite(error))
        return [
            Block(trial),
            Block({accepted: self.running & is_accurate & ~overshoots}),
            Block(advance).only_if(accepted),
            Block(control),
            *self.giving_up(),
        ]

    def guards_over(self, end: Vector) -> list[Guard]:
        if not self.guards:
            return []
        rates = [self.h * rate for rate in self.field.rates(self.guards)]
        ends = (self.t, self.y), (self.t + self.h, end)
        return list(map(Guard, *(self.field.at(parts, *at) for parts in (self.guards, rates) for at in ends)))

    def giving_up(self) -> Sequence[Block | Branch]:
        steps_left = self.settings[Setting.MAX_STEPS] - self.steps
        underflows = ~(self.ideal > _SHORTEST_STEP * maximum(self.t, _SHORTEST_STEP * self.span))
        chatters = self.switches_in_a_row > _MOST_SWITCHES_IN_A_ROW if self.guards else ZERO
        is_stiff = ZERO
        if self.may_change_method:
            is_far = self.span - self.t > self.ideal * minimum(_WORTH_CHANGING, steps_left / 2)
            is_stiff = (self.stiff_steps >= _STIFF_STEPS) & is_far
        # The steps vanish where the slope is undefined, or where a state runs off beyond any size that it has had.
        slope = self.field(self.t, self.y)
        runs_off = any_of(
            (abs(y) >= scale) & (y * rate * self.t > 1e10 * y * y)
            for y, rate, scale in zip(self.y, slope, self.accuracy.scales, strict=True)
        )
        has_no_solution = runs_off | ~is_finite(maximum(*map(abs, slope)))
        status = where(underflows, Failure.UNDERFLOW, Failure.OUT_OF_STEPS)
        status = where(chatters, Failure.CHATTER, TRY_NEXT_METHOD if self.may_change_method else status)
        fails = variable("fails")
        return [
            Block({fails: self.running & (underflows | (steps_left <= 0) | chatters | is_stiff)}),
            Branch(fails, [self.ending(fails, where(underflows & has_no_solution, NO_SOLUTION, status))]),
        ]

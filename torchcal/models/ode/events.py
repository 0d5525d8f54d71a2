"""The part of a solve's program that keeps the modes, and crosses switches and doses. `switches` has the words.

If a switch came later by δ, the state would follow the old slope for δ more, and the new one for δ less. A crossing
does just that, with a δ that is zero but has the derivative of the switch's time. So the gradient passes through it.
"""

from collections.abc import Mapping, Sequence

from torchcal.models.ode.guards import Guard
from torchcal.models.ode.methods import Field, Vector
from torchcal.models.ode.sliding import allow_sliding
from torchcal.models.ode.switches import Switch, Switches, resolution
from torchcal.models.ode.system import TIME, System
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
    any_of,
    clamp,
    depending,
    detach,
    equal,
    hoist,
    is_finite,
    maximum,
    minimum,
    ordered,
    product,
    substitute,
    tangent,
    variable,
    where,
)
from torchcal.sequential.program import Block, Branch, Program

# A slope is singular at a stop if it has fallen by this factor at 1000 times the distance.
_SINGULAR_FALL = 1.5
_LOST_TO_SINGULARITY = 100  # times rtol: the share of a state that may come closer to the stop than time can resolve


class Events:
    """Its `field` is the slope between two stops.

    Args:
        constants: The definitions of the system's variables.
        order: That of the derivative for which the program is meant.
        slides: Whether a state may slide along a switch.
        t, span, rtol: The program's variables.
    """

    def __init__(
        self, system: System, constants: Mapping[Expr, Expr], order: int, slides: bool, t: Expr, span: Expr, rtol: Expr
    ) -> None:
        self.order = order
        self.t = t
        self.span = span
        self.rtol = rtol
        self.y = system.state
        self.switches = switches = Switches(system, constants if order else None, slides)
        self.sliders = allow_sliding(switches) if slides else []
        self.stop = variable("the time of the next scheduled switch")
        self.has_switched = variable("whether the last step ended on a watched switch")
        self.thawed = variable("thawed")
        self.is_singular = variable("whether the slope is too steep just after the last stop")

        # What changes only at a switch is computed there, so that a step costs the same however many doses there are.
        guards = [guard for switch in switches.watched for guard in switch.guards]
        thawing = substitute(switches.slope, switches.live_modes(self.thawed))
        parts, self.held = hoist([*thawing, *guards], [TIME, *self.y, self.thawed])
        self.field = Field(parts[: len(self.y)], self.y, self.inside)
        self.guards = parts[len(self.y) :]
        timed = depending(switches.slope, [TIME])
        self.may_be_singular = any(
            (x.op == "div" and x.args[1] in timed) or (x.op in ("pow", "log") and x.args[0] in timed)
            for x in ordered(switches.slope)
        )

    def resolution(self, t: Expr) -> Expr:
        return resolution(t, self.switches.t0, self.span)

    def inside(self, t: Expr) -> Expr:
        """Keeps a time off the stops on either side."""
        since = self.switches.since
        if not self.switches.scheduled:
            return maximum(t, since) if self.may_be_singular else t
        until = minimum(self.stop, 2 * self.span)
        return clamp(t, since, maximum(since, until - self.resolution(until)))

    def landing(self, reading_time: Expr) -> Expr:
        return minimum(reading_time, self.stop) if self.switches.scheduled else reading_time

    def starting(self) -> Program:
        """The modes start as they are just before t0, so that a switch or a dose at t0 is crossed like any other."""
        clocks = [self.switches.since, *self.switches.clocks.values()]
        return [Block(dict.fromkeys(clocks, -self.resolution(ZERO)) | {self.has_switched: ONE}), *self.settling()]

    def settling(self) -> list[Block]:
        """Sets the watched modes at the time `since`, and all that follows from the modes."""
        since = self.switches.since
        modes = self.switches.live_modes()
        stop = maximum(self.switches.next_stop(self.switches.scheduled), since + self.resolution(since))
        return [
            Block(dict(zip(modes, substitute(modes.values(), {TIME: since}), strict=True))),
            Block(self.held | {self.stop: detach(where(equal(stop, stop), stop, INFINITY))}),
        ]

    def crossing(self, running: Expr) -> Program:
        switches = self.switches
        if not switches.all and not self.may_be_singular:
            return []
        crosses = variable("crosses")
        after = variable("a time just after the stop")
        is_due = self.stop <= self.t + self.resolution(self.t)
        now = where(is_due, maximum(self.stop, self.t), self.t)
        times = {after: maximum(now + self.resolution(now), switches.since), self.has_switched: ZERO}
        body = [
            Block(times | {clock: maximum(now - self.resolution(now), clock) for clock in switches.clocks.values()})
        ]
        clocks = list(switches.clocks.values()) or [switches.since]
        for clock in clocks:
            own = [s for s in switches.all if s.clock is clock or (s.clock is None and clock is clocks[0])]
            body += self.passing(own, clock, after)
        return [
            Block({crosses: running & (is_due | self.has_switched)}),
            Branch(crosses, [block.only_if(crosses) for block in body]),
        ]

    def passing(self, own: Sequence[Switch], clock: Expr, after: Expr) -> list[Block]:
        """Moves one clock past the stop, and with it the switches that are its `own`."""
        delay = variable("delay")
        jumped = self.flowed(self.t, delay)
        for bolus in self.switches.boluses:
            if (is_given := substitute([bolus.is_given], {clock: after})[0]) is not bolus.is_given:
                jumped[bolus.state] += product(is_given - bolus.is_given, bolus.amount)
        noting, kicking, sliding = self.sliding()
        modes, consequences = self.settling()
        return [
            Block({delay: self.delay(own, after) if self.order else ZERO} | noting),
            Block(dict(zip(self.y, jumped, strict=True)) | {clock: after, self.switches.since: after}),
            Block(kicking),
            modes,
            Block(sliding),
            consequences,
            Block(dict(zip(self.y, self.flowed(self.t + delay, -delay), strict=True))),
            Block({self.is_singular: self.is_singular | self.is_too_steep(delay)}),
        ]

    def sliding(self) -> tuple[dict[Expr, Expr], ...]:
        """The assignments before a jump, after it, and after the modes have followed.

        A state is on a switch if it was sliding or has just crossed it, unless the jump has parted the two.
        """
        noting: dict[Expr, Expr] = {}
        kicking = {}
        sliding: dict[Expr, Expr] = {}
        for slider in self.sliders:
            old_mode, old_distance = map(variable, ("old mode", "old distance"))
            (distance,) = substitute([slider.distance], {TIME: self.t})
            is_unmoved = equal(distance, old_distance)
            noting |= {old_mode: slider.mode, old_distance: distance}
            kicking[slider.slides] = slider.slides & is_unmoved
            settled = slider.settled(slider.slides | (is_unmoved & ~equal(slider.mode, old_mode)))
            sliding |= dict(zip(settled, substitute(settled.values(), {TIME: self.switches.since}), strict=True))
        return noting, kicking, sliding

    def flowed(self, t: Expr, delay: Expr) -> list[Expr]:
        """The state after a time of zero, with the derivatives that are wanted."""
        if self.order == 0:
            return list(self.y)
        if self.order == 1:
            slope = self.field(self.t, self.y)
            return [y + product(detach(rate), delay) for y, rate in zip(self.y, slope, strict=True)]
        field = self.field._replace(inside=lambda time: self.inside(self.t) + (time - self.t))
        terms = zip(self.y, field(t, self.y), field.at(field.rates(field.slope), t, self.y), strict=True)
        return [y + product(rate, delay) + product(detach(bend), delay * delay / 2) for y, rate, bend in terms]

    def delay(self, switches: Sequence[Switch], after: Expr) -> Expr:
        """δ, of the first of these that changes. Any others that change with it are taken to follow from it."""
        arguments = [switch.argument for switch in switches]
        rates = self.field.rates(arguments)
        bends = self.field.rates(rates) if self.order == 2 else [ZERO] * len(rates)
        changes = substitute((~equal(switch.live, switch.mode) for switch in switches), {TIME: after})
        now = (substitute(parts, {TIME: self.t}) for parts in (arguments, rates, bends))
        delay = ZERO
        for has_changed, argument, rate, bend in reversed(list(zip(changes, *now, strict=True))):
            first = product(detach(argument) - argument, 1 / (rate if self.order == 2 else detach(rate)))
            second = product(detach(bend / rate), first * first / 2)
            delay = where(has_changed & (abs(rate) > 0) & is_finite(argument), first - second, delay)
        return delay

    def is_too_steep(self, delay: Expr) -> Expr:
        """A slope such as t^(−1/2) is followed from just after its pole. That fails for 1/t, or if the pole moves."""
        if not self.may_be_singular:
            return ZERO
        since = self.switches.since
        gap = self.resolution(since)
        stretch = self.span / 1000
        slopes = ([abs(x) for x in self.field(since + offset, self.y)] for offset in (0, 1000 * gap, stretch))
        moves = abs(tangent(delay)) > 0 if self.order else ZERO
        return any_of(
            (first > _SINGULAR_FALL * near)
            & (moves | (first * gap > _LOST_TO_SINGULARITY * self.rtol * (abs(y) + far * stretch)))
            for y, first, near, far in zip(self.y, *slopes, strict=True)
        )

    def hides_something(self, h: Expr) -> Expr:
        switches = self.switches
        hides = switches.hides_something(switches.slope, switches.watched, self.t, self.t + h)
        return substitute([hides], {value: name for name, value in self.held.items()})[0]

    def guards_over(self, h: Expr, end: Vector) -> list[Guard]:
        rates = [h * rate for rate in self.field.rates(self.guards)]
        ends = (self.t, self.y), (self.t + h, end)
        return list(map(Guard, *(self.field.at(parts, *at) for parts in (self.guards, rates) for at in ends)))

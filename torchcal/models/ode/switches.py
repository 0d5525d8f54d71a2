"""Where a right-hand side is not smooth, and so where steps must stop.

The words that the solver uses:

    switch      a comparison, a `floor` or a search in a table, whose argument moves with t or the state
    mode        a switch's value. It is frozen during a step, so that every step sees a smooth function
    guard       a smooth function that is not negative for as long as a mode holds
    scheduled   a switch that is linear in t. The time of its next change has a formula, and its mode is its value at
                the time `since`, which is just after the last stop
    clock       a variable that stands for `since` in some scheduled modes. For a gradient, switches that move with
                different parameters have different clocks, so that those which fall together can be crossed in turn
    watched     any other switch. Its mode is a variable, and its guards are checked after each step
    thawed      a step in which watched switches take their live values. One is tried where a frozen branch has turned
                out to be undefined past its switch, as √y is past y > 0
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchcal.models.ode.inputs import SHORTEST_INFUSION
from torchcal.models.ode.system import TIME, System
from torchcal.sequential.derivatives import tangents
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
    any_of,
    apply,
    depending,
    depends,
    maximum,
    minimum,
    ordered,
    rebuilt,
    substitute,
    total,
    variable,
    where,
)
from torchcal.sequential.intervals import Bounds, bounds, is_rough
from torchcal.sequential.program import Stream

_JUMPS = {"less", "less_equal", "floor", "search"}
_KINKS = {"abs", "min", "max"}
_MOST_KINKS = 32
_MOST_CLOCKS = 12
_ROUNDING = 2.0**-51


class Switch(NamedTuple):
    live: Expr  # its value now, with the switches inside it frozen
    mode: Expr
    clock: Expr | None  # None if it is watched
    is_kink: bool  # whether the function is continuous across it

    @property
    def argument(self) -> Expr:
        """It changes where this passes certain constants."""
        a, *others = self.live.args
        return others[0] - a if self.live.op.startswith("less") else a

    @property
    def guards(self) -> list[Expr]:
        x = self.argument
        if self.live.op == "floor":
            return [x - self.mode, self.mode + 1 - x]
        if self.live.op == "search":
            _, start, length = self.live.args
            below, above = (apply("lookup", start + self.mode + offset) for offset in (-1, 0))
            return [x - where(self.mode > 0, below, -INFINITY), where(self.mode < length, above, INFINITY) - x]
        return [where(self.mode, 1, -1) * x]


class Bolus(NamedTuple):
    state: int
    amount: Expr
    is_given: Expr  # by the time `since`


class Switches:
    """A system with its modes frozen, and its infusions in its slope.

    Args:
        constants: The definitions of the system's variables, if switches are to have `clocks` of their own.
        slides: Whether all comparisons of the same two things are to be one switch, as sliding along it needs.
    """

    def __init__(self, system: System, constants: Mapping[Expr, Expr] | None = None, slides: bool = False) -> None:
        self.slides = slides
        self.constants = constants
        self.clocks: dict[frozenset[Expr], Expr] = {}
        self.state = system.state
        self.t0 = system.t0
        self.since = variable("since")
        self.by_live: dict[Expr, Switch] = {}
        now = TIME + system.t0
        slope = list(system.slope)
        self.boluses = []
        for state, time, full_amount, duration, weight in system.doses:
            amount = weight * full_amount
            is_instant = ONE if duration is ZERO else duration <= SHORTEST_INFUSION * abs(time)
            slope[state] += where((time <= now) & (now < time + duration), where(is_instant, 0, amount / duration), 0)
            self.boluses.append(Bolus(state, where(is_instant, amount, 0), self.frozen(time <= now)))
        for time in system.breakpoints:
            self.frozen(time <= now)
        self.slope = self.all_frozen(slope)
        self.all = list(self.by_live.values())
        self.watched = [switch for switch in self.all if switch.clock is None]
        self.scheduled = [switch for switch in self.all if switch.clock is not None]

    def all_frozen(self, roots: Sequence[Expr]) -> list[Expr]:
        moving = depending(roots, [TIME, *self.state])
        order = ordered(roots)
        deciding = set(ordered(x for x in order if x.op in _JUMPS and x in moving))
        timed = depending(roots, [TIME])
        # A stop at a kink costs a few steps. Too many would come from a state that hovers where it is clamped at zero,
        # and from a network. Those are left to the control of the error.
        kinks = [x for x in order if x.op in _KINKS and x in moving and not self.is_clamp_at_zero(x)]
        stopping = deciding | timed | set(kinks if len(kinks) <= _MOST_KINKS else ())
        new: dict[Expr, Expr] = {}
        for old in order:
            x = new[old] = rebuilt(old, [new[arg] for arg in old.args])
            if old not in moving:
                continue
            if x.op in _JUMPS:
                new[old] = self.frozen(x)
            elif x.op in _KINKS and old in stopping and (old in deciding or not self.is_clamp_at_zero(x)):
                a, b = (x.args[0], -x.args[0]) if x.op == "abs" else x.args
                is_less = self.frozen(a < b, is_kink=True)
                new[old] = where(is_less, a, b) if x.op == "min" else where(is_less, b, a)
        return [new[root] for root in roots]

    def is_clamp_at_zero(self, kink: Expr) -> bool:
        return all(arg is ZERO or arg in self.state for arg in kink.args) and (kink.op == "abs" or ZERO in kink.args)

    def clock_for(self, parts: Sequence[Expr]) -> Expr:
        """That of a scheduled switch with these parts."""
        if self.constants is None:
            return self.since
        sources = ordered(self.constants[x] for x in parts if x in self.constants)
        parameters = frozenset(x for x in sources if x.op == "read" and x.value == Stream.FIXED)
        if parameters not in self.clocks and len(self.clocks) == _MOST_CLOCKS:
            return next(reversed(self.clocks.values()))
        return self.clocks.setdefault(parameters, variable("clock"))

    def frozen(self, live: Expr, is_kink: bool = False) -> Expr:
        if self.slides and live.op.startswith("less") and depends(live, self.state):
            a, b = live.args
            if (b < a) in self.by_live:
                return ~self.frozen(b < a, is_kink)
            live = a < b
        if live in self.by_live:
            known = self.by_live[live]
            self.by_live[live] = known._replace(is_kink=known.is_kink and is_kink)
            return known.mode
        parts = ordered([live])
        if {TIME, *self.state}.isdisjoint(parts):
            return live
        is_watched = (
            not set(self.state).isdisjoint(parts)
            or any(x.op == "opaque" or (x.op == "variable" and x.value == "mode") for x in parts)
            or any(depends(rate, [TIME]) for rate in tangents(live.args, {TIME: ONE}))
        )
        clock = None if is_watched else self.clock_for(parts)
        mode = variable("mode") if clock is None else substitute([live], {TIME: clock})[0]
        self.by_live[live] = Switch(live, mode, clock, is_kink)
        return mode

    def live_modes(self, thawed: Expr = ONE) -> dict[Expr, Expr]:
        """For each watched mode: its value now if `thawed`, and otherwise itself."""
        modes: dict[Expr, Expr] = {}
        for switch in self.watched:
            if switch.mode.op == "variable":
                modes[switch.mode] = where(thawed, substitute([switch.live], modes)[0], switch.mode)
        return modes

    def next_stop(self, switches: Sequence[Switch]) -> Expr:
        """The first time after `since` at which one of these scheduled switches has surely changed."""
        guards = [guard for switch in switches for guard in switch.guards]
        stops = []
        for guard, rate in zip(guards, tangents(guards, {TIME: ONE}), strict=True):
            margin = guard + _ROUNDING * apply("detach", _rounding_scale(guard))
            stops.append(where((rate < 0) & (guard < INFINITY), TIME - margin / rate, INFINITY))
        return substitute([minimum(INFINITY, *stops)], {TIME: self.since})[0]

    def hides_something(self, roots: Sequence[Expr], watched: Sequence[Switch], start: Expr, end: Expr) -> Expr:
        """Whether a pulse of the roots may lie between two times, or a switch in t may change there and change back."""
        guards = [guard for switch in watched for guard in switch.guards if depends(guard, [TIME])]
        rates = tangents(guards, {TIME: ONE})
        over = {TIME: Bounds(start, end)}
        found = bounds([*roots, *guards], over)
        rate_bounds = bounds(rates, over)
        may_return = [
            (found[guard].low < 0) & rate_bounds[rate].has_zero()
            for guard, rate in zip(guards, rates, strict=True)
            if guard in found and rate in rate_bounds
        ]
        return substitute([is_rough(found) | any_of(may_return)], {TIME: start})[0]


def resolution(t: Expr, t0: float, span: Expr) -> Expr:
    """Times that are closer than this are one time: 64 units of the last digit."""
    return 2.0**-46 * (abs(t0) + abs(t)) + 2.0**-70 * maximum(span, 2.0**-200)


def _rounding_scale(x: Expr) -> Expr:
    """What its rounding error is proportional to: its value with no cancellation anywhere."""
    sizes: dict[Expr, Expr] = {}
    for part in ordered([x]):
        if part.op in ("add", "sub", "neg"):
            sizes[part] = total(sizes[arg] for arg in part.args)
        elif part.op == "mul":
            sizes[part] = sizes[part.args[0]] * sizes[part.args[1]]
        elif part.op == "div":
            sizes[part] = sizes[part.args[0]] / abs(part.args[1])
        elif part.op == "where":
            sizes[part] = where(part.args[0], sizes[part.args[1]], sizes[part.args[2]])
        else:
            sizes[part] = abs(part)
    return sizes[x]

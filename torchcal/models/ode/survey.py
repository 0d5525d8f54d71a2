"""Finds where the steps of an outside solver must stop, from what can be seen of a system that cannot be lowered."""

import numpy as np
import torch
from torch import Tensor

from torchcal.models.ode.cohort import Template
from torchcal.models.ode.switches import Switch, Switches, resolution
from torchcal.models.ode.system import TIME, System
from torchcal.sequential.expressions import (
    INFINITY,
    ONE,
    ZERO,
    Expr,
    as_expr,
    depending,
    detach,
    equal,
    maximum,
    minimum,
    ordered,
    substitute,
    variable,
    where,
)
from torchcal.sequential.program import Block, Program, Stream, Write, loop
from torchcal.sequential.routine import Routine

_MOST_STOPS = 5000
_NARROWEST_PULSE = 2.0**-30  # of the span


class Survey:
    """Walks through the parts of the slope that depend on t and the parameters alone."""

    def __init__(self, system: System, span: float) -> None:
        template = Template([System(system.slope, (), t0=system.t0)])
        self.columns = torch.tensor(np.ravel(template.columns), dtype=torch.long)
        self.span = span
        self.switches = switches = Switches(template.system)
        roots = [*switches.slope, *(switch.live for switch in switches.watched)]
        parts = ordered(roots)
        opaque = [x for x in parts if x.op == "opaque"]
        hidden = depending(roots, [*switches.state, *opaque])
        self.watched: list[Switch] = []
        for switch in switches.watched:
            if switch.live in hidden:
                hidden = depending(roots, [*hidden, switch.mode])
            else:
                self.watched.append(switch)
        timed = depending(roots, [TIME])
        self.visible = [x for x in parts if x in timed and x not in hidden]
        # An operation with no rule may make a pulse of its own. One that also takes the state is usually a network.
        self.is_blind = any(x in timed and (TIME in x.args or x not in depending([x], switches.state)) for x in opaque)
        moving = depending(roots, [*switches.state, *(x for x in parts if x.op == "read")])
        self.has_moving_switch = any(switch.live in moving and not switch.is_kink for switch in switches.watched)
        program = self.program()
        self.routine = (
            Routine([lambda order: program], _MOST_STOPS + 1, is_adaptive=False)
            if self.visible or switches.scheduled
            else None
        )

    def program(self) -> Program:
        """Writes the number of stops, and then their times."""
        switches = self.switches
        t, h, count, stop, running, shrinks = map(variable, ("t", "h", "count", "stop", "running", "shrinks"))
        span = as_expr(self.span)
        gap = resolution(t, switches.t0, span)
        modes = {switch.mode: switches.live_modes()[switch.mode] for switch in self.watched}
        scheduled = switches.next_stop(switches.scheduled)
        hides = switches.hides_something(self.visible, self.watched, detach(t), t + h)
        halving = [
            Block({shrinks: running & hides & (h > _NARROWEST_PULSE * span + 4 * gap)}),
            Block({h: h / 2}).only_if(shrinks),
        ]
        end: Expr = where(h >= stop - t, stop, detach(t + h))
        walk: Program = [
            Block({switches.since: detach(t + gap)}),
            Block(dict(zip(modes, substitute(modes.values(), {TIME: switches.since}), strict=True))),
            Block(
                {stop: minimum(maximum(where(equal(scheduled, scheduled), scheduled, INFINITY), switches.since), span)}
            ),
            Block({h: detach(stop - t), shrinks: ONE}),
            loop(shrinks, halving),
            Block(
                {t: end, count: count + 1, running: (end < span) & (count + 1 < _MOST_STOPS)},
                [Write(Stream.RESULT, count + 1, end)],
            ).only_if(running),
        ]
        return [Block({running: ONE}), loop(running, walk), Block({}, [Write(Stream.RESULT, ZERO, count)])]

    def stops(self, inputs: Tensor) -> Tensor:
        """(rows, stops), padded with zeros. A row that has too many is NaN."""
        if self.routine is None:
            return inputs[:, :0]
        # On the CPU, since the twin also serves devices that have no kernels.
        fixed = inputs.cpu().index_select(1, self.columns).double()
        result, _ = self.routine(fixed, fixed.new_zeros(1, 0))
        counts = result[:, :1].detach()
        longest = max(1, int(counts.where(counts < _MOST_STOPS, 0).max()))
        return result[:, 1 : 1 + longest].where(counts < _MOST_STOPS, torch.nan).to(inputs)

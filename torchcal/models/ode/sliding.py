"""Motion along a switch towards which the slopes on both of its sides point, as of a thermostat or under dry friction.

Switching ever faster tends to the mixture of the two slopes that keeps the state on the switch (Filippov's solution).
It lasts until one side's slope turns away.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchcal.models.ode.methods import Field
from torchcal.models.ode.switches import Switch, Switches
from torchcal.sequential.expressions import ONE, ZERO, Expr, depends, minimum, ordered, substitute, variable, where

_MOST_SLIDERS = 6  # each may double the size of the slope


class Slider(NamedTuple):
    slides: Expr  # a variable
    mode: Expr  # the switch's, which is 1 where `distance` is positive
    distance: Expr
    rate_below: Expr  # of the distance, under the slope of that side
    rate_above: Expr

    def settled(self, is_on_it: Expr) -> Mapping[Expr, Expr]:
        """Whether it slides from now on, and if it has just ceased to, the side that it leaves for."""
        slides = is_on_it & (self.rate_below > 0) & (self.rate_above < 0)
        return {self.slides: slides, self.mode: where(self.slides & ~slides, self.rate_above >= 0, self.mode)}


def allow_sliding(switches: Switches) -> list[Slider]:
    """Changes their slope and their guards."""
    deciding = set(ordered(switch.live for switch in switches.all))
    candidates = [
        switch
        for switch in switches.watched
        if switch.live.op == "less"
        and not switch.is_kink
        and switch.mode not in deciding
        and depends(switch.live, switches.state)
    ]
    sliders: list[Slider] = []
    for switch in candidates[:_MOST_SLIDERS]:
        sides = (substitute(switches.slope, {switch.mode: side}) for side in (ZERO, ONE))
        below, above = (Field(slope, switches.state, lambda t: t).rates([switch.argument])[0] for slope in sides)
        slider = Slider(variable("slides"), switch.mode, switch.argument, below, above)
        switches.slope = _mixed(switches.slope, slider)
        sliders = [Slider(*other[:3], *_mixed(other[3:], slider)) for other in sliders] + [slider]

    # While it slides, the switch itself is not watched, but the end of the sliding is.
    lives = {s.mode: where(s.slides, 2 * s.mode - 1, s.distance) > 0 for s in sliders}
    switches.watched = [switch._replace(live=lives.get(switch.mode, switch.live)) for switch in switches.watched]
    for slider in sliders:
        holds = where(slider.slides, minimum(slider.rate_below, -slider.rate_above), 1) > 0
        switches.watched.append(Switch(holds, ONE, clock=None, is_kink=True))
    switches.all = [*switches.scheduled, *switches.watched]
    return sliders


def _mixed(roots: Sequence[Expr], slider: Slider) -> list[Expr]:
    share = slider.rate_below / (slider.rate_below - slider.rate_above)
    below, above = (substitute(roots, {slider.mode: side}) for side in (ZERO, ONE))
    return [
        root if a is b else where(slider.slides, a + share * (b - a), root)
        for root, a, b in zip(roots, below, above, strict=True)
    ]

"""torchdiffeq's Dormand-Prince 5(4) step and interpolant, with a clock and a step size for each row.

`odeint` moves a batch by one step size, so a row that is stiff or blows up would slow or stop all the others,
and each row's answer would depend on its neighbours.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.internals import DormandPrince

_FEWEST_STEPS = 16
# The stiffness test of Hairer and Wanner, Solving ODEs II, section IV.2.
_STABILITY_LIMIT = 3.0
_STIFF_STEPS = 15


class Tolerances(NamedTuple):
    rtol: float
    atol: float | None
    max_steps: int


class _Unfinished(NamedTuple):
    """The rows that are still being integrated."""

    number: Tensor
    t: Tensor
    y: Tensor
    slope: Tensor
    h: Tensor
    ideal: Tensor  # the size that the last accepted step should have had
    atol: Tensor
    reached: Tensor  # how many of the output times
    stiff: Tensor  # how many steps have been at the limit of stability


def integrate(
    rhs: Callable[..., Tensor], y0: Tensor, values: Sequence[Tensor], times: Tensor, tolerances: Tolerances
) -> Tensor:
    """Solves dy/dt = rhs(t, y, *values) from t = 0 to the increasing `times`, as (rows, times, states).

    A row whose solve fails is NaN throughout.
    """
    count = len(y0)
    end = float(times[-1])
    if end == 0:
        return y0[:, None]
    method = DormandPrince(y0)
    shortest = end * max(1e-12, 4 * torch.finfo(y0.dtype).eps)
    rows = _start(y0, rhs(y0.new_zeros(count), y0, *values), end, shortest, tolerances)
    alive = (rows.y + rows.slope).isfinite().all(1)
    solved = torch.zeros_like(alive)
    spans = []

    def attempt(h: Tensor) -> tuple[Tensor, ...]:
        """One unit step in s, where time is t + s h."""

        def scaled(s: Tensor, y: Tensor) -> Tensor:
            last[:] = last[-1], y
            return h[:, None] * rhs(rows.t + s * h, y, *values)

        return method.unit_step(scaled, rows.y, h[:, None] * rows.slope)

    last = [y0, y0]  # the states at the last two stages, which are both at the end of the step
    for steps_left in range(tolerances.max_steps, 0, -1):
        if not alive.all():
            kept = alive.nonzero()[:, 0]
            rows = _Unfinished(*(field[kept] for field in rows))
            values = [value[kept] for value in values]
        if not len(rows.number):
            break
        h = rows.h.clamp(max=end / _FEWEST_STEPS)
        is_last = rows.t + 1.01 * h >= end
        h = torch.where(is_last, end - rows.t, h)
        y, change, error, stages = attempt(h)
        with torch.no_grad():
            allowed = rows.atol + tolerances.rtol * torch.maximum(rows.y.abs(), y.abs())
            ratio = (error.abs() / allowed + 0 * y).amax(1).nan_to_num(torch.inf, torch.inf)
            accepted = ratio <= 1
            at_limit = (change - stages[..., -2]).norm(dim=1) > _STABILITY_LIMIT * (last[1] - last[0]).norm(dim=1)
        if y.requires_grad and ratio.isinf().any():  # discarding a NaN would not keep it out of the gradient
            y, change, _, stages = attempt(h * accepted)

        t = torch.where(accepted, torch.where(is_last, end, rows.t + h), rows.t)
        reached = torch.where(accepted, torch.searchsorted(times, t, right=True), rows.reached)
        if len(passed := (reached > rows.reached).nonzero()[:, 0]):
            spans.append([a[passed] for a in (rows.number, rows.reached, reached, rows.t, h, rows.y, y, stages)])
        # Where the ideal step is shrinking it will go on shrinking, and every other step would be rejected.
        ideal = h * (0.9 * ratio**-0.2).clamp(0.2, 10)
        rows = _Unfinished(
            rows.number,
            t,
            torch.where(accepted[:, None], y, rows.y),
            torch.where(accepted[:, None], change / h[:, None], rows.slope),
            torch.where(accepted, ideal * (ideal / rows.ideal).clamp(0.5, 1), ideal),
            torch.where(accepted, ideal, rows.ideal),
            rows.atol,
            reached,
            torch.where(accepted, torch.where(at_limit, rows.stiff + 1, (rows.stiff - 0.2).clamp(min=0)), rows.stiff),
        )
        done = accepted & is_last
        solved[rows.number] = done
        hopeless = (rows.stiff >= _STIFF_STEPS) & (end - t > 10 * steps_left * rows.h)
        alive = ~(done | hopeless | (rows.h < shortest))

    solution = y0.new_full((count, len(times), y0.shape[1]), torch.nan)
    if spans:
        solution = solution.index_put(*_interpolated(method, times, *map(torch.cat, zip(*spans, strict=True))))
    return solution.masked_fill(~solved[:, None, None], torch.nan)


def _start(y: Tensor, slope: Tensor, end: float, shortest: float, tolerances: Tolerances) -> _Unfinished:
    with torch.no_grad():
        t = y.new_zeros(len(y))
        size = y.abs().amax(1)
        speed = slope.abs().amax(1)
        h = torch.where(size > 0, 0.05 * size / speed, 1e-4 * end).clamp(min=1000 * shortest)
        # Without an atol, the floor of each state comes from its own start, so that no choice of units matters.
        own = torch.where(y != 0, y.abs(), end * slope.abs())
        smallest = own.masked_fill(own == 0, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=1)
        atol = 1e-6 * tolerances.rtol * torch.where(own > 0, own, smallest)
        atol = atol if tolerances.atol is None else torch.full_like(y, tolerances.atol)
    return _Unfinished(torch.arange(len(y), device=y.device), t, y, slope, h, t, atol, t.long(), t)


def _interpolated(
    method: DormandPrince,
    times: Tensor,
    number: Tensor,
    first: Tensor,
    stop: Tensor,
    t: Tensor,
    h: Tensor,
    y0: Tensor,
    y1: Tensor,
    k: Tensor,
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The places (row, time) that some steps pass, and the states there."""
    counts = stop - first
    step = torch.repeat_interleave(counts)
    time = torch.arange(len(step), device=step.device) + (stop - counts.cumsum(0))[step]
    s = ((times[time] - t[step]) / h[step])[:, None]
    *lower, y = method.interpolant(y0, y1, k)
    y = y[step]
    for coefficient in reversed(lower):
        y = y * s + coefficient[step]
    return (number[step], time), y

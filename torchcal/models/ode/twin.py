"""Solves by torchdiffeq's Dormand-Prince method, calling the user's functions themselves.

The span is cut at the readings, the doses and whatever stops a `Survey` finds. Those differ among rows, so each piece
is solved in its own unit of time, from 0 to 1. The gradient then also passes through the times of the cuts.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from torchcal.arrays import as_tensor
from torchcal.errors import InputError
from torchcal.models.ode.cohort import is_at_rest
from torchcal.models.ode.inputs import SHORTEST_INFUSION, Function, Readings, Tolerances, require_shape, state_number
from torchcal.models.ode.stepping import Failure
from torchcal.models.ode.survey import Survey
from torchcal.models.ode.system import System
from torchcal.modes import quiet_vmap
from torchcal.sequential.routine import DONE, NO_SOLUTION

MAX_STEPS = 2000
BLIND_CUTS = 64  # where a pulse cannot be seen. The verdict checks with many more
_BLIND_CUTS_A_STEP = 4  # in the longest step, whose own stages sample it about as finely
_NUDGE = 0.1  # what stands for each zero in the row that stirs a state at rest
_SETTLING_HORIZONS = (1, 4, 16, 64, 256)  # times the span. An explicit method cannot afford the native solver's


class _GaveUpError(Exception):
    def __init__(self, rows: Tensor, status: int) -> None:
        self.rows = rows
        self.status = status


class _Doses(NamedTuple):
    """Each is (rows, doses), but for `receives`, which is (doses, states). Times are since t0."""

    time: Tensor
    amount: Tensor
    duration: Tensor
    receives: Tensor


class Twin:
    """The readings of one experiment. `solve` gives them end to end, and each row's status."""

    def __init__(self, readings: Sequence[Readings], system: System | None) -> None:
        self.readings = readings
        self.experiment = readings[0].experiment
        self.t0 = self.experiment.equations.t0
        self.times = np.unique(np.concatenate([r.elapsed for r in readings]))
        self.survey = None if system is None else Survey(system, float(self.times[-1]))
        self.is_blind = self.survey is None or self.survey.is_blind

    def solve(self, inputs: Tensor, tolerances: Tolerances, blind_cuts: int = BLIND_CUTS) -> tuple[Tensor, Tensor]:
        """A batch moves by one step size, so a row that holds it up is taken out, and the rest start again."""
        rows = len(inputs)
        if inputs.requires_grad and (has_zero := (inputs == 0).any(1)).any():
            # A state at rest asks for no steps, though its derivative needs them. One more row stirs it.
            pilot = inputs[has_zero][:1].detach()
            inputs = torch.cat([inputs, pilot.where(pilot != 0, _NUDGE)])
        status = inputs.new_zeros(len(inputs))
        result = inputs[:, :0].sum(1, keepdim=True).expand(-1, sum(len(r.elapsed) for r in self.readings))
        while len(kept := (status == DONE).nonzero()[:, 0]):
            try:
                result = result.index_copy(0, kept, self.solve_all(inputs[kept], tolerances, blind_cuts))
                break
            except _GaveUpError as failure:
                status[kept[failure.rows]] = failure.status
        if result.requires_grad and self.survey and self.survey.has_moving_switch:
            result.register_hook(_refuse_gradient)
        failed = torch.where(status == NO_SOLUTION, torch.inf, torch.nan).to(result)
        return result.where((status == DONE)[:, None], failed[:, None])[:rows], status[:rows, None]

    def solve_all(self, inputs: Tensor, tolerances: Tolerances, blind_cuts: int) -> Tensor:
        experiment = self.experiment
        values = [
            inputs[:, torch.as_tensor(columns, device=inputs.device)[None]][:, 0]
            for columns in self.readings[0].columns
        ]
        initial, breakpoints, *dosing = _mapped(experiment.start, inputs)(*values)
        shape = initial.shape[1:]
        y = initial.reshape(len(inputs), -1)
        rhs = _mapped(experiment.slope, inputs)

        def slope(elapsed: Tensor, y: Tensor) -> Tensor:
            (result,) = rhs(elapsed + self.t0, y.reshape(-1, *shape), *values)
            require_shape(tuple(result.shape[1:]), tuple(shape))
            return result.reshape(y.shape)

        doses = self.doses(dosing, y)
        is_outside = ((doses.time < 0) | (doses.duration < 0) | ~(doses.time + doses.amount).isfinite()).any(1)
        _give_up(is_outside | ~y.isfinite().all(1), NO_SOLUTION)
        span = float(self.times[-1])
        if experiment.equations.is_steady:
            y = self.steady_state(slope, y, span or 1, tolerances)
        times = as_tensor(self.times, inputs).expand(len(y), -1)
        cuts = [times, doses.time, doses.time + doses.duration, breakpoints.reshape(len(y), -1) - self.t0]
        if self.survey:
            cuts.append(self.survey.stops(inputs))
            _give_up(cuts[-1].isnan().any(1), Failure.OUT_OF_STEPS)
        if self.is_blind:
            cuts.append(as_tensor(np.linspace(0, span, blind_cuts), inputs).expand(len(y), -1))
        ends, order = torch.cat(cuts, 1).nan_to_num(0).clamp(0, span).sort(stable=True)
        path = self.path(slope, y, ends, doses, _Solver(y, span * _BLIND_CUTS_A_STEP / blind_cuts, tolerances))
        at_times = path.gather(1, order.argsort(1)[:, : len(self.times), None].expand(-1, -1, y.shape[1]))
        return torch.cat([self.observed(r, at_times.reshape(*times.shape, *shape), values) for r in self.readings], 1)

    def doses(self, dosing: Sequence[Tensor], y: Tensor) -> _Doses:
        rows, count = y.shape
        parts = [[y[:, :0]] * 3]
        receivers = []
        for i, number in enumerate(self.experiment.dosed):
            parts.append([x.reshape(rows, -1) for x in vmap(torch.broadcast_tensors)(*dosing[3 * i : 3 * i + 3])])
            receivers += [state_number(number, count, "a dose's")] * parts[-1][0].shape[1]
        time, amount, duration = (torch.cat(quantity, 1) for quantity in zip(*parts, strict=True))
        return _Doses(time - self.t0, amount, duration, as_tensor(np.eye(count)[receivers], y))

    def gap(self, t: Tensor) -> Tensor:
        """Times that are closer than this are one time."""
        return 64 * torch.finfo(t.dtype).eps * (abs(self.t0) + t.detach()) + 1e-20 * float(self.times[-1])

    def interior(self, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """The times between which a piece's slope is evaluated, clear of the switches at its ends.

        A piece of no length has the slope from before it. A cut that moves is sorted after a fixed one at the same
        time, and so has that slope on its left.
        """
        gap = self.gap(end)
        is_empty = end - start <= 2 * gap
        before = torch.maximum(start.detach() - gap, gap)
        return before.where(is_empty, start.detach() + gap), before.where(is_empty, end.detach() - gap)

    def path(self, slope: Callable[..., Tensor], y: Tensor, ends: Tensor, doses: _Doses, solver: "_Solver") -> Tensor:
        """The state at each of the `ends`, after any dose there."""
        is_instant = doses.duration <= SHORTEST_INFUSION * (doses.time + self.t0).abs()
        rate = (doses.amount / doses.duration.where(~is_instant, 1)).where(~is_instant, 0)
        pending = is_instant
        start = torch.zeros_like(ends[:, 0])
        states = []
        for end in ends.unbind(1):
            if (end > start).any() or end.requires_grad:
                low, high = self.interior(start, end)
                middle = (low + high)[:, None] / 2
                inflow = rate.where((doses.time <= middle) & (middle < doses.time + doses.duration), 0) @ doses.receives
                y = solver.piece(lambda t, y, inflow=inflow: slope(t, y) + inflow, y, start, end, low, high)
            is_due = pending & (doses.time <= (end + self.gap(end))[:, None])
            y = y + doses.amount.where(is_due, 0) @ doses.receives
            pending = pending & ~is_due
            states.append(y)
            start = end
        return torch.stack(states, 1)

    def steady_state(self, slope: Callable[..., Tensor], y: Tensor, span: float, tolerances: Tolerances) -> Tensor:
        zero = torch.zeros_like(y[:, 0])
        before = -self.gap(zero) - 1e-20
        path = [y]
        solver = _Solver(y, span * _SETTLING_HORIZONS[-1], tolerances)
        for horizon in _SETTLING_HORIZONS:
            path.append(
                solver.piece(lambda _, y: slope(before, y), path[-1], zero, zero + horizon * span, zero, zero + span)
            )
            is_settled = is_at_rest(torch.stack([y, *path[-2:]], 1), tolerances)
            if len(path) > 3 and is_settled.all():  # the derivative needs time to settle too
                break
        _give_up(~is_settled, Failure.UNSETTLED)
        return path[-1]

    def observed(self, readings: Readings, states: Tensor, values: Sequence[Tensor]) -> Tensor:
        states = states[:, torch.as_tensor(np.searchsorted(self.times, readings.elapsed), device=states.device)]
        if not callable(readings.output):
            flat = states.reshape(*states.shape[:2], -1)
            return flat[..., state_number(readings.output, flat.shape[2], "the output")]
        observer = self.experiment.observer(readings.output)

        def along(path: Tensor, *point: Tensor) -> list[Tensor]:
            return [vmap(lambda y: _stacked(observer(y, *point)[0], states))(path)]

        (result,) = _mapped(along, states)(states, *values)
        if result.ndim != 2:
            raise InputError(f"An output must give one number at each time, not shape {tuple(result.shape[2:])}.")
        return result


class _Solver:
    """Calls torchdiffeq on one piece after another, and keeps account of which rows ask for the steps."""

    def __init__(self, y: Tensor, longest_step: float, tolerances: Tolerances) -> None:
        self.longest_step = longest_step
        self.tolerances = tolerances
        self.scale = y.detach().abs()
        self.effort = torch.zeros_like(y[:, 0])  # about the number of steps that each row would have needed alone
        self.errors = self.effort
        self.last_step = longest_step

    def piece(
        self, slope: Callable[..., Tensor], y: Tensor, start: Tensor, end: Tensor, low: Tensor, high: Tensor
    ) -> Tensor:
        from torchdiffeq import odeint

        length = end - start

        def scaled(s: Tensor, y: Tensor) -> Tensor:
            t = start + s * length
            return length[:, None] * slope(t + (t.clamp(low, high) - t).detach(), y)

        longest = float(length.detach().max())
        if not (high > low).any():
            return y + scaled(y.new_zeros(()), y)
        with torch.no_grad():
            reach = scaled(y.new_zeros(()), y).abs()
            _give_up(~reach.isfinite().all(1), Failure.UNDERFLOW if start.any() else NO_SOLUTION)
            self.scale = torch.maximum(self.scale, y.abs())
            smallest = self.scale.where(self.scale > 0, torch.inf).amin(1, keepdim=True)
            smallest = smallest.where(smallest.isfinite(), reach.amax(1, keepdim=True).clamp(min=1e-20))
            atol = self.tolerances.atol + self.tolerances.floor * self.scale.where(self.scale > 0, smallest)

        def before_step(s: Tensor, y: Tensor, h: Tensor) -> None:
            self.last_step = max(float(h) * longest, self.last_step / 2)
            most = self.tolerances.max_steps or MAX_STEPS
            if self.effort.max() > most:
                _give_up(self.effort > most / 2, Failure.OUT_OF_STEPS)
            if h < 8 * torch.finfo(h.dtype).eps * max(float(s), 1e-20):
                _give_up(self.errors >= self.errors.max(), Failure.UNDERFLOW)

        scaled.callback_step = before_step  # type: ignore[attr-defined]
        unit = torch.tensor([0.0, 1.0], dtype=torch.float64, device=y.device)
        options = {
            "first_step": min(1.0, self.last_step / longest),
            "max_step": self.longest_step / longest,
            "step_t": unit[1:],
            "norm": self.norm,
        }
        return odeint(scaled, y, unit, rtol=self.tolerances.rtol, atol=atol, method="dopri5", options=options)[-1]  # type: ignore[no-any-return]

    def norm(self, errors: Tensor) -> Tensor:
        self.errors = errors.detach().abs().amax(1).nan_to_num(1e10, 1e10)
        self.effort = self.effort + (self.errors**0.2).clamp(max=1).to(self.effort)
        return self.errors.max()


def _give_up(rows: Tensor, status: int) -> None:
    if rows.any():
        raise _GaveUpError(rows, status)


def _refuse_gradient(_: Tensor) -> None:
    raise InputError(
        "This ODE is solved by torchdiffeq, whose gradient does not pass through a comparison that moves with the "
        "state, or with a parameter and not linearly in t. Write a continuous switch with clamp, minimum or maximum, "
        "or remove what print(problem) says is in the way of the native solver."
    )


def _mapped(fn: Function, like: Tensor) -> Callable[..., list[Tensor]]:
    """Over rows, of which `like` has as many."""

    def one(_: Tensor, *arguments: Tensor) -> list[Tensor]:
        return [_stacked(result, like) for result in fn(*arguments)]

    def of_rows(*arguments: Tensor) -> list[Tensor]:
        with quiet_vmap():
            return vmap(one)(like, *arguments)

    return of_rows


def _stacked(value: object, like: Tensor) -> Tensor:
    if isinstance(value, tuple | list) and value:
        return torch.stack([_stacked(part, like) for part in value])
    return as_tensor(value, like)

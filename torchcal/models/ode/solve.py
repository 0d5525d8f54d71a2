"""The module that solves for all the readings of a problem's ODEs, and checks itself."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.execution import Compiled
from torchcal.models.ode import cohort, twin
from torchcal.models.ode.cohort import Cohort, Subject
from torchcal.models.ode.inputs import Readings, Solver, Tolerances
from torchcal.models.ode.stepping import Failure
from torchcal.models.ode.system import Recorder, Recording, System
from torchcal.models.ode.twin import Twin
from torchcal.modes import default_dtype, making_constants
from torchcal.ops import backend
from torchcal.sequential.surroundings import surroundings

_DRIFT = 1000  # times rtol: how far the errors of single steps may add up
_CHECKED_BLIND_CUTS = 2048
_CAUSES = {
    Failure.OUT_OF_STEPS: "ran out of steps. Raise max_steps, or narrow the priors to where it oscillates less.",
    Failure.UNDERFLOW: "came to a point that no step could pass. Look for a root, a logarithm or a division at zero.",
    Failure.CHATTER: "switched back and forth without end. Smooth the comparison, as by a sigmoid.",
    Failure.UNSETTLED: "reached no steady state. It may oscillate or grow without end there.",
}


class _Watch:
    """Notices when a function has come to do something else than was recorded, as by a change to a global."""

    def __init__(self, readings: Sequence[Readings], recordings: Sequence[Recording]) -> None:
        self.traced = [traced for recording in recordings for traced in recording.traced]
        # Before each solve, one data set stands for all that use the same code.
        standing = {_code(r): (r, recording) for r, recording in zip(readings, recordings, strict=True)}.values()
        self.readings = [r for r, _ in standing]
        self.sample = list({traced.trace: traced for _, recording in standing for traced in recording.traced}.values())
        self.around = self.described()

    def described(self) -> Hashable:
        around = surroundings([(r.experiment.sources(), r.output) for r in self.readings], keeps_constants=True)
        return around and (around.description, *map(id, around.inputs))

    def is_current(self, checks_all: bool) -> bool:
        around = self.described()
        if around is not None and around == self.around and not checks_all:
            return True
        self.around = around
        return all(traced.is_current() for traced in (self.traced if checks_all or around else self.sample))


def _code(readings: Readings) -> Hashable:
    equations = readings.experiment.equations
    functions = [fn for fn in (equations.rhs, readings.output, *equations.parts) if callable(fn)]
    return tuple(getattr(fn, "__code__", type(fn)) for fn in functions)


class _Plan:
    """The functions as they were recorded, and the cohorts and twins that solve them."""

    def __init__(self, readings: Sequence[Readings], width: int, solver: Solver) -> None:
        recorder = Recorder(width)
        recordings = [recorder.record(r) for r in readings]
        self.captured = recorder.captured
        self.watch = _Watch(readings, recordings)
        self.obstacles = list(dict.fromkeys(r.obstacle for r in recordings if r.obstacle))

        native: dict[tuple[System, bool], list[int]] = defaultdict(list)
        slow: dict[Hashable, list[int]] = defaultdict(list)
        for i, (r, recording) in enumerate(zip(readings, recordings, strict=True)):
            if recording.system is None or recording.obstacle or solver == "torchdiffeq":
                meta = tuple((key, id(value)) for key, value in r.experiment.meta.items())
                slow[r.experiment.equations, meta].append(i)
            else:
                native[recording.system, r.experiment.equations.is_steady].append(i)

        members = list(native.values())
        subjects = [
            Subject(
                replace(system, outputs=tuple(dict.fromkeys(recordings[i].output for i in numbers))),
                np.unique(np.concatenate([readings[i].elapsed for i in numbers])),
                is_steady,
            )
            for (system, is_steady), numbers in native.items()
        ]
        places = {}  # of each data set's readings, among the results of all the solvers end to end
        start = 0
        self.cohorts = []
        for same in cohort.alike(subjects):
            self.cohorts.append(Cohort(list(same.values()), solver))
            for number, (system, times, _) in same.items():
                for i in members[number]:
                    reading = np.searchsorted(times, readings[i].elapsed)
                    places[i] = start + reading * len(system.outputs) + system.outputs.index(recordings[i].output)
                start += self.cohorts[-1].width
        self.twins = []
        for numbers in slow.values():
            self.twins.append(Twin([readings[i] for i in numbers], recordings[numbers[0]].system))
            for i in numbers:
                places[i] = start + np.arange(len(readings[i].elapsed))
                start += len(places[i])
        self.width = start
        with making_constants():
            self.places = torch.from_numpy(np.concatenate([places[i] for i in range(len(readings))]))


class Solve(Compiled):
    """From rows of θ to the readings end to end. A row is infinite if it has no solution, and NaN if it was given up."""

    def __init__(self, readings: Sequence[Readings], width: int, label: str) -> None:
        super().__init__()
        self.readings = readings
        self.width = width
        self.label = label
        equations = readings[0].experiment.equations
        self.tolerances = equations.tolerances
        self.solver = equations.solver
        functions = [fn for r in readings for fn in (r.experiment.equations.rhs, r.output)]
        self.networks = nn.ModuleList(dict.fromkeys(fn for fn in functions if isinstance(fn, nn.Module)))
        self.plans: dict[Solver, _Plan] = {}
        plan = self.plan(torch.device("cpu"))
        self.call_count = len(plan.cohorts) + len(plan.twins)
        self.work_per_row = 4 * plan.width + 1000 * len(plan.twins)
        self.fallbacks = [f"{label} is solved natively, in {len(plan.cohorts)} call(s)"] if plan.cohorts else []
        if plan.twins:
            reason = " and ".join(plan.obstacles) or "that was asked for"
            self.fallbacks.append(f"{label} is solved by torchdiffeq, slowly and with no stiff method, as {reason}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy records its own functions."""
        return super().__getstate__() | {"plans": {}}  # type: ignore[no-any-return, no-untyped-call]

    def plan(self, device: torch.device, checks_all: bool = False) -> _Plan:
        solver = self.solver if backend.has_kernels(device.type) else "torchdiffeq"
        plan = self.plans.get(solver)
        if plan is None or not plan.watch.is_current(checks_all):
            self.plans.pop(solver, None)  # in case the new function is refused
            plan = self.plans[solver] = _Plan(self.readings, self.width, solver)
        return plan

    def forward(self, theta: Tensor) -> Tensor:
        return self.solve(self.plan(theta.device), theta, self.tolerances)[0]

    def solve(
        self, plan: _Plan, theta: Tensor, tolerances: Tolerances, blind_cuts: int = twin.BLIND_CUTS
    ) -> tuple[Tensor, list[Tensor]]:
        """Also gives the statuses."""
        inputs = theta
        if plan.captured:
            weights = torch.cat([tensor.flatten().to(theta) for tensor in plan.captured])
            inputs = torch.cat([theta, weights.expand(len(theta), -1)], 1)
        solved = [part.solve(inputs.double(), tolerances) for part in plan.cohorts]
        solved += [part.solve(inputs, tolerances, blind_cuts) for part in plan.twins]
        results = [result.to(theta.dtype) for result, _ in solved]
        joined = results[0] if len(results) == 1 else torch.cat(results, 1)
        return joined.index_select(1, plan.places.to(theta.device)), [status for _, status in solved]

    @torch.no_grad()
    def why_failed(self, theta: Tensor) -> str | None:
        plan = self.plan(theta.device)
        with default_dtype(theta.dtype):
            statuses = torch.cat(self.solve(plan, theta, self.tolerances)[1]).flatten().tolist()
        causes = [f"The solve of {self.label} {cause}" for status, cause in _CAUSES.items() if status in statuses]
        if causes and plan.twins:
            causes.append(f"It may be stiff: {self.fallbacks[-1]}.")
        return " ".join(causes) or None

    @torch.no_grad()
    def verify(self, theta: Tensor) -> list[str]:
        stale = self.plan(theta.device)
        plan = self.plan(theta.device, checks_all=True)
        complaints = [] if plan is stale else [f"What {self.label} reads from outside has changed. Fit it again."]
        rtol, _, _, max_steps = self.tolerances
        max_steps = max_steps or (twin.MAX_STEPS if plan.twins else cohort.MAX_STEPS)
        tighter = max(rtol / 100, 100 * torch.finfo(theta.dtype if plan.twins else torch.float64).eps)
        with default_dtype(theta.dtype):
            used, _ = self.solve(plan, theta, self.tolerances)
            hurried, _ = self.solve(plan, theta, self.tolerances._replace(max_steps=max_steps * 2 // 3))
            exact, _ = self.solve(
                plan, theta, Tolerances(tighter, 0, 1e-9 * tighter, 8 * max_steps), _CHECKED_BLIND_CUTS
            )
        if (hurried.isnan() & used.isfinite()).any():
            complaints.append(
                f"Solving {self.label} takes most of its max_steps={max_steps}, so failed solves may have cut off "
                "part of the posterior. Raise max_steps."
            )
        if cause := used.isnan().any() and self.why_failed(theta):
            complaints.append(cause)
        sizes = [len(r.elapsed) for r in self.readings]
        errors, scales = (
            torch.stack([part.amax(1) for part in x.abs().split(sizes, 1)]) for x in (used - exact, exact)
        )
        drift = float((errors / scales).nan_to_num(0).max())
        if drift > max(min(_DRIFT * rtol, 0.01), 10 * torch.finfo(theta.dtype).eps):
            remedy = "Lower rtol and atol"
            if any(part.is_blind for part in plan.twins):
                remedy += ", or give the times of its pulses as breakpoints"
            complaints.append(f"The solution of {self.label} is off by {drift:.1g} of its size. {remedy}.")
        return complaints

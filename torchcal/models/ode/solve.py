"""The module that solves for all the readings of a problem's ODEs, and checks itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcal.execution import Compiled
from torchcal.models.ode import cohort, twin
from torchcal.models.ode.inputs import Readings, Solver, Tolerances
from torchcal.models.ode.plan import Plan
from torchcal.models.ode.stepping import Failure
from torchcal.modes import default_dtype
from torchcal.ops import machine

_DRIFT = 1000  # times rtol: how far the errors of single steps may add up
_MOST_DRIFT = 0.01  # however loose rtol is
_TIGHTER = 100  # the checking solve's rtol, than the one in use
_CHECKED_FLOOR = 1e-9  # of that rtol, so that it also shows an atol that is too large
_MORE_STEPS = 8  # that it may take. At order 4 it needs about 3 times as many
_WORK_OF_A_SOLVE = 1500  # numbers that torch would go through in the time of a typical native gradient
_CHECKED_BLIND_CUTS = 2048
_CAUSES = {
    Failure.OUT_OF_STEPS: "ran out of steps. Raise max_steps, or narrow the priors to where it oscillates less.",
    Failure.UNDERFLOW: "came to a point that no step could pass. Clamp a state that reaches zero under a root or a "
    "logarithm, and look for a division by zero, a failed assertion or the end of a table.",
    Failure.CHATTER: "switched back and forth without end. Smooth the comparison, as by a sigmoid.",
    Failure.SINGULAR: "met a slope that is too nearly infinite at its start or at a switch. Start a little later.",
    Failure.UNSETTLED: "reached no steady state. It may oscillate, grow without end, or take a million times the span.",
}


class Solve(Compiled):
    """From rows of θ to the readings end to end. A row with no solution is infinite, and one given up is NaN."""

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
        self.plans: dict[Solver, Plan] = {}
        plan = self.plan(torch.device("cpu"))
        self.call_count = len(plan.cohorts) + len(plan.twins)
        self.work_per_row = 4 * plan.width + 1000 * len(plan.twins)
        self.solver_work = _WORK_OF_A_SOLVE * sum(len(part.times) for part in plan.cohorts)
        natively = [f"{label} is solved natively, in {len(plan.cohorts)} call(s)"] if plan.cohorts else []
        self.fallbacks = natively + ([self.slow_note(plan)] if plan.twins else [])  # what a problem prints

    def slow_note(self, plan: Plan) -> str:
        return f"{self.label} is solved by torchdiffeq, slowly and with no stiff method, as {plan.why_slow}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy records its own functions."""
        return super().__getstate__() | {"plans": {}}  # type: ignore[no-any-return, no-untyped-call]

    def plan(self, device: torch.device, checks_all: bool = False) -> Plan:
        solver = self.solver if machine.KERNEL.serves(device) else "torchdiffeq"
        plan = self.plans.get(solver)
        if plan is None or not plan.watch.is_current(checks_all):
            self.plans.pop(solver, None)  # in case the new function is refused
            plan = self.plans[solver] = Plan(self.readings, self.width, solver)
        return plan

    def forward(self, theta: Tensor) -> Tensor:
        return self.solve(self.plan(theta.device), theta, self.tolerances)[0]

    def solve(
        self, plan: Plan, theta: Tensor, tolerances: Tolerances, blind_cuts: int = twin.BLIND_CUTS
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
            causes.append(f"It may be stiff: {self.slow_note(plan)}.")
        return " ".join(causes) or None

    @torch.no_grad()
    def verify(self, theta: Tensor) -> list[str]:
        stale = self.plan(theta.device)
        plan = self.plan(theta.device, checks_all=True)
        complaints = [] if plan is stale else [f"What {self.label} reads from outside has changed. Fit it again."]
        rtol = self.tolerances.rtol
        max_steps = self.tolerances.max_steps or (twin.MAX_STEPS if plan.twins else cohort.MAX_STEPS)
        tighter = max(rtol / _TIGHTER, 100 * torch.finfo(theta.dtype if plan.twins else torch.float64).eps)
        tight = Tolerances(tighter, 0, _CHECKED_FLOOR * tighter, _MORE_STEPS * max_steps)
        with default_dtype(theta.dtype):
            used, _ = self.solve(plan, theta, self.tolerances)
            hurried, _ = self.solve(plan, theta, self.tolerances._replace(max_steps=max_steps * 2 // 3))
            exact, _ = self.solve(plan, theta, tight, _CHECKED_BLIND_CUTS)
        if (hurried.isnan() & used.isfinite()).any():
            complaints.append(
                f"Solving {self.label} takes most of its max_steps={max_steps}, so failed solves may have cut off "
                "part of the posterior. Raise max_steps."
            )
        if cause := used.isnan().any() and self.why_failed(theta):
            complaints.append(cause)
        drift = float((self.largest(used - exact) / self.largest(exact)).nan_to_num(0).max())
        if drift > max(min(_DRIFT * rtol, _MOST_DRIFT), 10 * torch.finfo(theta.dtype).eps):
            remedy = "Lower rtol and atol"
            if any(part.is_blind for part in plan.twins):
                remedy += ", or give the times of its pulses as breakpoints"
            complaints.append(f"The solution of {self.label} is off by {drift:.1g} of its size. {remedy}.")
        return complaints

    def largest(self, values: Tensor) -> Tensor:
        """(data sets, rows): the largest size among each data set's readings."""
        sizes = [len(r.elapsed) for r in self.readings]
        return torch.stack([part.amax(1) for part in values.abs().split(sizes, 1)])

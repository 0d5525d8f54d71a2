"""Subjects whose systems differ only in their numbers and parameters, and so share one program and one call."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.models.ode.inputs import STEADY_HORIZON, Solver, Tolerances
from torchcal.models.ode.stepping import Attempt, Failure, Setting, Stepper
from torchcal.models.ode.switches import resolution
from torchcal.models.ode.system import TIME, Given, System
from torchcal.modes import making_constants
from torchcal.sequential.assembly import Tables
from torchcal.sequential.expressions import ZERO, Expr, as_expr, ordered, read, rebuilt, substitute
from torchcal.sequential.program import Program, Stream
from torchcal.sequential.routine import DONE, NO_SOLUTION, Routine

MAX_STEPS = 100_000
_ATTEMPTS = {
    "auto": (Attempt(False, hands_on_stiff_rows=True), Attempt(True), Attempt(True, slides=True)),
    "stiff": (Attempt(True), Attempt(True, slides=True)),
    "nonstiff": (Attempt(False), Attempt(False, slides=True)),
}
_AT_REST = 100  # times rtol: how far a steady state may move in the second half of the horizon


class Subject(NamedTuple):
    system: System
    times: np.ndarray  # since t0, increasing
    is_steady: bool


def alike(subjects: Sequence[Subject]) -> list[dict[int, Subject]]:
    """The cohorts, with their subjects by number. Each gets as many doses and breakpoints as any of its kind has."""
    forms = _Forms()
    kinds = defaultdict(list)
    # Rows that run together all take as long as the slowest, so subjects of similar length are put side by side.
    for i, subject in sorted(enumerate(subjects), key=lambda numbered: numbered[1].times[-1]):
        kinds[forms.of(replace(subject.system, doses=(), breakpoints=())), subject.is_steady].append(i)
    cohorts: dict[Hashable, dict[int, Subject]] = defaultdict(dict)
    for kind, numbers in kinds.items():
        for i, system in zip(numbers, _padded([subjects[i].system for i in numbers], forms), strict=True):
            cohorts[kind, forms.of(system)][i] = subjects[i]._replace(system=system)
    return list(cohorts.values())


class _Forms:
    """Numbers the forms of expressions: what is left of one without its constants, tables and columns."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.known: dict[Expr, int] = {}

    def of_roots(self, roots: Sequence[Expr]) -> tuple[int, ...]:
        for x in ordered(roots, self.known):
            form = x if x.op == "variable" else (x.op, *(self.known[arg] for arg in x.args))
            self.known[x] = self.numbers.setdefault(form, len(self.numbers))
        return tuple(self.known[root] for root in roots)

    def of(self, system: System) -> Hashable:
        counts = len(system.slope), len(system.outputs), len(system.breakpoints)
        return counts, tuple(dose.state for dose in system.doses), self.of_roots(system.roots())


def _padded(systems: Sequence[System], forms: _Forms) -> list[System]:
    """A subject with fewer doses of some kind repeats its last one, with a weight of zero."""

    def by_kind(system: System) -> dict[Hashable, list[Given]]:
        doses: dict[Hashable, list[Given]] = defaultdict(list)
        for dose in system.doses:
            form = forms.of_roots([dose.time, dose.amount, dose.duration])
            doses[dose.state, dose.duration is ZERO, form].append(dose)
        return doses

    listed = [by_kind(system) for system in systems]
    most = {kind: max(len(other.get(kind, ())) for other in listed) for doses in listed for kind in doses}
    breakpoints = max(len(system.breakpoints) for system in systems)
    padded = []
    for system, doses in zip(systems, listed, strict=True):
        filled = [
            dose
            for kind, count in most.items()
            if kind in doses
            for dose in doses[kind] + [doses[kind][-1]._replace(weight=ZERO)] * (count - len(doses[kind]))
        ]
        times = system.breakpoints + system.breakpoints[-1:] * (breakpoints - len(system.breakpoints))
        padded.append(replace(system, doses=tuple(filled), breakpoints=times))
    return padded


class Template:
    """One system for all the subjects, which reads from its streams whatever differs among them."""

    def __init__(self, systems: Sequence[System]) -> None:
        self.columns: list[list[int]] = []  # for each entry of the fixed stream, each subject's
        self.constants: list[list[float]] = []  # likewise for the series, after the settings
        self.tables = Tables()
        self.merged: dict[tuple[Expr, ...], Expr] = {}
        roots = zip(*(system.roots() for system in systems), strict=True)
        self.system = systems[0].with_roots([self.merge(parts) for parts in roots])

    def merge(self, root: tuple[Expr, ...]) -> Expr:
        pending = [root]
        while pending:
            parts = pending[-1]
            args = list(zip(*(x.args for x in parts), strict=True))
            if unknown := [arg for arg in args if arg not in self.merged]:
                pending += reversed(unknown)
            elif pending.pop() not in self.merged:
                self.merged[parts] = rebuilt(parts[0], [self.merged[arg] for arg in args]) if args else self.leaf(parts)
        return self.merged[root]

    def leaf(self, parts: tuple[Expr, ...]) -> Expr:
        if parts[0].op == "column":
            self.columns.append([x.value for x in parts])
            return read(Stream.FIXED, len(self.columns) - 1)
        if len(set(parts)) == 1:
            return parts[0]
        self.constants.append([self.tables.start(x.value) if x.op == "table" else x.value for x in parts])
        return read(Stream.SERIES, len(Setting) + len(self.constants) - 1)


@lru_cache(maxsize=32)
def _routine(system: System, times_from: int, readings: int, solver: Solver, tables: tuple[bytes, ...]) -> Routine:
    """Cached, since calling a model binds it anew each time."""

    def program(attempt: Attempt, order: int) -> Program:
        return Stepper(system, times_from, readings, attempt, order).program()

    methods = [partial(program, attempt) for attempt in _ATTEMPTS[solver]]
    return Routine(methods, readings * len(system.outputs), is_adaptive=True, tables=tables)


class Cohort:
    """`solve` gives (rows, subjects × readings × outputs), with room for the most readings that any subject has."""

    def __init__(self, subjects: Sequence[Subject], solver: Solver) -> None:
        template = Template([subject.system for subject in subjects])
        system = template.system
        self.times = [subject.times for subject in subjects]
        self.constants = np.reshape(template.constants, (-1, len(subjects))).T
        self.series: dict[tuple[Tolerances, bool, torch.device], Tensor] = {}
        with making_constants():
            self.columns = torch.tensor(np.reshape(template.columns, (-1, len(subjects))).T, dtype=torch.long)
        times_from = len(Setting) + len(template.constants)
        tables = tuple(template.tables.starts)
        self.settling = None
        if subjects[0].is_steady:
            before = -resolution(ZERO, system.t0, as_expr(1))
            at_rest = System(
                tuple(substitute(system.slope, {TIME: before})), system.initial, outputs=tuple(system.state)
            )
            self.settling = _routine(at_rest, times_from, 3, solver, tables)
            reached = (read(Stream.FIXED, len(template.columns) + i) for i in range(len(system.initial)))
            system = replace(system, initial=tuple(reached))
        self.routine = _routine(system, times_from, max(map(len, self.times)), solver, tables)
        self.width = self.routine.width

    def series_for(self, tolerances: Tolerances, settles: bool, device: torch.device) -> Tensor:
        if (key := (tolerances, settles, device)) not in self.series:
            times = [settling_times(own) if settles else own for own in self.times]
            longest = max(map(len, times))
            settings = *tolerances[:3], tolerances.max_steps or MAX_STEPS
            rows = [
                [*settings, len(own), *constants, *np.pad(own, (0, longest - len(own)))]
                for own, constants in zip(times, self.constants, strict=True)
            ]
            with making_constants():
                self.series[key] = torch.tensor(rows, dtype=torch.float64, device=device)
        return self.series[key]

    def solve(self, inputs: Tensor, tolerances: Tolerances) -> tuple[Tensor, Tensor]:
        """Also gives each row's status, for every subject."""
        rows = len(inputs)
        subjects = len(self.times)
        # A subject's rows are adjacent, so that those which run together meet their doses together.
        fixed = inputs.index_select(1, self.columns.to(inputs.device).flatten())
        if subjects > 1:
            fixed = fixed.reshape(rows, *self.columns.shape).transpose(0, 1).flatten(0, 1)
        series = self.series_for(tolerances, False, inputs.device)
        if self.settling is None:
            result, status = self.routine(fixed, series)
        else:
            path, settled = self.settling(fixed, self.series_for(tolerances, True, inputs.device))
            path = path.unflatten(1, (3, -1))
            settled = settled.where((settled != DONE) | is_at_rest(path, tolerances)[:, None], Failure.UNSETTLED)
            result, status = self.routine(torch.cat([fixed, path[:, -1]], 1), series)
            result = result.where(settled <= NO_SOLUTION, torch.nan)
            status = status.where(settled == DONE, settled)
        if subjects > 1:
            result = result.reshape(subjects, rows, self.width).transpose(0, 1).flatten(1)
        return result, status


def settling_times(times: np.ndarray) -> np.ndarray:
    return STEADY_HORIZON * (times[-1] or 1) * np.array([0, 0.5, 1])


def is_at_rest(path: Tensor, tolerances: Tolerances) -> Tensor:
    """From the states at the `settling_times`, (rows, 3, states)."""
    _, middle, end = path.detach().unbind(1)
    largest = path.detach().abs().amax((1, 2))[:, None]
    allowed = tolerances.rtol * end.abs() + tolerances.floor * largest + tolerances.atol
    return ((end - middle).abs() <= _AT_REST * allowed).all(1)

"""Records the functions of many data sets, and shares their solves out among cohorts and twins."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from torchcal.models.ode.cohort import Cohort, Subject, alike
from torchcal.models.ode.inputs import Readings, Solver
from torchcal.models.ode.system import Recorder, Recording, System
from torchcal.models.ode.twin import Twin
from torchcal.modes import making_constants
from torchcal.sequential.surroundings import surroundings


class Plan:
    """The results of `cohorts` and then `twins` lie end to end, and `places` picks the readings from them.

    Args:
        readings: One for each data set. Its number stands for it below.
        inputs: The number of columns of θ.
    """

    def __init__(self, readings: Sequence[Readings], inputs: int, solver: Solver) -> None:
        recorder = Recorder(inputs)
        self.readings = readings
        self.recordings = [recorder.record(r) for r in readings]
        self.captured = recorder.captured
        self.watch = Watch(readings, self.recordings)
        self.cohorts: list[Cohort] = []
        self.twins: list[Twin] = []
        self.width = 0

        native: dict[tuple[System, bool], list[int]] = defaultdict(list)
        slow: dict[Hashable, list[int]] = defaultdict(list)
        for i, (r, recording) in enumerate(zip(readings, self.recordings, strict=True)):
            if recording.system is None or recording.obstacle or solver == "torchdiffeq":
                slow[r.experiment.identity].append(i)
            else:
                native[recording.system, r.experiment.equations.is_steady].append(i)
        places = self.add_cohorts(native, solver)
        for numbers in slow.values():
            places |= self.add_twin(numbers)
        with making_constants():
            self.places = torch.from_numpy(np.concatenate([places[i] for i in range(len(readings))]))

    @property
    def why_slow(self) -> str:
        """Why there are twins."""
        return " and ".join(dict.fromkeys(r.obstacle for r in self.recordings if r.obstacle)) or "that was asked for"

    def add_cohorts(self, sharing: dict[tuple[System, bool], list[int]], solver: Solver) -> dict[int, np.ndarray]:
        """Data sets with equal systems are one subject. Returns each one's places."""
        subjects = [
            Subject(
                replace(system, outputs=tuple(dict.fromkeys(self.recordings[i].output for i in numbers))),
                np.unique(np.concatenate([self.readings[i].elapsed for i in numbers])),
                is_steady,
            )
            for (system, is_steady), numbers in sharing.items()
        ]
        data_sets = list(sharing.values())
        places = {}
        for members in alike(subjects):
            self.cohorts.append(Cohort(list(members.values()), solver))
            for subject, (system, times, _) in members.items():
                for i in data_sets[subject]:
                    first_outputs = self.width + np.searchsorted(times, self.readings[i].elapsed) * len(system.outputs)
                    places[i] = first_outputs + system.outputs.index(self.recordings[i].output)
                self.width += self.cohorts[-1].width
        return places

    def add_twin(self, numbers: Sequence[int]) -> dict[int, np.ndarray]:
        self.twins.append(Twin([self.readings[i] for i in numbers], self.recordings[numbers[0]].system))
        places = {}
        for i in numbers:
            places[i] = self.width + np.arange(len(self.readings[i].elapsed))
            self.width += len(places[i])
        return places


class Watch:
    """Notices when a function has come to do something else than was recorded, as by a change to a global."""

    def __init__(self, readings: Sequence[Readings], recordings: Sequence[Recording]) -> None:
        self.sources = [[*r.experiment.sources(), r.output] for r in readings]
        self.traced = [traced for recording in recordings for traced in recording.traced]
        # Tracing is too slow to repeat for every data set. One stands for all that call the very same functions.
        standing = {_functions(r): recording for r, recording in zip(readings, recordings, strict=True)}
        self.sample = list({traced.fn: traced for r in standing.values() for traced in r.traced}.values())
        self.around = self.described()

    def described(self) -> Hashable:
        around = surroundings(self.sources, keeps_constants=True)
        return around and (around.description, *map(id, around.inputs))

    def is_current(self, checks_all: bool) -> bool:
        around = self.described()
        if around is not None and around == self.around and not checks_all:
            return True
        self.around = around
        return all(traced.is_current() for traced in (self.traced if checks_all or around else self.sample))


def _functions(readings: Readings) -> Hashable:
    equations = readings.experiment.equations
    functions = [equations.rhs, readings.output, *equations.parts]
    return tuple(id(fn) for fn in functions if callable(fn) and fn not in equations.params)

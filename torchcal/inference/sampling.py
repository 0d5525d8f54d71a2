"""The one entry to all samplers."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch

from torchcal.errors import InputError
from torchcal.inference.approximate import variational
from torchcal.inference.automatic import Automatic
from torchcal.inference.checkpoint import Checkpoint
from torchcal.inference.convergence import Run
from torchcal.inference.judging import judged, probed
from torchcal.inference.posterior import Posterior
from torchcal.inference.request import Request
from torchcal.inference.runner import METHODS, RESUMABLE, Runner
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.ledger import Ledger
from torchcal.inference.targets.of_problem import ProblemSubject
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.ranks import SharedTarget
from torchcal.inference.targets.rungs import Rung
from torchcal.inference.targets.subject import Subject
from torchcal.inference.targets.target import Init, Target
from torchcal.inference.tempered import sampler as tempered
from torchcal.io import PathLike
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.problem.moving import moved
from torchcal.progress import progress_bar
from torchcal.seeds import Seed, integer_seed
from torchcal.verdict import warn_unless_converged

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_LEAST = 100
_LEAST_SECONDS_FOR_COMPILING = 120  # which cannot be interrupted


class SampleOptions(TypedDict, total=False):
    """The arguments of `sample` that other functions pass on to it."""

    ess: float
    chains: int | None
    max_evaluations: float | None
    max_seconds: float | None
    init: Init | None
    checkpoint: PathLike | None
    device: str | torch.device | None
    fabric: "Fabric | None"
    progress: bool


@torch.no_grad()
def sample(
    problem: Problem | Callable[..., object],
    method: str = "auto",
    seed: Seed = None,
    ess: float = 4000,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    chains: int | None = None,
    max_evaluations: float | None = None,
    max_seconds: float | None = None,
    init: Init | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    fabric: "Fabric | None" = None,
    guide: variational.GuideLike | None = None,
    progress: bool = True,
) -> Posterior:
    """Draws from the posterior until every parameter has enough effective samples and the chains agree.

        posterior = tc.sample(problem, seed=0)
        posterior = tc.sample(pyro_model, args=(x,), kwargs={"y": y})

    Args:
        problem: A `tc.Problem`, or a Pyro model.
        method: "auto" picks one of the next two. "tempered" starts from the whole prior and crosses between modes.
            "hmc" is the fastest for many parameters, and "nuts" is Pyro's sampler. "laplace" and "svi" correct an
            approximation by importance sampling.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that every parameter must reach.
        args, kwargs: The arguments of a Pyro model.
        chains: How many to run. By default the method chooses.
        max_evaluations: For all but "laplace" and "svi", the most points at which the density is computed.
        max_seconds: After about this long, the draws so far are returned with their verdict.
        init: A start: θ, rows of θ, or values by name.
        checkpoint: For all but "laplace" and "svi", a file that keeps the run's state. The same call resumes from it,
            and one with a larger `ess` or budget goes on.
        device: Where to run a problem, such as "cuda". By default where it is.
        fabric: A launched Lightning Fabric, whose ranks share the work.
        guide: For "svi": "full-rank", "flow", or one of Pyro's autoguides, as a class or an instance.
        progress: Whether to show a progress bar.

    Returns:
        A `Posterior`. One that has not converged comes with a warning, and its `verdict` says why.
    """
    deadline = time.monotonic() + _checked_seconds(max_seconds)
    _check(method, ess, chains, max_evaluations, checkpoint)
    if guide is not None and method != "svi":
        raise InputError(f'guide= belongs to method="svi", not to {method!r}.')
    if device is None and fabric is not None and isinstance(problem, Problem):
        device = fabric.device
    with _subject(problem, args, kwargs, device) as subject:
        target = Target(subject) if fabric is None or fabric.world_size == 1 else SharedTarget(subject, fabric)
        if max_seconds is not None and max_seconds < _LEAST_SECONDS_FOR_COMPILING:
            target.ladder.ceiling = min(target.ladder.ceiling, Rung.RECORDED)
        runner = Runner(target, ess, chains, max_evaluations, deadline, guide, progress)
        fit = _Fit(runner, method, seed, init, checkpoint)
        run, used_method, used_seed, target.ledger = target.lead(fit) if isinstance(target, SharedTarget) else fit()
        posterior = judged(run, target, used_method, used_seed, ess)
    if fabric is None or fabric.global_rank == 0:
        warn_unless_converged(posterior.verdict, "The fit", stacklevel=3)
    return posterior


@dataclass
class _Fit:
    """One call of `sample`, on the rank that leads it."""

    runner: Runner
    method: str
    seed: Seed
    init: Init | None
    checkpoint: PathLike | None

    def __call__(self) -> tuple[Run, str, int, Ledger]:
        """The run, with the method and the seed that it used."""
        target = self.runner.target
        store = Checkpoint(self.checkpoint)
        stored = store.stored.get("settings", {})
        seed = stored.get("seed") if self.seed is None else self.seed
        seed = int(seed) if isinstance(seed, Integral) else integer_seed(seed)
        if self.init is not None:
            target.start_at(self.init)
        if self.method == "auto":
            method, run = Automatic(self.runner, seed, store)()
        else:
            method = self.method
            run = self.runner.run(method, seed, store)
        return self._closed(run, seed), method, seed, target.ledger.without_tensors()

    def _closed(self, run: Run, seed: int) -> Run:
        """With what there is to say about how it ended."""
        runner = self.runner
        target = runner.target
        abandoned = target.ledger.abandoned
        going_on = "" if self.checkpoint is None else ", and the same call goes on from the checkpoint"
        if target.ladder.obstacle:
            verb = "compiled" if target.ladder.ceiling > Rung.EAGER else "recorded"
            target.ledger.notes = [
                *target.ledger.notes,
                f"It would run faster {verb}, but {target.ladder.obstacle[:160]}",
            ]
        if runner.is_late:
            advice = f"The time ran out. Raise max_seconds={going_on}."
            if target.ledger.overdrawn:  # its moves were refused for that alone
                complaint = f"These are not yet draws of the posterior. {advice}"
                return Run(run.theta, run.diverging, complaints=[complaint], is_void=True)
            target.ledger.notes = [advice, *target.ledger.notes]
            target.budget = math.inf if runner.max_evaluations is None else runner.max_evaluations - abandoned
        elif target.ledger.overdrawn:
            budget = target.budget + abandoned
            complaint = f"The budget of {budget:.0f} evaluations ran out. Raise max_evaluations={going_on}."
            return replace(run, complaints=[*run.complaints, complaint])
        return probed(run, target, seed, {})


def _checked_seconds(max_seconds: object) -> float:
    if max_seconds is None:
        return math.inf
    if not isinstance(max_seconds, Real) or not float(max_seconds) > 0:
        raise InputError(f"max_seconds must be a positive number, not {max_seconds!r}.")
    return float(max_seconds)


def _check(method: str, ess: object, chains: object, max_evaluations: object, checkpoint: object) -> None:
    if not isinstance(method, str):
        raise InputError("The second argument is the method. A Pyro model's own arguments go in args=(x, y).")
    if method not in METHODS:
        raise InputError(f"The method {method!r} is not one of {', '.join(METHODS)}.")
    if not isinstance(ess, Real) or not 0 < float(ess) < math.inf:
        raise InputError(f"ess must be a positive number, not {ess!r}.")
    if chains is not None and (not isinstance(chains, Integral) or chains < 4):
        raise InputError(f"chains must be a whole number of 4 or more, so that they can be compared; got {chains!r}.")
    if max_evaluations is not None and not (isinstance(max_evaluations, Real) and float(max_evaluations) >= _LEAST):
        raise InputError(f"max_evaluations must be a number of {_LEAST} or more, not {max_evaluations!r}.")
    if checkpoint is not None and method not in RESUMABLE:
        raise InputError(f"checkpoint= is for the methods {', '.join(RESUMABLE)}, not for {method!r}.")


@contextmanager
def _subject(
    problem: object, args: Sequence[object], kwargs: Mapping[str, object] | None, device: str | torch.device | None
) -> Iterator[Subject]:
    if isinstance(problem, Problem):
        if len(args) or kwargs:
            raise InputError("args= and kwargs= are for a Pyro model. A Problem holds its own data.")
        with moved(problem, device):
            yield ProblemSubject(problem)
        return
    if not callable(problem) or type(problem).__module__.startswith("torchcal."):
        raise InputError(
            f"Expected a Problem or a Pyro model, not {type(problem).__name__}. Build it with tc.Problem([constraint])."
        )
    if not isinstance(args, tuple | list):
        raise InputError(f"args= is a tuple of the model's arguments, such as (x,), not a {type(args).__name__}.")
    if device is not None:
        raise InputError("device= is for a Problem. A Pyro model runs where its tensors are.")
    yield PyroSubject(problem, args, kwargs or {})


@torch.no_grad()
def sample_together(
    problems: Sequence[Problem],
    seed: Seed = None,
    ess: float = 1000,
    *,
    weights: Sequence[float] | None = None,
    fixed: Mapping[Parameter, np.ndarray] | None = None,
    progress: bool = True,
) -> list[Posterior]:
    """Independent tempered fits of problems with the same parameters, advanced as one batch.

    Args:
        problems: One for each fit. The fits of a problem that is listed several times share each call of its density.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that each fit aims for.
        weights: For each fit, the power to which its likelihood is raised.
        fixed: Maps parameters to the value at which each fit holds them.
        progress: Whether to show a progress bar.

    Returns:
        A `Posterior` for each fit, without derived quantities.
    """
    seed = integer_seed(seed)
    if fixed and problems[0].prior.levels:
        raise InputError("Parameters cannot be held fixed in a problem with given=, or with a prior that is no box.")
    targets = {problem: Target(problem) for problem in problems}
    columns = {
        int(column): values
        for p, draws in (fixed or {}).items()
        for column, values in zip(problems[0].columns(p), np.reshape(draws, (len(problems), -1)).T, strict=True)
    }
    fits = FitBatch([targets[problem] for problem in problems], weights, columns)
    with progress_bar(f"{len(problems)} fits", None, progress) as bar:
        runs = tempered.run_all(fits, Request(ess, None, seed, lambda: False, bar, Checkpoint()))
    posteriors = []
    for i, (run, target) in enumerate(zip(runs, fits.targets, strict=True)):
        held = {column: values[i] for column, values in columns.items()}
        run = probed(run, target, seed, held, float(fits.weights[i]), len(fits.members[target]))
        posteriors.append(judged(run, target, "tempered", seed, ess, held))
    if failed := [posterior for posterior in posteriors if not posterior.converged]:
        warn_unless_converged(failed[0].verdict, f"{len(failed)} of {len(posteriors)} fits", stacklevel=3)
    return posteriors

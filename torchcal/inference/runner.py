"""Runs one sampler after another on a target, within the limits of one call."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchcal.inference.approximate import laplace, variational
from torchcal.inference.checkpoint import Checkpoint
from torchcal.inference.convergence import Run
from torchcal.inference.hamiltonian import hmc, nuts
from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered import sampler as tempered
from torchcal.inference.tempered.budget import default_budget
from torchcal.progress import progress_bar

_SAMPLERS: dict[str, Callable[..., Run]] = {
    "tempered": tempered.run,
    "hmc": hmc.run,
    "nuts": nuts.run,
    "svi": variational.run,
    "laplace": laplace.run,
}
METHODS = ("auto", *_SAMPLERS)
RESUMABLE = ("auto", "tempered", "hmc", "nuts")


@dataclass
class Runner:
    target: Target
    ess: float
    chains: int | None
    max_evaluations: float | None
    deadline: float  # by `time.monotonic`
    guide: variational.GuideLike | None
    progress: bool
    is_late: bool = False

    def run(
        self, method: str, seed: int, store: Checkpoint, can_hand_over: bool = False, known: Tensor | None = None
    ) -> Run:
        """The last two arguments are those of `Request`."""
        target = self.target
        budget = math.inf if self.max_evaluations is None else float(self.max_evaluations)
        if method == "tempered" and self.max_evaluations is None:
            budget = default_budget(self.ess, target.subject.differentiable)
        settings = {
            "method": method,
            "seed": seed,
            "ess": float(self.ess),
            "chains": self.chains and int(self.chains),
            "max_evaluations": budget,
            "can_hand_over": can_hand_over,
            "device": target.like.device.type,
            "dtype": str(target.like.dtype),
            "init": None if target.init is None else target.theta(target.init).tolist(),
        }
        store.bind(target, settings)
        if self.max_evaluations is not None:
            budget -= (store.ledger if store.resumed else target.ledger).abandoned
        if method in RESUMABLE:
            target.budget = np.floor(budget).item()

        def exhausted() -> bool:
            if time.monotonic() > self.deadline and not self.is_late:
                self.is_late = True
                store.freeze()
                target.budget = target.evaluations if method in RESUMABLE else math.inf
            return self.is_late or target.evaluations >= budget

        options = {} if self.guide is None else {"guide": self.guide}
        with store, progress_bar(method, None, self.progress) as bar:
            request = Request(self.ess, self.chains, seed, exhausted, bar, store, can_hand_over, known)
            return _SAMPLERS[method](target, request, **options)

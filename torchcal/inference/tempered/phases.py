"""The states of the default sampler. A run is in one of them between any two steps, and a checkpoint is that state.

Starting → Annealing → Refining → Surveying → Sampling → Finished
    ↑                      ↑───────────┘         │  much of the posterior lies beyond the particles
    │                      ↑─────────────────────┤  the mixture was too poor a guide, or one population missed a little
    └────────────────────────────────────────────┘  the populations disagree grossly
"""

from dataclasses import dataclass
from typing import get_args

import numpy as np
from torch import Tensor

from torchcal.inference.convergence import Run
from torchcal.inference.targets.state import State
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.mixture import Mixture
from torchcal.inference.tempered.moves import Populations
from torchcal.inference.tempered.outskirts import Outskirts, Survey


@dataclass(frozen=True)
class History:
    """What lasts from one round to the next. A round is one passage from the prior to the chains."""

    particles: int  # in each population, in this round
    rounds: int = 0  # begun so far
    lessons: tuple[Tensor, ...] = ()  # earlier chains' draws, to which every later mixture is fitted too
    log_z_gap: np.ndarray | None = None  # between each fit's populations, before they learnt from each other
    follows_others: bool = False  # the first lesson is from another sampler's chains, which may be in separate modes


@dataclass(frozen=True)
class Round:
    """What lasts from the end of annealing to the end of its round."""

    beta_reached: np.ndarray  # by each fit; below 1 if annealing was cut short
    # Fitted a little before β = 1, where small modes and the mouths of funnels hold more particles.
    broad_mixture: Mixture
    refits: int = 0  # returns to `Refining` because the chains were slow
    catch_ups: int = 0  # and because a survey found much of the posterior elsewhere


@dataclass(frozen=True)
class Starting:
    """Particles are about to be drawn from the prior."""

    history: History


@dataclass(frozen=True)
class Annealing:
    """β rises in stages from 0 to 1. Within a stage, sweeps of moves make the particles forget where they were."""

    history: History
    populations: Populations
    z_below_one: Tensor  # each population's z in its last few stages below β = 1
    origin: State  # the particles at the start of this stage
    stage: int = 0
    sweep: int = 0  # within the stage; 0 once the stage is over
    memory: float = 1.0  # the particles' correlation with their `origin`


@dataclass(frozen=True)
class Refining:
    """The particles move at β = 1 while a richer mixture is fitted to them."""

    history: History
    round: Round
    populations: Populations
    visited: tuple[Tensor, ...]  # their z at the start, and after each sweep
    acceptance: float | None = None  # of jumps under the previous mixture


@dataclass(frozen=True)
class Surveying:
    """Surveyors look for mass that the mixture lacks. It then gets components there, and may be surveyed again."""

    history: History
    round: Round
    populations: Populations
    survey: Survey


@dataclass(frozen=True)
class Sampling:
    """Chains that started at some of the particles run with a fixed kernel. Only their draws are reported."""

    history: History
    round: Round
    populations: Populations  # as refining left them, in case it has to go on
    chains: Chains
    ideal_length: float  # of a chain, if its draws were independent
    goal: int  # the length at which the chains are next reviewed
    outskirts: Outskirts | None = None  # as the last survey found them


@dataclass(frozen=True)
class Finished:
    """It is never stored: a checkpoint keeps the chains, which a later call may want longer."""

    runs: tuple[Run, ...]  # one for each fit


Phase = Starting | Annealing | Refining | Surveying | Sampling | Finished


@dataclass(frozen=True)
class Snapshot:
    """All that a run needs to go on."""

    phase: Phase
    random: Tensor  # the generator's state
    reference: Mixture | None  # what stands for the prior in a run from a given start: see `from_start`


KINDS = (*get_args(Phase), Snapshot, History, Round, Populations, Survey, Outskirts, Chains, Mixture)

"""Reads a checkpoint of format 1, which kept the attributes of the sampler's four objects."""

from dataclasses import replace

from torchcal.inference.checkpoint import Attributes
from torchcal.inference.targets.state import State
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.moves import Populations
from torchcal.inference.tempered.phases import Annealing, History, Phase, Refining, Round, Sampling, Snapshot, Starting


def upgraded(sampler: Attributes, moves: Attributes, annealing: Attributes, chains: Attributes) -> Snapshot:
    return Snapshot(_phase(sampler, moves, annealing, chains), moves["generator"], sampler["reference"])


def _phase(sampler: Attributes, moves: Attributes, annealing: Attributes, chains: Attributes) -> Phase:
    history = History(sampler["particles"], sampler["rounds"], tuple(sampler["learnt"]), sampler["apart_log_z"])
    if sampler["phase"] == "starting":
        return Starting(history)

    def populations(particles: State, adapting: bool) -> Populations:
        names = ("beta", "mixture", "stride", "step", "acceptance", "root", "redraws")
        tuning = {name: moves[name] for name in names if name in moves}  # before the first stage it had no mixture
        return replace(Populations.at_prior(particles), **tuning, adapting=adapting)

    if sampler["phase"] == "annealing":
        start = Annealing(history, populations(annealing["state"], True), annealing["warmer"], annealing["state"])
        names = ("origin", "stage", "sweep", "memory")
        return replace(start, **{name: annealing[name] for name in names if name in annealing})
    this_round = Round(sampler["reached"], sampler["guard"], sampler["refits"])
    refined = populations(sampler["state"], True)
    if sampler["phase"] == "refining":
        acceptance = sampler["acceptance"] if sampler["acceptance"] >= 0 else None
        return Refining(history, this_round, refined, tuple(sampler["visited"]), acceptance)
    # A run that was done has its chains too, and their review ends it again.
    draws = (tuple(chains[name]) for name in ("z", "log_ratios", "proposed", "diverged"))
    running = Chains(populations(chains["state"], False), chains["jumps"], chains["kept"], *draws)
    return Sampling(history, this_round, refined, running, sampler["least"], sampler["goal"])

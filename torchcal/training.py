"""A problem under Lightning's Trainer, for its checkpoints, loggers and accelerators."""

import itertools
import math
from typing import Unpack, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.utils.data import DataLoader

from torchcal.arrays import StateDict
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample
from torchcal.inference.approximate.laplace import peaks
from torchcal.inference.approximate.variational import Guide, checked_kind
from torchcal.inference.sampling import SampleOptions
from torchcal.inference.targets.target import Target
from torchcal.problem import Problem
from torchcal.seeds import Seed, torch_generator


class LightningFit(LightningModule):
    """Trains a guide, together with any networks in the problem, by maximising the ELBO.

    The data are the problem's, so the Trainer needs no loader. The learning rate falls to zero over the run.

    Args:
        problem: A `tc.Problem`.
        guide: "full-rank" or "flow". With None, the networks and the parameters' held values are trained to the
            posterior's mode.
        lr: Adam's learning rate at the start.
        particles: The draws from the guide in each step.
        steps_per_epoch: The optimiser's steps in one of the Trainer's epochs.
        seed: An integer that makes the training repeatable.
    """

    def __init__(
        self,
        problem: Problem,
        guide: str | None = "full-rank",
        lr: float = 0.02,
        particles: int = 32,
        steps_per_epoch: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="problem")
        self.problem = problem
        self.lr = lr
        self.particles = particles
        self.steps_per_epoch = steps_per_epoch
        self.seed = seed
        self.guide = None if guide is None or not problem.ndim else self._initial_guide(checked_kind(guide))

    def _networks(self) -> list[Tensor]:
        held = set(self.problem.held.parameters())
        return [weights for weights in self.problem.parameters() if weights not in held and weights.requires_grad]

    def _initial_guide(self, kind: str) -> Guide:
        if not self._networks():
            peak = peaks(Target(self.problem), self.seed)[0]
            return Guide(peak.z, peak.root, kind, self.seed)
        # The peak under an untrained network says nothing of where the posterior will be.
        held = torch.cat([p.value.reshape(-1) for p in self.problem.params]).to(self.problem.probes)
        centre = self.problem.prior.bijection.inverse(held)
        return Guide(centre, torch.ones_like(centre).diag(), kind, self.seed)

    def train_dataloader(self) -> DataLoader[int]:
        steps = cast(torch.utils.data.Dataset[int], range(self.steps_per_epoch * self.trainer.world_size))
        return DataLoader(steps, batch_size=None, generator=torch.Generator())

    def training_step(self, *_: object) -> Tensor:
        if self.guide is None:
            loss = self.problem()
        else:
            # Seeded by the step, so that a resumed run repeats an unbroken one and processes draw different particles.
            rng = np.random.default_rng([self.seed, self.global_step, self.global_rank])
            loss = -self.guide.elbo(Target(self.problem), self.particles, torch_generator(rng, self.device)).mean()
            loss = loss + sum(0 * raw.sum() for raw in self.problem.held.parameters())  # DDP wants every weight used
        if not loss.isfinite():
            raise InputError(
                f"The posterior is zero wherever step {self.global_step} looked. "
                "Lower lr, or bound the parameters to where the model is defined."
            )
        self.log("loss", loss, prog_bar=True)
        return loss

    def _own_weights(self) -> list[Tensor]:
        return list((self.problem.held if self.guide is None else self.guide).parameters())

    def on_load_checkpoint(self, checkpoint: StateDict) -> None:
        """A `checkpoint` of version 1 lacks the weights of fitted modules, which join its optimiser afresh."""
        saved = {weights for name, weights in self.named_parameters() if name in checkpoint["state_dict"]}
        is_stored = [True] * len(self._own_weights()) + [weights in saved for weights in self._networks()]
        for optimiser in checkpoint.get("optimizer_states", []):
            (group,) = optimiser["param_groups"]
            if len(group["params"]) == sum(is_stored):
                stored = iter(group["params"])
                unused = itertools.count(len(is_stored))
                group["params"] = [next(stored if was_trained else unused) for was_trained in is_stored]

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimiser = torch.optim.Adam([*self._own_weights(), *self._networks()], lr=self.lr, betas=(0.9, 0.99))
        steps = self.trainer.estimated_stepping_batches
        steps = steps if steps > 0 else math.inf
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def posterior(self, seed: Seed = None, **options: Unpack[SampleOptions]) -> Posterior:
        """Draws from the guide, corrected and checked by `tc.sample(method="svi")` with this `seed` and `options`."""
        if self.guide is None:
            raise InputError("This fit has no guide. For the posterior under its networks, use tc.sample(problem).")
        return sample(self.problem, "svi", seed, guide=self.guide, **options)

"""One fit on several processes: rank 0 runs the sampler, and every rank evaluates a share of each batch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.devices import for_collective
from torchcal.errors import InputError
from torchcal.inference.targets.identity import reproduces
from torchcal.inference.targets.rungs import Rung
from torchcal.inference.targets.state import State
from torchcal.inference.targets.subject import Subject
from torchcal.inference.targets.target import Target
from torchcal.parameters.centring import Centring

if TYPE_CHECKING:
    from lightning.fabric import Fabric

Result = TypeVar("Result")


# A message is its kind and any content. The other ranks offer this one to a broadcast, and get rank 0's instead.
_LISTENING: tuple[str, Any] = ("listening", None)


class SharedTarget(Target):
    """`fabric` is a launched Lightning Fabric."""

    def __init__(self, subject: Subject, fabric: "Fabric") -> None:
        super().__init__(subject)
        self.ladder.ceiling = Rung.EAGER  # ranks pay when the model is the cost, and every call waits for them
        self.fabric = fabric
        self.local = Target(subject)
        self.gathering = False
        probed = self.local(as_tensor([[0.0], [0.5]], self.like).expand(-1, self.ndim), gradient=False)
        mark, rows = fabric.broadcast((subject.fingerprint(), [values.cpu() for values in probed[:3]]))
        is_same = mark == subject.fingerprint() and reproduces(self.local.evaluate, [v.to(self.like) for v in rows])
        if not self._from_all(self.like.new_tensor(is_same)).all():
            raise InputError("The ranks hold different problems. Build the same one on each, with a fixed seed if any.")
        self.evaluations += 4 * fabric.world_size

    def evaluate(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = False) -> State:
        self.evaluations += len(z)
        centring = torch.stack(self.centring).cpu()
        request = z.detach().cpu(), as_tensor(beta, z).expand(len(z)).cpu(), gradient, centring
        self.fabric.broadcast(("evaluate", request))
        return self._gathered(*request)

    def _from_all(self, own: Tensor) -> Tensor:
        """(ranks, ...)"""
        return cast(Tensor, self.fabric.strategy.all_gather(for_collective(own))).to(own.device)

    def _gathered(self, z: Tensor, beta: Tensor, gradient: bool, centring: Tensor) -> State:
        z = z.to(self.like)
        beta = beta.to(self.like)
        self.local.recentre(Centring(*centring.to(self.like)))
        self.gathering = True
        size = self.fabric.world_size
        rank = self.fabric.global_rank
        share = z.new_zeros(-(-len(z) // size), 2 + z.shape[1])
        if len(own := z[rank::size]):
            share[: len(own)] = torch.column_stack(self.local.evaluate(own, beta[rank::size], gradient)[1:])
        whole = self._from_all(share).transpose(0, 1).flatten(0, 1)[: len(z)]
        self.gathering = False
        return State(z, whole[:, 0], whole[:, 1], whole[:, 2:])

    def lead(self, work: Callable[[], Result]) -> Result:
        """Does the work on rank 0 while the others serve it, and gives every rank the result."""
        if self.fabric.global_rank == 0:
            try:
                result = work()
            except Exception as error:
                if not self.gathering:  # otherwise the others are not listening, and end when this process does
                    self.fabric.broadcast(("failed", str(error)))
                raise
            return self.fabric.broadcast(("done", result))[1]
        while True:
            kind, content = self.fabric.broadcast(_LISTENING)
            if kind == "failed":
                raise InputError(f"Rank 0 stopped: {content}")
            if kind == "done":
                return content
            self._gathered(*content)

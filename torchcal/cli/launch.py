"""Joins the ranks that torchrun started."""

import atexit
import os
from datetime import timedelta
from typing import TYPE_CHECKING

from torchcal.errors import InputError

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def launched(device: str | None) -> "Fabric | None":
    """A Lightning Fabric over those ranks, each with its own `device`; or None for a process on its own."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        return None
    import torch.distributed
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Under torchrun the device is cpu or cuda, and each rank takes its own; got {device!r}.")
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    # Ranks on GPUs also sum tensors that are on the CPU. A rank waits for the slowest, however long that takes.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    strategy = DDPStrategy(process_group_backend=backend, timeout=timedelta(days=30))
    fabric = Fabric(
        accelerator=device or "cpu", strategy=strategy, devices=local, num_nodes=int(os.environ["WORLD_SIZE"]) // local
    )
    fabric.launch()
    # A group that is still open at exit can abort its rank, and torchrun then ends rank 0 while that is writing.
    atexit.register(torch.distributed.destroy_process_group)
    return fabric

"""Which kernels run on the GPU."""

import torch

from torchcal.ops import backend, factors, machine, radial, voxel, woods_saxon

KERNELS = (radial.KERNEL, woods_saxon.KERNEL, factors.KERNEL, voxel.KERNEL, machine.KERNEL)


def cuda_status() -> str:
    """Whether CUDA tensors reach the native kernels, and if not, why. It tries each kernel."""
    if obstacles := backend.cuda_obstacles():
        return "not active: " + "; ".join(obstacles)
    return status_on(torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name())


def status_on(device: torch.device, hardware: str) -> str:
    faults = {kernel.name: kernel.fault(device) for kernel in KERNELS}
    failed = [f"{name} is not active, as {fault}" for name, fault in faults.items() if fault]
    if not failed:
        return f"active on {hardware}, and checked against their twins"
    return f"{len(failed)} of {len(faults)} fail on {hardware}: " + "; ".join(failed)

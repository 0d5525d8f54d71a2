"""`torchcal doctor`: what is installed, and which kernels run."""

import platform
from importlib.metadata import version
from importlib.util import find_spec

import torch

from torchcal import ops
from torchcal.execution.graphs import graph_status
from torchcal.ops import trial

_PACKAGES = (
    "torchcal",
    "torch",
    "pyro-ppl",
    "gpytorch",
    "torchdiffeq",
    "lightning",
    "numpy",
    "scipy",
    "arviz-stats",
)
_EXTRAS = {"arviz": ("arviz",), "cryoem": ("mrcfile", "starfile", "cryosparc")}


def doctor() -> int:
    facts = {"Python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
    for extra, modules in _EXTRAS.items():
        facts[f"[{extra}]"] = "installed" if all(map(find_spec, modules)) else "not installed"
    facts["CPU kernels"] = f"{ops.cpu_kernels()}, {torch.get_num_threads()} thread(s)"
    facts["CUDA kernels"] = ops.cuda_status()
    if torch.cuda.is_available():
        facts["CUDA graphs"] = graph_status(torch.device("cuda", torch.cuda.current_device()))
    if trial.failures:
        facts["Given way"] = "; ".join(f"{part}: {reason}" for part, reason in trial.failures.items())
    for name, fact in facts.items():
        print(f"{name:<14}{fact}")
    return 0

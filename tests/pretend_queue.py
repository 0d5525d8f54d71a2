"""The pretend device's queue of work: what is launched on it, when the host waits for it, and its graphs.

`AS_IN_CUDA` are names of `torch.cuda`, so that the library's own code for CUDA graphs runs here. As on CUDA, a
capture runs nothing, keeps addresses and the CPU's numbers as they were, and is spoilt if the host waits.
"""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

AS_IN_CUDA = (
    *("CUDAGraph", "graph_pool_handle", "Stream", "current_stream", "stream", "device", "default_generators"),
    *("synchronize", "get_sync_debug_mode", "set_sync_debug_mode"),
)


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator. A whole graph is one, named "graph"
    waits: Counter = field(default_factory=Counter)  # by operator and the library's line that called it
    replayed: int = 0  # operators within the graphs that were launched
    captures: int = 0


_counting = []
_state = SimpleNamespace(graph=None, sync_debug_mode=0, is_generator_stuck=False)


@contextmanager
def counting():
    _counting.append(counts := Counts())
    try:
        yield counts
    finally:
        _counting.pop()


def capturing():
    return _state.graph


def launch(name):
    for counts in [] if capturing() else _counting:
        counts.launches[name] += 1


def wait(name):
    if graph := capturing():
        graph.is_spoilt = True
        raise RuntimeError(f"CUDA error: {name} is not permitted when stream is capturing")
    if _state.sync_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    if _counting:
        ours = (frame for frame, _ in traceback.walk_stack(None) if "/torchcal/" in frame.f_code.co_filename)
        place = next((f"{frame.f_code.co_filename.rpartition('torchcal/')[2]}:{frame.f_lineno}" for frame in ours), "")
        for counts in _counting:
            counts.waits[f"{name} at {place}"] += 1


def draw_from_the_default_generator():
    if _state.is_generator_stuck:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")


class CUDAGraph:
    def __init__(self):
        self.work = []  # functions of nothing
        self.undoing = []  # what takes back the effects of running them once, which finding their shapes needed
        self.kept = []
        self.is_spoilt = False

    def capture_begin(self, pool, capture_error_mode):
        self.random = torch.get_rng_state()
        _state.graph = self

    def capture_end(self):
        _state.graph = None
        for undo in reversed(self.undoing):
            undo()
        self.undoing = []
        torch.set_rng_state(self.random)
        if self.is_spoilt:
            _state.is_generator_stuck = True  # as in torch 2.11
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        for counts in _counting:
            counts.captures += 1

    def replay(self):
        launch("graph")
        for counts in _counting:
            counts.replayed += len(self.work)
        with torch.inference_mode():
            for work in self.work:
                work()


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


current_stream = Stream
stream = device = nullcontext
graph_pool_handle = object
default_generators = [
    SimpleNamespace(
        get_state=torch.get_rng_state,
        set_state=torch.set_rng_state,
        clone_state=object,
        graphsafe_set_state=lambda state: setattr(_state, "is_generator_stuck", False),
    )
]


def synchronize(device=None):
    wait("synchronize")


def get_sync_debug_mode():
    return _state.sync_debug_mode


def set_sync_debug_mode(mode):
    _state.sync_debug_mode = mode

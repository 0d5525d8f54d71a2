"""Steps that are captured once as CUDA graphs, and then launched whole.

A step is `carry, output = step(carry, *given)`, on nested tuples of tensors and plain values. A graph holds for one set
of shapes and plain values. It repeats the step's kernels and none of its Python, so whatever varies must be an
argument, and the step may not wait for the device.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torchcal.devices import Pace, going_at
from torchcal.errors import brief
from torchcal.internals import stop_allocating_to_pool, tree_flatten, tree_map
from torchcal.modes import exclusive
from torchcal.ops import trial

Carry = TypeVar("Carry")
Output = TypeVar("Output")
Tree = TypeVar("Tree")
Step = Callable[..., tuple[Carry, Output]]
Changed = Callable[[], Sequence[Tensor]]  # lists the tensors that a step writes into, such as an optimiser's

_MOST_GRAPHS = 8  # each keeps all the memory that its step needs
_WAITED = "called a synchronizing CUDA operation"
_SPOILT: list[object] = []  # graphs that torch's allocator may still refer to


class GraphError(Exception):
    """A step cannot be captured, or its graph does something else."""


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def go_without(device: torch.device, reason: str) -> None:
    """Warns once that steps run eagerly on a device that has graphs, and notes it for `torchcal doctor`."""
    if has_graphs(device):
        trial.give_way(f"a CUDA graph on {device}", reason)


class Replayer:
    """Runs steps on one accelerator: eagerly the first time, and from then on as graphs that have passed their check.

    After one has failed, it makes no more.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captures = has_graphs(device)
        self.warmed_up: set[Hashable] = set()
        self.graphs: dict[Hashable, Graph] = {}

    def __call__(
        self, name: Hashable, step: Step[Carry, Output], times: int, carry: Carry, given: tuple, changed: Changed = list
    ) -> tuple[Carry, Output]:
        """The last carry and output of that many steps. Steps with the same `name` must do the same."""
        key = name, _outline((carry, given))
        for done in range(times):
            if self.captures and key in self.warmed_up and key not in self.graphs:
                self._capture(key, partial(Graph, self.device, step, carry, given, changed()))
            if graph := self.graphs.get(key):
                return graph(times - done, carry, given)
            with going_at(Pace.AHEAD), _aside(self.device, self.captures):
                carry, output = step(carry, *given)
            self.warmed_up.add(key)
        return carry, output

    def _capture(self, key: Hashable, make: Callable[[], "Graph"]) -> None:
        if len(self.graphs) == _MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        try:
            self.graphs[key] = make()
        except GraphError as error:
            self.captures = False
            go_without(self.device, str(error))


class Graph:
    """Making one compares it with the step at these arguments, and leaves all as it was."""

    def __init__(
        self, device: torch.device, step: Step, carry: object, given: tuple, changed: Sequence[Tensor]
    ) -> None:
        try:
            self.carry, self.given = _cloned((carry, given))
            with exclusive(), _restoring(device, changed) as restore:
                with going_at(Pace.AHEAD), _aside(device), _refusing_to_wait(device):
                    expected = _cloned((step(self.carry, *self.given), changed))
                restore()
                with going_at(Pace.CAPTURING), _aside(device), _capturing(device) as self.graph:
                    after, self.output = step(self.carry, *self.given)
                    _copy(self.carry, after)
                found = self(1, carry, given), changed
                agrees = all(map(_is_close, _tensors(found), _tensors(expected)))
        except GraphError:
            raise
        except Exception as error:  # the step has run eagerly, so the graph is to blame
            raise GraphError(f"it cannot be captured ({brief(error)})") from error
        if not agrees:
            raise GraphError("it gives other values than the eager code")

    def __call__(self, times: int, carry: object, given: tuple) -> tuple[Any, Any]:
        _copy((self.carry, self.given), (carry, given))
        for _ in range(times):
            self.graph.replay()
        return _cloned((self.carry, self.output))


def graph_status(device: torch.device) -> str:
    """Whether a small step can be replayed there."""

    def step(x: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return (x @ matrix).tanh(), x.sum()

    x = torch.linspace(0, 1, 16, device=device).view(4, 4)
    try:
        step(x, x)
        Graph(device, step, x, (x,), [])
    except (GraphError, RuntimeError) as error:
        return f"not active: {error}"
    return "active, and each is checked against the eager code"


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.get_device_module(device).Stream(device)  # type: ignore[no-any-return]


@contextmanager
def _aside(device: torch.device, is_needed: bool = True) -> Iterator[None]:
    """CUDA cannot capture its default stream. Steps warm up on this one too, as cuBLAS and autograd remember it."""
    if not is_needed:
        yield
        return
    cuda = torch.get_device_module(device)
    usual = cuda.current_stream(device)
    side = _side_stream(device)
    with exclusive():  # another thread's work on that stream would go into this one's graph
        side.wait_stream(usual)
        try:
            with cuda.device(device), cuda.stream(side):
                yield
        finally:
            usual.wait_stream(side)


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    """Finds out harmlessly what would spoil a capture. The mode is global, so it must not raise in other threads."""
    cuda = torch.get_device_module(device)
    mode = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda.set_sync_debug_mode(1)
        try:
            yield
        finally:
            cuda.set_sync_debug_mode(mode)
    if any(_WAITED in str(warning.message) for warning in caught):
        raise GraphError(
            "the density waits for the device, as item(), an `if` on a tensor, indexing by a mask, and "
            "torch.linalg's cholesky, solve and eigh do (cholesky_ex and solve_ex do not)"
        )


@contextmanager
def _capturing(device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` would empty the allocator's cache each time, and cannot be left after a failure."""
    cuda = torch.get_device_module(device)
    graph = cuda.CUDAGraph()
    pool = cuda.graph_pool_handle()
    generator = cuda.default_generators[device.index]
    unspoilt = generator.clone_state()

    def unless_spoilt(call: Callable[[], None]) -> None:
        """Otherwise, in torch 2.11, the generator and the allocator go on as if capturing, and random draws raise."""
        try:
            call()
        except RuntimeError:
            generator.graphsafe_set_state(unspoilt)
            with suppress(RuntimeError):
                stop_allocating_to_pool(device, pool)
            _SPOILT.append(graph)
            raise

    with ExitStack() as stack:
        if gc.isenabled():  # freeing an old graph would spoil this one
            gc.disable()
            stack.callback(gc.enable)
        unless_spoilt(partial(graph.capture_begin, pool, capture_error_mode="thread_local"))
        stack.callback(unless_spoilt, graph.capture_end)
        yield graph


@contextmanager
def _restoring(device: torch.device, changed: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """Puts these tensors and the default generator back, at the end and whenever it is asked to."""
    generator = torch.get_device_module(device).default_generators[device.index]
    random = generator.get_state()
    saved = _cloned(changed)

    def restore() -> None:
        generator.set_state(random)
        _copy(changed, saved)

    try:
        yield restore
    finally:
        restore()


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Atomic additions come in any order, so the last digits may differ."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    typical = float(expected.detach().nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True)


def _outline(tree: object) -> Hashable:
    return tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in tree_flatten(tree)[0])


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]


def _cloned(tree: Tree) -> Tree:
    return cast(Tree, tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree))


@torch.no_grad()
def _copy(targets: object, sources: object) -> None:
    for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
        if target is not source:
            target.copy_(source)

"""The two highest rungs: a function's operations recorded once and replayed, and that record compiled.

A record holds for one shape of its inputs, and for nothing that happens outside torch. So a function that reads the
values of a tensor is never recorded, and callers compare a record with the function before they trust it.
"""

import cProfile
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchcal.execution.in_place import reusing_memory
from torchcal.internals import is_operator, times_written
from torchcal.modes import exclusive
from torchcal.sequential.operators import memory_of

Function = Callable[..., Sequence[Tensor]]

_READERS = {"data_ptr", "numpy", "tolist", "_to_dlpack", "_to_dlpack_versioned"}  # make_fx itself refuses item and bool
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
aten = torch.ops.aten
_OF_SHAPE_ALONE = {
    op.default for op in (aten.full_like, aten.new_full, aten.new_ones, aten.new_zeros, aten.ones_like, aten.zeros_like)
}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_IDLE_AT_ONE = (aten.pow.Tensor_Scalar, aten.mul.Tensor, aten.mul.Scalar)
_recording = ContextVar("recording", default=False)


class UnrecordableError(Exception):
    pass


def is_recording() -> bool:
    """Whether the operations will be replayed at other values, so that no branch may depend on these."""
    return _recording.get()


@contextmanager
def recording() -> Iterator[None]:
    token = _recording.set(True)
    try:
        with exclusive():
            yield
    finally:
        _recording.reset(token)


class Record:
    """Calling it replays `fn`, with any backward pass that `fn` makes, on tensors like `inputs`.

    `operations` and `numbers`, which those write, measure the work of one call.
    """

    def __init__(self, fn: Function, inputs: Sequence[Tensor]) -> None:
        refuse_readers(fn, inputs)
        from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

        inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
        with recording():
            self.graph = make_fx(lambda *tensors: tuple(fn(*tensors)))(*inputs)
        with torch.no_grad():
            self.operations, self.numbers = _simplify(self.graph, [tensor.detach() for tensor in inputs])
        self.device = inputs[0].device
        _bring_indices_along(self.graph, self.device)
        self.replay: Function = reusing_memory(self.graph).forward

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.inference_mode():
            return self.replay(*(tensor.contiguous() for tensor in inputs))

    def compile(self, inputs: Sequence[Tensor]) -> None:
        """Raises, and stays as it was, if there is no compiler."""
        compiled = torch.compile(self.graph, fullgraph=True, dynamic=False)
        with exclusive(), warnings.catch_warnings(), torch.inference_mode():
            warnings.simplefilter("ignore")
            compiled(*(tensor.contiguous() for tensor in inputs))
        self.replay = compiled


def refuse_readers(fn: Function, inputs: Sequence[Tensor]) -> None:
    """Watches one call through Python's profiling hook. torch's own modes are off inside an `autograd.Function`."""
    readers = []

    def watch(frame: FrameType, event: str, callee: Any) -> None:  # noqa: ANN401
        if event != "c_call" or callee.__name__ not in _READERS or isinstance(callee.__self__, np.ndarray | np.generic):
            return
        if not any(is_operator(caller.f_locals.get("self")) for caller, _ in traceback.walk_stack(frame)):
            readers.append(callee.__name__)

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        fn(*inputs)
    finally:
        if isinstance(previous, cProfile.Profile):
            previous.enable()
        else:
            sys.setprofile(previous)
    if readers:
        raise UnrecordableError(f"it takes values out of torch, by {readers[0]}()")


def _bring_indices_along(module: fx.GraphModule, device: torch.device) -> None:
    """Constant indices become numbers on the device. For an array on the CPU, or for a mask, the host would wait."""
    if device.type == "cpu":
        return
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in _INDEXING]:
        for index in {index for index in node.args[1] if index is not None and index.op == "get_attr"}:
            values = operator.attrgetter(index.target)(module)
            if values.dtype == torch.bool and values.ndim == 1:
                values = values.nonzero()[:, 0]
            module.register_buffer(name := f"brought_{node.name}_{index.name}", values.to(device))
            with graph.inserting_before(node):
                node.replace_input_with(index, graph.get_attr(name))
    module.recompile()


class _Inspection(fx.Interpreter):
    """Keeps every value of a run."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.written_when_made: dict[fx.Node, int] = {}

    def run_node(self, n: fx.Node) -> object:
        if isinstance(value := super().run_node(n), Tensor):
            self.written_when_made[n] = times_written(value)
        return value


def _simplify(module: fx.GraphModule, inputs: Sequence[Tensor]) -> tuple[int, int]:
    """Computes what is constant once, and drops what changes nothing or is repeated. Every result stays exact.

    One run shows which tensors are written in place, or are mere views of others. Returns the two counts.
    """
    graph = module.graph  # its unused results are checked too, since a branch may have read their shapes
    constants = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    written_before = {node: times_written(tensor) for node, tensor in constants.items()}
    interpreter = _Inspection(module)
    interpreter.run(*inputs)
    values = interpreter.env
    if any(times_written(tensor) != written_before[node] for node, tensor in constants.items()):
        raise UnrecordableError("it writes into a tensor that outlives the call")
    outer = {memory_of(tensor) for tensor in (*inputs, *constants.values())}

    def is_stable(node: fx.Node) -> bool:
        """Whether its value stays as it was made."""
        value = values[node]
        return isinstance(value, Tensor) and times_written(value) == interpreter.written_when_made[node]

    fixed = set(constants)
    seen: dict[object, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        sources = node.all_input_nodes
        _require_repeatable(node, [values[source] for source in sources if source not in fixed])
        if not is_stable(node) or not all(map(is_stable, sources)):
            continue
        unpadded = _before_padding(node)
        if node.target in _OF_SHAPE_ALONE or all(source in fixed for source in sources):
            module.register_buffer(name := f"folded_{node.name}", values[node])
            with graph.inserting_before(node):
                twin = graph.get_attr(name)
            values[twin] = values[node]
            interpreter.written_when_made[twin] = times_written(values[node])
            fixed.add(twin)
        elif _is_idle(node, values[node], values[sources[0]]):
            twin = sources[0]
        elif unpadded and is_stable(unpadded) and values[unpadded].shape == values[node].shape:
            twin = unpadded
        elif (twin := seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)) is node:
            continue
        node.replace_all_uses_with(twin)
        graph.erase_node(node)
    graph.eliminate_dead_code()
    module.recompile()
    results = [values[node] for node in graph.nodes if node.op == "call_function"]
    sizes = {memory_of(value): value.untyped_storage().nbytes() // 8 for value in results if isinstance(value, Tensor)}
    return len(results), sum(size for memory, size in sizes.items() if memory not in outer)


def _is_idle(node: fx.Node, result: Tensor, source: Tensor) -> bool:
    """Whether it is a view or a copy with the very layout of its source."""
    layouts = [(t.shape, t.stride(), t.dtype, t.is_conj(), t.is_neg()) for t in (result, source)]
    is_view = result.numel() > 0 and result.data_ptr() == source.data_ptr()
    is_copy = node.target is aten.clone.default or (node.target in _IDLE_AT_ONE and repr(node.args[1]) in ("1", "1.0"))
    return layouts[0] == layouts[1] and (is_view or is_copy)


def _before_padding(node: fx.Node) -> fx.Node | None:
    """For a sum of something that was only padded with zeros, as in the gradient of a slice of a broadcast."""
    if node.target is not aten.sum.dim_IntList:
        return None
    padded = node.all_input_nodes[0]
    if padded.target is aten.slice_backward.default and list(node.args[1]) == [padded.args[2]]:  # type: ignore[arg-type]
        return padded.all_input_nodes[0]
    return None


def _require_repeatable(node: fx.Node, varying: Sequence[object]) -> None:
    tags = _UNREPEATABLE.intersection(getattr(node.target, "tags", ()))
    if node.target is aten.index.Tensor:  # only a mask gives a shape that depends on values
        varying = [value for value in varying if isinstance(value, Tensor) and value.dtype == torch.bool]
    if torch.Tag.nondeterministic_seeded in tags or (tags and varying):
        raise UnrecordableError(f"the result of {node.target} may have another shape or value next time")

"""Lets a record's large pointwise operations write over an input that nothing else reads.

The results are the same, and a chain of them goes through one array instead of many, which keeps it in the cache.
"""

import copy

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_POINTWISE = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.div.Tensor: torch.div,
    aten.neg.default: torch.neg,
    aten.exp.default: torch.exp,
    aten.log.default: torch.log,
    aten.sqrt.default: torch.sqrt,
}
_LARGE = 2**15  # numbers


def reusing_memory(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that does so, which shares the module's constants."""
    graph = copy.deepcopy(module.graph)
    spares = {node: spare for node in graph.nodes if (spare := _spare_input(node))}
    for node, spare in spares.items():
        node.target = _POINTWISE[node.target]
        node.update_kwarg("out", spare)
    return fx.GraphModule(module, graph) if spares else module


def _spare_input(node: fx.Node) -> fx.Node | None:
    if node.target not in _POINTWISE or (layout := _layout(node)) is None:
        return None
    return next((source for source in node.all_input_nodes if _layout(source) == layout and _is_private(source)), None)


def _layout(node: fx.Node) -> tuple[torch.Size, torch.dtype, torch.device] | None:
    """Of a result that is large and contiguous."""
    value = node.meta.get("val")
    if isinstance(value, Tensor) and value.numel() >= _LARGE and value.is_contiguous():
        return value.shape, value.dtype, value.device
    return None


def _is_private(node: fx.Node) -> bool:
    """Whether its memory is new in each call, and its one reader is the only way to that memory."""
    if len(node.users) != 1:
        return False
    return _is_private(node.all_input_nodes[0]) if node.target is aten.view.default else node.target in _POINTWISE

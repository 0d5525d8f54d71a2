"""Follows a function's operators as they run, and builds the graph of what they compute.

The memory of each tensor that varies has a shadow, which holds a value of the graph for each of its numbers. So views
need no rules, and an operator that only moves numbers is run on the shadows themselves.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import brief
from torchcal.execution.lowered.graph import Graph, Values, where
from torchcal.execution.lowered.rules import AT_VARYING_PLACES, RULES
from torchcal.execution.recording import UnrecordableError
from torchcal.internals import OperatorMode, OpOverload, argument_names, decomposition, tree_map
from torchcal.sequential.operators import (
    MOVING,
    OF_SHAPE_ALONE,
    makes_view,
    memory_length,
    memory_of,
    name_of,
    tensors_in,
)

_MOVING = MOVING | {"slice_backward", "select_backward", "diagonal_backward", "masked_scatter"}
_PLACES = {"index", "indices"}
# These say how a result is stored, and not what it is.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format"}
# Their rules give for integers what they give for floats.
_EXACT_ON_INTEGERS = {"add", "sub", "rsub", "neg", "mul", "sum", "cumsum", "where", "masked_fill", "to_copy", "copy"}
# A rule gives 0 or 1 if it is a test, or if it has only conditions to work on and does not count them.
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf"}
_COUNTING = {"add", "sum", "cumsum", "index_put", "index_add", "scatter_add"}


class Shadows(OperatorMode):
    """A tensor with no shadow is a constant. After the first `obstacle`, operators merely run.

    `operations` and `numbers`, which those write, measure the work that torch itself does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.shadows: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}  # during the call; holding them keeps their memory from being used again
        self.decomposing: set[OpOverload] = set()
        self.obstacle = ""
        self.operations = 0
        self.numbers = 0

    def varies(self, value: object) -> bool:
        return any(tensor.numel() and memory_of(tensor) in self.shadows for tensor in tensors_in(value))

    def shadow(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex() or tensor.is_neg() or tensor.layout != torch.strided:
            raise UnrecordableError("it uses complex or sparse tensors")
        if not self.varies(tensor):
            return tensor.detach().to(torch.complex128)
        return self.shadows[memory_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def values(self, tensor: Tensor) -> Values:
        return Values(self.graph, self.shadow(tensor).numpy())

    def assign(self, tensor: Tensor, pairs: np.ndarray) -> None:
        if not tensor.numel():
            return
        self.made[memory_of(tensor)] = tensor
        if not self.varies(tensor):
            self.shadows[memory_of(tensor)] = self.shadow(tensor.as_strided((memory_length(tensor),), (1,), 0))
        self.shadow(tensor).numpy()[...] = pairs.reshape(tensor.shape)

    def handle(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if self.obstacle:
            return operator(*args, **kwargs)
        name = name_of(operator)
        is_view = makes_view(operator)
        is_computed = self.varies([args, *kwargs.values()]) and not is_view and name not in OF_SHAPE_ALONE
        has_rule = name in RULES or name in _MOVING
        if is_computed and not has_rule and (result := self._decomposed(operator, args, kwargs)) is not NotImplemented:
            return result

        written = args[0] if operator.overloadpacket.__name__.endswith("_") and not is_view else kwargs.get("out")
        found = None
        try:
            if torch.Tag.nondeterministic_seeded in operator.tags:
                raise UnrecordableError("it draws random numbers")
            if any(tensor.numel() and memory_of(tensor) not in self.made for tensor in tensors_in(written)):
                raise UnrecordableError("it writes into a tensor that outlives the call")
            if is_computed and name != "linalg_check_errors":  # a failed factor is NaN
                found = self._lowered(operator, name, args, kwargs)
        except Exception as error:  # the function's own `except` must not see it
            self.obstacle = str(error) if isinstance(error, UnrecordableError) else brief(error)
        result = operator(*args, **kwargs)
        results = tensors_in(result if written is None else written)
        if not is_view or name == "lift_fresh":
            self.made |= {memory_of(tensor): tensor for tensor in results if tensor.layout == torch.strided}
        if found is not None:
            self._keep(name, found, results, tensors_in([args, *kwargs.values()]))
        return result

    def _decomposed(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """NotImplemented if torch has no simpler form of it, or if that leads back to it."""
        if operator in self.decomposing or torch.Tag.data_dependent_output in operator.tags:
            return NotImplemented
        self.decomposing.add(operator)
        try:
            with self:
                simpler = decomposition(operator) or operator.decompose
                return simpler(*args, **kwargs)
        finally:
            self.decomposing.remove(operator)

    def _lowered(self, operator: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Values]:
        names = argument_names(operator)
        given = dict(zip(names, args, strict=False)) | kwargs
        if name not in RULES.keys() | _MOVING or given.keys() & {"out", "reduce"}:
            raise UnrecordableError(f"it uses {name}")
        rule = RULES.get(name)
        places = _PLACES if rule else {*_PLACES, "mask"}  # which stay tensors
        if any(self.varies(given.get(key)) for key in places):
            if (rule := AT_VARYING_PLACES.get(name)) is None:
                raise UnrecordableError("it indexes by values that vary")
            places = set()

        def converted(key: str, value: object) -> object:
            convert = self.values if rule else self.shadow
            return value if key in places else tree_map(lambda x: convert(x) if isinstance(x, Tensor) else x, value)

        operands = [converted(key, value) for key, value in zip(names, args, strict=False)]
        options = {key: converted(key, value) for key, value in kwargs.items() if key not in _STORAGE}
        if rule is None:
            return [Values(self.graph, operator(*operands, **options).numpy())]
        with np.errstate(all="ignore"):
            found = rule(*operands, **options)
        return list(found) if isinstance(found, tuple) else [found]

    def _keep(self, name: str, found: list[Values], results: list[Tensor], operands: list[Tensor]) -> None:
        """Makes what a rule found the shadows of the operator's results, in their own types."""
        self.operations += 1
        self.numbers += sum(tensor.numel() for tensor in results)
        first = results[0]
        is_integer = not first.is_floating_point() and first.dtype != torch.bool
        is_rounded = name in ("to_copy", "copy") and operands[-1].is_floating_point()
        if first.is_complex():
            self.obstacle = "it uses complex numbers"
        elif is_integer and (is_rounded or name not in _EXACT_ON_INTEGERS | _MOVING):
            self.obstacle = f"it uses {name} on integers"
        else:
            is_logical = name not in _COUNTING and all(tensor.dtype == torch.bool for tensor in operands)
            if first.dtype == torch.bool and name not in _TESTS | _MOVING and not is_logical:
                found = [where(found[0], 1, 0)]
            for tensor, values in zip(results, found, strict=True):
                self.assign(tensor, values.pairs)

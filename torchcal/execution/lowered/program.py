"""A lowered function, and what running it costs."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchcal.execution.lowered.assembly import assemble
from torchcal.execution.lowered.shadows import Shadows
from torchcal.execution.recording import Function, UnrecordableError, recording, refuse_readers
from torchcal.modes import making_constants
from torchcal.ops import backend, machine

# Seconds on an ordinary core. They only weigh one cost against another.
_LANES = 8
_SECONDS_FOR_A_CALL = 40e-6
_SECONDS_FOR_A_TERM = 1e-9
_SECONDS_FOR_AN_INSTRUCTION = dict.fromkeys(machine.OPERATIONS, 2.5e-9)
_SECONDS_FOR_AN_INSTRUCTION |= dict.fromkeys(("div", "sqrt", "exp", "log", "log1p", "load", "store"), 10e-9)
_BY_LANE = ("expm1", "pow", "sin", "cos", "tanh", "erf", "erfc", "atan2")  # for which torch has vector code
_SECONDS_FOR_AN_INSTRUCTION |= dict.fromkeys(_BY_LANE, 120e-9)
_SECONDS_FOR_AN_OPERATOR = 8e-6  # in a record, with its share of the views
_SECONDS_FOR_ITS_NUMBER = 1.5e-9


class Lowered:
    """Calling it gives the results of `fn`, in any number of rows.

    Args:
        fn: Of float64 tensors on the CPU. Each of its results has a row for each row of its first input.
        inputs: For a single row. Later each may have many, or stay as it is and serve them all.

    As for a `Record`, callers compare it with the function before they trust it.
    """

    def __init__(self, fn: Function, inputs: Sequence[Tensor]) -> None:
        if not backend.has_kernels("cpu"):
            raise UnrecordableError("there is no native machine")
        refuse_readers(fn, inputs)
        inputs = [tensor.detach().clone() for tensor in inputs]
        shadows = Shadows()
        loaded = {}
        for stream, tensor in enumerate(inputs):
            values = shadows.graph.inputs(tensor.shape)
            shadows.assign(tensor, values.pairs)
            loaded[stream] = values.node.ravel()
        with recording(), shadows:
            results = fn(*inputs)
        if shadows.obstacle:
            raise UnrecordableError(shadows.obstacle)
        stored = {i: shadows.values(x).without_factor().ravel() for i, x in enumerate(results, len(inputs))}
        with making_constants():
            self.code = assemble(shadows.graph, loaded, stored)
        self.sizes = [tensor.numel() for tensor in inputs]
        self.shapes = [result.shape[1:] for result in results]
        self.seconds_for_a_vector = _seconds_for_a_vector(self.code)
        self.operations = shadows.operations
        self.numbers = shadows.numbers

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        rows = len(inputs[0])
        sources = {i: tensor.reshape(-1, size) for i, (tensor, size) in enumerate(zip(inputs, self.sizes, strict=True))}
        results = [inputs[0].new_empty(rows, *shape) for shape in self.shapes]
        machine.run(self.code, sources, {i: x.view(rows, -1) for i, x in enumerate(results, len(inputs))})
        return results

    def beats_a_record(self, rows: int) -> bool:
        lowered = _SECONDS_FOR_A_CALL + math.ceil(rows / _LANES) * self.seconds_for_a_vector
        return lowered < self.operations * _SECONDS_FOR_AN_OPERATOR + rows * self.numbers * _SECONDS_FOR_ITS_NUMBER


def _seconds_for_a_vector(code: machine.Code) -> float:
    counts = np.bincount(code.instructions[:, 0].numpy(), minlength=len(machine.OPERATIONS))
    return float(counts @ list(_SECONDS_FOR_AN_INSTRUCTION.values()) + len(code.tables) / 2 * _SECONDS_FOR_A_TERM)

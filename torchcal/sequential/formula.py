"""A long formula in a few numbers, as one launch."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from torchcal.sequential.expressions import as_expr, read
from torchcal.sequential.lowering import lower
from torchcal.sequential.program import Block, Stream, Write
from torchcal.sequential.routine import Routine
from torchcal.sequential.tracing import Outline, trace


def formula_routine(formula: Callable[[Tensor, Tensor], Sequence[object]], fixed: int, series: int) -> Routine:
    """`formula` gives scalars from two vectors of these lengths. It is traced once, so it must read nothing else."""
    lengths = {Stream.FIXED: fixed, Stream.SERIES: series}
    traced = trace(formula, [Outline((length,)) for length in lengths.values()], keeps_constants=True)
    inputs = [np.array([read(stream, as_expr(i)) for i in range(n)], dtype=object) for stream, n in lengths.items()]
    lowered = lower(traced, inputs)
    if lowered.obstacle:
        raise ValueError(lowered.obstacle)
    writes = [Write(Stream.RESULT, as_expr(i), result.item()) for i, result in enumerate(lowered.results)]
    return Routine([lambda order: [Block({}, writes)]], len(writes), is_adaptive=False)

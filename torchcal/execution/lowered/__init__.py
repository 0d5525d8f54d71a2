"""A function of one row, backward pass and all, as straight-line code that `ops.machine` runs with rows as lanes.

It is the rung for a long run on the CPU: it needs no compiler, and serves any number of rows. `sequential` lowers a
small step one expression at a time, so that it can differentiate and bound it. A whole density has a million numbers
and comes with torch's own derivatives, so here a whole array is lowered at a time.
"""

from torchcal.execution.lowered.program import Lowered

__all__ = ["Lowered"]

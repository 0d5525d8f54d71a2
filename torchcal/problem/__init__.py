"""Compiles declarations into one batched density."""

from torchcal.problem.derived import Derived
from torchcal.problem.problem import Problem
from torchcal.problem.projection import projected

__all__ = ["Derived", "Problem", "projected"]

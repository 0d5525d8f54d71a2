"""Declarations: what was measured, what predicts it, and how the two may differ."""

from torchcal.declarations.comparison import Comparison
from torchcal.declarations.constraint import Constraint
from torchcal.declarations.dataset import Dataset
from torchcal.declarations.uncertain_x import uncertain_x

__all__ = ["Comparison", "Constraint", "Dataset", "uncertain_x"]

"""A fit of one potential to many experiments, with errors that hold on those it has not seen."""

from torchcal.reactions.global_fit.build import constraint, error_scales, problem
from torchcal.reactions.global_fit.discrepancy import TYPES
from torchcal.reactions.global_fit.review import report, suspects
from torchcal.reactions.global_fit.selection import select

__all__ = ["TYPES", "constraint", "error_scales", "problem", "report", "select", "suspects"]

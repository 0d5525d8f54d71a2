"""One call that fits a function to data."""

from torchcal.fitting.call import fit
from torchcal.fitting.result import CurveFit

__all__ = ["CurveFit", "fit"]

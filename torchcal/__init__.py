"""Fit scientific models to measurements, with honest uncertainty."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the names of _LAZY, for editors and type checkers
    from torchcal import (
        conditional,
        diagnostics,
        plot,
        predictive,
        preimage,
        reactions,
        smoothing,
        terms,
        transforms,
        workflows,
    )
    from torchcal import cryoem as cryoem
    from torchcal.declarations import Comparison, Constraint, Dataset
    from torchcal.declarations.uncertain_x import uncertain_x
    from torchcal.emulator import design, simulate
    from torchcal.emulator.emulator import Emulator
    from torchcal.errors import (
        AccuracyWarning,
        ConvergenceWarning,
        InputError,
        RangeWarning,
        SpeedWarning,
        TorchcalWarning,
    )
    from torchcal.execution import BlackBox, batched
    from torchcal.execution import Context as TermContext
    from torchcal.fitting import CurveFit, fit
    from torchcal.inference import BatchedHMC, Posterior, find_map, sample, sample_together
    from torchcal.likelihoods import (
        Beta,
        Binomial,
        Censored,
        Chi2,
        Gamma,
        Gaussian,
        Likelihood,
        Mixture,
        NegativeBinomial,
        Ordered,
        Pointwise,
        PointwiseStudentT,
        Poisson,
        StudentT,
        Tweedie,
        ZeroInflated,
    )
    from torchcal.models import Dose, Model, ODEModel, SteadyState
    from torchcal.parameters import Parameter
    from torchcal.problem import Derived, Problem, projected
    from torchcal.reactions import from_measurement
    from torchcal.sequential import interpolate, scan
    from torchcal.smoothing.empirical_bayes import empirical_bayes
    from torchcal.terms import Term
    from torchcal.training import LightningFit
    from torchcal.verdict import Verdict

__version__ = version("torchcal")

__all__ = [
    "AccuracyWarning",
    "BatchedHMC",
    "Beta",
    "Binomial",
    "BlackBox",
    "Censored",
    "Chi2",
    "Comparison",
    "Constraint",
    "ConvergenceWarning",
    "CurveFit",
    "Dataset",
    "Derived",
    "Dose",
    "Emulator",
    "Gamma",
    "Gaussian",
    "InputError",
    "LightningFit",
    "Likelihood",
    "Mixture",
    "Model",
    "NegativeBinomial",
    "ODEModel",
    "Ordered",
    "Parameter",
    "Pointwise",
    "PointwiseStudentT",
    "Poisson",
    "Posterior",
    "Problem",
    "RangeWarning",
    "SpeedWarning",
    "SteadyState",
    "StudentT",
    "Term",
    "TermContext",
    "TorchcalWarning",
    "Tweedie",
    "Verdict",
    "ZeroInflated",
    "batched",
    "conditional",
    "design",
    "diagnostics",
    "empirical_bayes",
    "find_map",
    "fit",
    "from_measurement",
    "interpolate",
    "plot",
    "predictive",
    "preimage",
    "projected",
    "reactions",
    "sample",
    "sample_together",
    "scan",
    "simulate",
    "smoothing",
    "terms",
    "transforms",
    "uncertain_x",
    "workflows",
]

if find_spec("mrcfile") and find_spec("starfile"):  # or else `import *` would fail for want of that extra
    __all__ += ["cryoem"]

# Each name is loaded on first use, as the libraries behind them take seconds to import.
_NAMES_OF = {
    "execution": "BlackBox batched",
    "emulator": "design simulate",
    "emulator.emulator": "Emulator",
    "errors": "AccuracyWarning ConvergenceWarning InputError RangeWarning SpeedWarning TorchcalWarning",
    "fitting": "CurveFit fit",
    "inference": "BatchedHMC Posterior find_map sample sample_together",
    "likelihoods": (
        "Beta Binomial Censored Chi2 Gamma Gaussian Likelihood Mixture NegativeBinomial Ordered Pointwise "
        "PointwiseStudentT Poisson StudentT Tweedie ZeroInflated"
    ),
    "models": "Dose Model ODEModel SteadyState",
    "sequential": "interpolate scan",
    "parameters": "Parameter",
    "problem": "Derived Problem projected",
    "reactions": "from_measurement",
    "smoothing.empirical_bayes": "empirical_bayes",
    "declarations": "Comparison Constraint Dataset uncertain_x",
    "terms": "Term",
    "training": "LightningFit",
    "verdict": "Verdict",
}
_MODULES = "conditional cryoem diagnostics plot predictive preimage reactions smoothing terms transforms workflows"
_LAZY = {
    **{name: f"{module}:{name}" for module, names in _NAMES_OF.items() for name in names.split()},
    **{module: module for module in _MODULES.split()},
    "TermContext": "execution:Context",
}


def __getattr__(name: str) -> object:
    """An entry of `_LAZY`, which is "module" or "module:attribute", or any other submodule."""
    if name not in _LAZY and not (name.isidentifier() and name[0] != "_" and find_spec(f"torchcal.{name}")):
        raise AttributeError(f"module 'torchcal' has no attribute {name!r}")
    path, _, attribute = _LAZY.get(name, name).partition(":")
    module = import_module(f"torchcal.{path}")
    globals()[name] = getattr(module, attribute) if attribute else module
    return globals()[name]


def __dir__() -> list[str]:
    """Without cryoem until it is imported, since `help` loads every name and that one needs an extra."""
    return list(globals().keys() | _LAZY.keys() - {"cryoem"})

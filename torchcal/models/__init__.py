"""Models, and the predictors that they become on a grid."""

from torchcal.models.model import Axes, Model
from torchcal.models.ode import Dose, ODEModel, SteadyState
from torchcal.models.predictor import Member, Predictor, compile_predictors

__all__ = ["Axes", "Dose", "Member", "Model", "ODEModel", "Predictor", "SteadyState", "compile_predictors"]

"""Models that are the solution of an initial value problem.

model, inputs         what the user declares
system                its functions as expressions
switches, methods     where the steps must stop, and the formulas of one step
stepping              the program of a whole solve
cohort                subjects that share one program
twin                  torchdiffeq, for functions that cannot be lowered
solve                 the module that a problem calls
"""

from torchcal.models.ode.inputs import Dose, SteadyState
from torchcal.models.ode.model import ODEModel

__all__ = ["Dose", "ODEModel", "SteadyState"]

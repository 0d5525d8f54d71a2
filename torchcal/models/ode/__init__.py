"""Models that are the solution of an initial value problem.

The files, from the user inwards:

    model, inputs        what the user declares
    solve, plan          the module that a problem calls, and which solver takes each data set
    system               the user's functions as expressions
    cohort               subjects that share one program
    stepping             the program of a whole solve
    switches, events     where its steps must stop, and what happens there
    guards, sliding      whether a step passed a switch, and motion along one
    methods, accuracy    the formulas of one step, and whether it was good enough
    twin, survey         torchdiffeq, for functions that cannot be lowered, and where it must stop
"""

from torchcal.models.ode.inputs import Dose, SteadyState
from torchcal.models.ode.model import ODEModel

__all__ = ["Dose", "ODEModel", "SteadyState"]

"""A comparison through a map of the whole vector."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import UserData, as_numpy, as_tensor
from torchcal.copies import kept
from torchcal.declarations import Comparison, Constraint, Dataset
from torchcal.errors import InputError
from torchcal.execution import Context, failure
from torchcal.linalg.indexing import joined
from torchcal.models import Model
from torchcal.models.composite import own_values
from torchcal.models.model import inherited_domain
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter, unique
from torchcal.parameters.joint import PriorLike
from torchcal.problem.predictions import Placed, joined_reader
from torchcal.terms import Term


def projected(
    constraint: Constraint, mapping: ArrayLike | Callable[[Tensor], Tensor], label: str = "projection"
) -> Constraint:
    """A constraint that compares g(y) with g(ym).

    The errors and terms go through g's Jacobian at the data, as J Σ Jᵀ. The evidence is of g(y), not of y.

    Args:
        constraint: The one to project.
        mapping: g, of its active points in comparison space: a (k, points) matrix, or a torch function.
        label: Names the projected data in messages and plots.

    Example:
        ```python
        total_alone = tc.projected(constraint, lambda y: y.sum())
        ```
    """
    if constraint.likelihood.is_pointwise or constraint.conditioned.any():
        raise InputError(
            "A projection mixes the points, so it cannot keep a pointwise likelihood or a conditional one."
        )
    placed = Placed(constraint, 0, 0)
    active = np.flatnonzero(constraint.active)
    if placed.is_learned:
        raise InputError("A projection needs a fixed space, not a learned one. Fix it with space=chart.at(values).")
    matrix = None if callable(mapping) else as_tensor(mapping)
    if matrix is not None and (matrix.ndim != 2 or matrix.shape[1] != len(active)):
        raise InputError(
            f"Projecting {len(active)} active points takes a (k, {len(active)}) matrix, not {tuple(matrix.shape)}."
        )

    def g(values: Tensor) -> Tensor:
        if callable(mapping):
            return kept(mapping(values[active])).reshape(-1)
        return as_tensor(matrix, values) @ values[active]

    with failure("the projection"), default_dtype(torch.float64):
        y = joined_reader([c.read for c in placed.comparisons])("y")
        jacobian = torch.func.jacrev(g)(y)
        data = Dataset(np.arange(len(jacobian)), as_numpy(g(y)), label=label)
    params = unique(*(c.params for c in placed.comparisons))

    def predict(x: Tensor, *values: Tensor) -> Tensor:
        return g(torch.cat([as_tensor(c(*own_values(c, params, values)), x) for c in placed.comparisons]))

    terms: list[Term] = [_Projected(term, placed, jacobian) for term in constraint.terms]
    errors = joined_reader([c.read for c in placed.comparisons])("y_err") * constraint.statistical
    if errors.any():
        terms.append(Term(jacobian * errors**2 @ jacobian.mT, name="projected errors"))
    model = Model(predict, params, domain=inherited_domain([c.model for c in placed.comparisons], params))
    return Constraint(Comparison(data, model), terms, constraint.likelihood, constraint.weight, statistical=False)


class _Projected(Term):
    """A term of the original points, evaluated on their own prediction."""

    def __init__(self, term: Term, placed: Placed, jacobian: Tensor) -> None:
        support = placed.support(term)
        params = unique(*(c.params for c in support), term.params)
        columns = jacobian[:, joined([placed.points_of[c] for c in support])]
        kind = "mode" if term.kind == "mode" else "matrix"
        super().__init__(_through(term, support, params, columns), params, kind, name=f"projected {term.name}")
        self.original = term
        self.native = placed.context(term)

    def default_priors(self, context: Context) -> list[tuple[Parameter, PriorLike]]:
        return self.original.default_priors(self.native)


def _through(
    term: Term, support: Sequence[Comparison], params: list[Parameter], jacobian: Tensor
) -> Callable[..., Tensor]:
    def evaluate(c: Context, *values: Tensor) -> Tensor:
        J = jacobian.to(values[0]) if values else jacobian
        read = joined_reader([part.context(*own_values(part, params, values)).read for part in support])

        def moved(name: str) -> UserData:
            return value.to(J) if isinstance(value := read(name), Tensor) else value

        v = term(Context(moved, J.shape[1]), *own_values(term, params, values)).to(J)
        return J @ v if term.kind == "mode" else (J * v**2 if term.kind == "diag" else J @ v) @ J.mT

    return evaluate

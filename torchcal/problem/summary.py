"""What `print(problem)` says: first what was declared, and then how it is computed."""

from collections.abc import Sequence

from torchcal.declarations import Comparison, Constraint
from torchcal.parameters import Layout, Parameter
from torchcal.parameters.joint import PriorLike
from torchcal.parameters.parameter import describe
from torchcal.problem.density import Density
from torchcal.problem.derived import Derived
from torchcal.problem.predictions import Placed
from torchcal.transforms import identity

Covering = Sequence[tuple[list[Parameter], PriorLike]]


def of_unknowns(layout: Layout, joint: Covering, defaults: Covering, derived: Sequence[Derived]) -> list[str]:
    priors = {p: f"{describe(prior)}, from the data's scale" for (p,), prior in defaults}
    priors |= {p: f"priors[{i}], {describe(prior)}" for i, (params, prior) in enumerate(joint) for p in params}
    names = {p: f"{label} ({p.shape.numel()} values)" if p.shape else label for p, label in layout.labels.items()}
    width = max(map(len, names.values()), default=0)
    return [
        f"Problem with {_counted(len(layout.names), 'unknown')}",
        *(f"  {name:<{width}} ~ {priors.get(p) or p.describe_prior()}" for p, name in names.items()),
        *(f"  {q.name:<{width}} = a function of {', '.join(p.name for p in q.params)}" for q in derived),
    ]


def of_constraint(constraint: Constraint, number: int) -> list[str]:
    points = _counted(len(constraint), "point")
    facts = [points if constraint.active.all() else f"{constraint.active.sum()} of {points}"]
    if constraint.conditioned.any():
        facts.append(f"given {constraint.conditioned.sum()} others")
    facts.append(f"likelihood {constraint.likelihood}")
    if constraint.weight != 1:
        facts.append(f"weight {constraint.weight:g}")
    has_y_err = constraint.statistical and any(c.data.y_err.any() for c in constraint.comparisons)
    errors = ["y_err", *constraint.terms] if has_y_err else constraint.terms
    return [
        f"Constraint {number}: {', '.join(facts)}",
        *(f"  compares {_compared(comparison)}" for comparison in constraint.comparisons),
        *(f"  error    {error}" for error in errors),
        *(f"  leaves out {error}" for error in _unused_errors(Placed(constraint, number, 0))),
    ]


def _compared(comparison: Comparison) -> str:
    space = comparison.learned or comparison.space
    return f"{_name(comparison)} with {comparison.model}" + ("" if space is identity else f", in the space {space}")


def _unused_errors(placed: Placed) -> list[str]:
    """Those that a data set reports, where nothing correlates its points."""
    correlated = {c for term in placed.constraint.terms if term.kind != "diag" for c in placed.support(term)}
    return [
        f"the norm_err or offset_err of {_name(c)}, which comparison.reported_terms() would add"
        for c in placed.comparisons
        if c not in correlated and c.reported_terms()
    ]


def of_computation(density: Density, loop_advice: Sequence[str]) -> list[str]:
    lines = []
    for group in density.groups:
        owners = f"constraint{'s' * (len(group.numbers) > 1)} {', '.join(map(str, group.numbers))}"
        lines.append(f"the covariance of {owners} is {group.views[0].describe()}")
    compiled = density.compiled()
    lines += dict.fromkeys(reason for part in compiled for reason in part.fallbacks)
    lines += loop_advice
    lines.append(f"{sum(part.call_count for part in compiled)} Python call(s) for each batch of parameter values")
    return ["How it is computed, which matters only for speed", *(f"  {line}" for line in lines)]


def _name(comparison: Comparison) -> str:
    return repr(comparison.label) if comparison.label else _counted(len(comparison), "point")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

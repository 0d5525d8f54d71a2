"""Cuts a problem's likelihood into the smallest parts that are independent, for subsampling."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from torchcal.declarations import Constraint
from torchcal.execution.compiled import is_broadcasting
from torchcal.likelihoods import Chi2, Gaussian
from torchcal.problem.predictions import Placed
from torchcal.terms import Term


def independent_parts(constraint: Constraint, number: int) -> Iterator[tuple[Constraint, np.ndarray]]:
    """Constraints whose log likelihoods add up to this one's, each with the places of its points among the active."""
    active = constraint.active
    placed = Placed(constraint, number, 0)
    if type(constraint.likelihood) not in (Gaussian, Chi2):
        if active.any():
            yield constraint, np.arange(active.sum())
        return
    supports = {term: placed.support(term) for term in constraint.terms}
    joined = DisjointSet(placed.comparisons)
    for term, support in supports.items():
        if term.kind != "diag":
            for comparison in support:
                joined.merge(support[0], comparison)
    conditioned = constraint.conditioned
    place = np.cumsum(active) - 1
    for members in joined.subsets():
        terms = [term for term, support in supports.items() if not members.isdisjoint(support)]
        # A term may look at all of its points, so those stay, masked, unless it is known not to.
        needed = members.union(*(supports[term] for term in terms if not _follows_its_constraint(term)))
        comparisons = [c for c in placed.comparisons if c in needed]
        masks, given = (
            [flags[placed.points_of[c]] & (c in members) for c in comparisons] for flags in (active, conditioned)
        )
        points = np.concatenate([placed.points_of[c][mask] for c, mask in zip(comparisons, masks, strict=True)])
        if len(points):
            yield replace(constraint, comparisons=comparisons, terms=terms, masks=masks, given=given), place[points]


def _follows_its_constraint(term: Term) -> bool:
    return term.on is None and term.coords is None and all(is_broadcasting(fn) for fn, _ in term.factors())

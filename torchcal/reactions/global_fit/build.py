"""From data sets to a problem."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy import stats

from torchcal import terms
from torchcal.arrays import UserData, as_numpy
from torchcal.declarations import Comparison, Constraint, Dataset
from torchcal.errors import InputError, RangeWarning
from torchcal.parameters import Parameter, as_parameters
from torchcal.problem import Problem
from torchcal.reactions.ensembles import FORMS
from torchcal.reactions.global_fit.discrepancy import TYPES, Miss, covariance, is_deformed, mean_mass_number
from torchcal.reactions.global_fit.likelihood import RobustSets
from torchcal.reactions.global_fit.power import inferred_power
from torchcal.reactions.global_fit.reported import AsReported
from torchcal.reactions.global_fit.selection import as_texts, select
from torchcal.reactions.global_form import GlobalPotential
from torchcal.reactions.kinematics import NEUTRON
from torchcal.reactions.koning_delaroche import KoningDelaroche
from torchcal.reactions.levels import Level
from torchcal.reactions.observables.compound import COMPOUND_LIMIT, Compound, checked_compound
from torchcal.reactions.quantities import ANGULAR

_RTOL = 0.01  # of the solver, at its worst point. The errors of the correlated model are ten times that or more
_RTOL_AS_REPORTED = 1e-3  # an experiment's own errors may be as small as 1%
_LARGEST_BLOCK = 1000  # points that are correlated with each other, since the cost of a block grows as their square
# The place and the width of a step in A, which has a separate mode between each pair of targets.
_MULTIMODAL = ("d2_centre", "d2_width")


def error_scales() -> dict[str, Parameter]:
    """For each type of data, the factor on its errors. A fit may raise it, but not below what is known to hold."""
    return {
        kind: Parameter(f"delta_{kind}", stats.lognorm(1, loc=1, scale=0.2)) for kind in dict.fromkeys(TYPES.values())
    }


def constraint(
    data: Sequence[Dataset],
    params: Sequence[Parameter],
    scales: Mapping[str, Parameter],
    weight: float | None = None,
    form: type[GlobalPotential] = KoningDelaroche,
    compound: Compound = None,
) -> Constraint:
    """The correlated error model, in which the effects of each experiment are integrated out.

    Args:
        data: From `select`, or of your own. An experiment is those with one `meta["experiment"]`, or else one
            EXFOR entry or one label.
        params: The free coefficients.
        scales: From `error_scales`.
        weight: The power of the likelihood. By default a quick fit infers it from the scatter between experiments.
        form: The global potential.
        compound: As for `ElasticXS`. With "fitted", each target and energy has its own.

    Example:
        ```python
        data = global_fit.select("exfor/", targets=["208Pb"])
        params = koning_delaroche.parameters(["v1_0", "d1_0"])
        problem = tc.Problem([global_fit.constraint(data, params, global_fit.error_scales())])
        ```
    """
    params = as_parameters(params)
    if not data:
        raise InputError("A global fit needs at least one data set.")
    for d in data:
        _check(d, scales)
    _warn_of_deformed(data)
    named = [(part, _experiment(d, i)) for i, d in enumerate(data) for part in _by_compound_part(d, compound)]
    data, experiments = zip(*named, strict=True)
    comparisons = _comparisons(data, params, form, compound, _RTOL)
    misses = dict(zip(comparisons, map(Miss, data), strict=True))
    # What is wrong with one set would spread to those that are correlated with it.
    related = defaultdict(list)
    for experiment, (comparison, miss) in zip(experiments, misses.items(), strict=True):
        related[experiment, miss.kind, miss.is_sound].append(comparison)
    blocks = [
        terms.Term(covariance([misses[c] for c in block]), on=block, name=f"discrepancy of {experiment}")
        for (experiment, *_), members in related.items()
        for block in _in_blocks(members)
    ]
    kinds = [miss.kind for miss in misses.values()]
    present = [kind for kind in scales if kind in kinds]
    likelihood = RobustSets([scales[k] for k in present], list(map(present.index, kinds)), [k != "ay" for k in kinds])
    if weight is None:
        weight = inferred_power(Constraint(comparisons, blocks, likelihood), experiments, params, form.form)
    return Constraint(comparisons, blocks, likelihood, weight)


def _check(data: Dataset, scales: Mapping[str, Parameter]) -> None:
    name = data.label or "A data set"
    if data.meta.get("quantity") not in TYPES or "reaction" not in data.meta:
        raise InputError(f'{name} needs a meta with its "reaction", and a "quantity" among {", ".join(TYPES)}.')
    if (kind := TYPES[data.meta["quantity"]]) not in scales:
        raise InputError(f"{name} needs an error scale for {kind!r}. global_fit.error_scales() gives them all.")
    if kind != "ay" and not (as_numpy(data.y) > 0).all():
        raise InputError(f"{name} has a cross section that is not positive. Leave that point out.")


def _warn_of_deformed(data: Sequence[Dataset]) -> None:
    reactions = (d.meta["reaction"] for d in data)
    if deformed := sorted({str(reaction.target) for reaction in reactions if is_deformed(mean_mass_number(reaction))}):
        warnings.warn(
            f"The error model is checked on spherical nuclei, and not on deformed ones such as {', '.join(deformed)}. "
            "Leave those out, or fit them with CoupledXS.",
            RangeWarning,
            stacklevel=3,
        )


def _experiment(data: Dataset, number: int) -> str:
    """A subentry's number starts with that of its entry."""
    subentry = re.match(r"([0-9A-Z]\d{4})\d{3}", data.label)
    return str(data.meta.get("experiment", subentry[1] if subentry else data.label or f"data set {number}"))


def _in_blocks(experiment: Sequence[Comparison]) -> Iterator[list[Comparison]]:
    block: list[Comparison] = []
    for comparison in experiment:
        if block and sum(map(len, block)) + len(comparison) > _LARGEST_BLOCK:
            yield block
            block = []
        block.append(comparison)
    yield block


def _has_compound_part(data: Dataset) -> bool:
    is_affected = data.meta["quantity"] in ANGULAR or bool(data.meta.get("nonelastic"))
    return is_affected and data.meta["reaction"].projectile == NEUTRON and _energies(data).min() < COMPOUND_LIMIT


def _energies(data: Dataset) -> np.ndarray:
    return as_numpy(data.meta["Elab"] if data.meta["quantity"] in ANGULAR else data.x)


def _by_compound_part(data: Dataset, compound: Compound) -> list[Dataset]:
    """A fitted part is for one energy, so each low point of a cross section against energy becomes a set."""
    if compound != "fitted" or data.meta["quantity"] in ANGULAR or not _has_compound_part(data):
        return [data]
    is_low = _energies(data) < COMPOUND_LIMIT
    parts = [*np.flatnonzero(is_low)[:, None], np.flatnonzero(~is_low)]

    def at(rows: np.ndarray, values: dict[str, UserData]) -> dict[str, UserData]:
        return {name: value[rows] if np.shape(value) == is_low.shape else value for name, value in values.items()}

    columns = {"x": data.x, "y": data.y, "y_err": data.y_err, "norm_err": data.norm_err, "offset_err": data.offset_err}
    of_energy = {name: value for name, value in data.meta.items() if name in ("Elab", "k")}
    return [replace(data, meta=data.meta | at(rows, of_energy), **at(rows, columns)) for rows in parts if len(rows)]


def _comparisons(
    data: Sequence[Dataset], params: Sequence[Parameter], form: type[GlobalPotential], compound: Compound, rtol: float
) -> list[Comparison]:
    models: dict[Hashable, GlobalPotential] = {}
    fitted: dict[Hashable, Compound] = {}
    comparisons = []
    has_compound = list(map(_has_compound_part, data))
    targets = {d.meta["reaction"].target for d, is_low in zip(data, has_compound, strict=True) if is_low}
    if compound and compound != "fitted" and len(targets) > 1:
        raise InputError(
            f'Levels are those of one target, and these data are of {len(targets)}. Use compound="fitted".'
        )
    for d, is_low in zip(data, has_compound, strict=True):
        quantity = d.meta["quantity"]
        system: Hashable = is_low
        own = compound if is_low else False
        if own == "fitted":
            system = (d.meta["reaction"].target, _energies(d).item())
            own = fitted.setdefault(system, checked_compound(own, takes_levels=True))
        if (quantity, system) not in models:
            models[quantity, system] = form(quantity, params, compound=own, rtol=rtol)
        comparisons.append(Comparison(d, models[quantity, system]))
    return comparisons


def problem(
    entries: str | os.PathLike[str],
    subentries: list[str | int] | str | int | None = None,
    form: str = "koning_delaroche",
    free: list[str] | str | None = None,
    errors: str = "correlated",
    compound: Literal["fitted", False] | list[list[float]] | None = None,
    energies: Sequence[float] | None = None,
    targets: list[str] | str | None = None,
    fewest_points: int = 8,
    most_energies: int = 10,
) -> Problem:
    """A whole fit from plain values, for a config to name.

    Args:
        entries, subentries, targets, fewest_points, most_energies: As for `select`.
        form: "koning_delaroche", "chapel_hill" or "whitehead_lim_holt".
        free: The names of the coefficients to fit. By default all, but for Koning and Delaroche's step in A.
        errors: "correlated", as in `constraint`; or "reported", for the experiments' own errors and no more. A fit
            that misses the data by more than those has not converged.
        compound: For neutrons below 10 MeV: "fitted", False, or the target's levels as [energy, spin, parity].
        energies: The range in MeV. By default the form's own, from 10 MeV unless `compound` is given.

    Example:
        ```python
        problem = global_fit.problem("exfor/", subentries="O0208008", free=["v1_0", "rv_0", "d1_0"])
        posterior = tc.sample(problem, seed=0)
        ```
    """
    if form not in FORMS or errors not in ("correlated", "reported"):
        raise InputError(
            f"form is one of {', '.join(FORMS)}, and errors is correlated or reported; got {form} and {errors}."
        )
    model = FORMS[form]
    by_default = [name for name in model.form.published if name not in _MULTIMODAL]
    params = model.form.parameters(by_default if free is None else as_texts(free))
    low, high = model.form.energies
    energies = energies or (max(low, COMPOUND_LIMIT) if compound is None else low, high)
    data = select(entries, energies, targets, fewest_points, most_energies, as_texts(subentries))
    given: Compound = (
        [Level(E, spin, int(parity)) for E, spin, parity in compound] if isinstance(compound, list) else compound
    )
    if errors == "correlated":
        return Problem([constraint(data, params, error_scales(), form=model, compound=given)])
    data = [part for d in data for part in _by_compound_part(d, given)]
    comparisons = _comparisons(data, params, model, given, _RTOL_AS_REPORTED)
    return AsReported([Constraint(comparisons, [term for c in comparisons for term in c.reported_terms()])])

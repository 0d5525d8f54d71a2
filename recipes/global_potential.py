"""A global nucleon optical potential from a folder of EXFOR entries.

    python recipes/global_potential.py FOLDER

Each type of data has one model error, sampled with the potential (Pruitt, Escher and Rahman, Phys. Rev. C 107, 014602).
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal.reactions import DuplicateDataWarning, KoningDelaroche, koning_delaroche, read_exfor

TYPES = {"dXS/dA": "dxs", "dXS/dRuth": "dxs", "Ay": "ay", "sigma_total": "sig_tot", "sigma_reaction": "sig_rxn"}


def datasets(entries, energies=(10, 200), targets=None, fewest_points=8, most_energies=10):
    """Distinct nucleon data on isotopes with 24 ≤ A ≤ 209, or on `targets` such as ["40Ca", "208Pb"]."""
    with warnings.catch_warnings(action="ignore", category=DuplicateDataWarning):
        library = read_exfor(entries)
    low, high = energies
    chosen = []
    for m in library.distinct:
        is_wanted = str(m.target) in targets if targets else 24 <= m.target.A <= 209
        if not is_wanted or m.projectile.A != 1 or m.ExIAS is not None:
            continue
        if m.Einc is None:  # each energy costs a solve, and neighbours say much the same
            if (inside := np.flatnonzero((m.x >= low) & (m.x <= high))).size:
                kept = inside[np.linspace(0, len(inside) - 1, min(len(inside), most_energies), dtype=int)]
                chosen.append(tc.from_measurement(_only(m, kept)))
        elif low <= m.Einc <= high and len(m.y) >= fewest_points:
            chosen.append(tc.from_measurement(m))
    if not chosen:
        raise tc.InputError(f"None of the {len(library.measurements)} measurements in {entries} meets the selection.")
    return chosen


def _only(m, kept):
    names = ("x", "y", "statistical_err", "systematic_norm_err", "systematic_offset_err")
    return replace(m, **{name: np.broadcast_to(getattr(m, name), m.y.shape)[kept] for name in names})


def constraint(data, params, delta, weight=1.0):
    models = {quantity: KoningDelaroche(quantity, params) for quantity in TYPES}
    comparisons = [tc.Comparison(d, models[d.meta["quantity"]]) for d in data]
    terms = [term for comparison in comparisons for term in comparison.reported_terms()]
    for name, size in delta.items():
        if on := [c for c in comparisons if TYPES[c.data.meta["quantity"]] == name]:
            # An analysing power passes through zero, where a fractional error would vanish. Its error is absolute.
            terms.append((T.noise if name == "ay" else T.model_error)(size, log=False, on=on))
    return tc.Constraint(comparisons, terms, weight=weight)


def coefficients():
    """All but the place and width of a step in A, which has a separate mode between each pair of targets."""
    return [p for p in koning_delaroche.parameters() if p.name not in ("d2_centre", "d2_width")]


def model_errors():
    return {name: tc.Parameter(f"delta_{name}", stats.halfnorm(scale=0.3)) for name in dict.fromkeys(TYPES.values())}


def build(entries, democratic=False, **selection):
    """`democratic` scales the log likelihood by parameters/points, which widens the posterior."""
    data = datasets(entries, **selection)
    params = coefficients()
    weight = min(1.0, len(params) / sum(map(len, data))) if democratic else 1.0
    return tc.Problem([constraint(data, params, model_errors(), weight)])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    posterior = tc.sample(build(sys.argv[1]), "hmc", seed=0, ess=400, chains=8)
    print(posterior.summary())
    sys.exit(not posterior.converged)

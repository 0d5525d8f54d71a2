"""Fits the global potential to each half of the experiments on some targets, and predicts the other half.

python benchmarks/held_out_experiments.py ENTRIES

It does so for the eight targets from which the error model has its sizes, and then for the other spherical ones.
"""

import sys
import time
import warnings

import numpy as np

import torchcal as tc
from torchcal.reactions import global_fit, koning_delaroche

TARGETS = ["40Ca", "54Fe", "58Ni", "89Y", "90Zr", "120Sn", "208Pb", "209Bi"]
GRADIENTS = 8000  # enough for means and intervals, though not for an R-hat of 1.01 in every coefficient


def groups(entries):
    data = global_fit.select(entries)
    eight = [d for d in data if str(d.meta["reaction"].target) in TARGETS]
    return {"eight targets": eight, "other targets": [d for d in data if d not in eight]}


def covered(draws, y, level=95):
    low, high = np.percentile(draws, [50 - level / 2, 50 + level / 2], axis=0)
    return (low <= y) & (y <= high)


def cross_validate(data):
    """What 95% intervals cover of the points and of the sets' mean residuals, and χ² per coefficient."""
    experiments = sorted({d.label[:5] for d in data})
    halves = [[d for d in data if d.label[:5] in experiments[i::2]] for i in (0, 1)]
    params = [p for p in koning_delaroche.parameters() if p.name not in ("d2_centre", "d2_width")]
    scales = global_fit.error_scales()
    problems = [tc.Problem([global_fit.constraint(half, params, scales)]) for half in halves]
    points, inner, sets, coefficients = [], [], [], []
    for problem, other, unseen in zip(problems, problems[::-1], halves[::-1], strict=True):
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=tc.ConvergenceWarning):
            fit = tc.sample(problem, "hmc", seed=0, ess=200, chains=4, max_evaluations=GRADIENTS, progress=False)
        seconds = time.process_time() - start
        print(f"  power {problem.constraints[0].weight:.2f}, least ess {fit.ess:.0f}, {seconds:.0f} s", flush=True)
        coefficients.append(np.array([fit[p] for p in params]))
        theta = np.array([fit[n] if n in fit.names else np.full(len(fit.samples), 1.001) for n in other.names]).T
        draws = tc.predictive.predictive_draws(other, theta[:: max(1, len(theta) // 400)], seed=0)
        assert np.isfinite(draws).all()
        y = np.concatenate([d.y for d in unseen])
        points += list(covered(draws, y))
        inner += list(covered(draws, y, 68))
        low, centre, high = np.percentile(draws, [16, 50, 84], axis=0)
        for part in np.split(np.arange(len(y)), np.cumsum([len(d) for d in unseen])[:-1]):
            sets.append(covered(*(((v - centre) / (high - low))[..., part].mean(-1) for v in (draws, y))))
    first, second = coefficients
    chi2 = np.mean((first.mean(1) - second.mean(1)) ** 2 / (first.var(1) + second.var(1)))
    print(f"  95% bands cover {np.mean(points):.1%} of {len(points)} points, {np.mean(sets):.1%} of {len(sets)} sets")
    print(f"  68% bands cover {np.mean(inner):.1%} of the points; χ² per coefficient {chi2:.2f}")
    return np.mean(points), np.mean(sets), chi2


def passes(entries):
    results = []
    for name, data in groups(entries).items():
        print(name, flush=True)
        points, sets, chi2 = cross_validate(data)
        results.append(points >= 0.9 and sets >= 0.88 and chi2 < 2)
    return all(results)


if __name__ == "__main__":
    sys.exit(not passes(sys.argv[1]))

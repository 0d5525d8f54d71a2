"""Fits the global potential to each half of the experiments on nine targets, and predicts the other half.

python benchmarks/held_out_experiments.py ENTRIES
"""

import sys
import time

import numpy as np

import torchcal as tc
from torchcal.reactions import global_fit, koning_delaroche

TARGETS = ["27Al", "40Ca", "54Fe", "58Ni", "89Y", "90Zr", "120Sn", "208Pb", "209Bi"]


def covered(draws, y):
    low, high = np.percentile(draws, [2.5, 97.5], axis=0)
    return (low <= y) & (y <= high)


def cross_validate(entries):
    """What 95% intervals cover of the points and of the sets' mean residuals, and χ² per coefficient."""
    data = global_fit.select(entries, targets=TARGETS)
    experiments = sorted({d.label[:5] for d in data})
    halves = [[d for d in data if d.label[:5] in experiments[i::2]] for i in (0, 1)]
    params = [p for p in koning_delaroche.parameters() if p.name not in ("d2_centre", "d2_width")]
    scales = global_fit.error_scales()
    problems = [tc.Problem([global_fit.constraint(half, params, scales)]) for half in halves]
    points, sets, coefficients = [], [], []
    for problem, other, unseen in zip(problems, problems[::-1], halves[::-1], strict=True):
        start = time.process_time()
        fit = tc.sample(problem, "hmc", seed=0, ess=200, chains=8)
        print(
            f"converged {fit.converged}, {fit.evaluations} gradients, {time.process_time() - start:.0f} s", flush=True
        )
        coefficients.append(np.array([fit[p] for p in params]))
        theta = np.array([fit[n] if n in fit.names else np.full(len(fit.samples), 1.001) for n in other.names]).T
        draws = tc.predictive.predictive_draws(other, theta[:: max(1, len(theta) // 400)], seed=0)
        y = np.concatenate([d.y for d in unseen])
        points += list(covered(draws, y))
        low, centre, high = np.percentile(draws, [16, 50, 84], axis=0)
        for part in np.split(np.arange(len(y)), np.cumsum([len(d) for d in unseen])[:-1]):
            sets.append(covered(*(((v - centre) / (high - low))[..., part].mean(-1) for v in (draws, y))))
    first, second = coefficients
    chi2 = np.mean((first.mean(1) - second.mean(1)) ** 2 / (first.var(1) + second.var(1)))
    print(f"{np.mean(points):.1%} of {len(points)} points, {np.mean(sets):.1%} of {len(sets)} sets; χ² {chi2:.2f}")
    return np.mean(points), np.mean(sets), chi2


def passes(scores):
    points, sets, chi2 = scores
    return points >= 0.9 and sets >= 0.88 and chi2 < 2


if __name__ == "__main__":
    sys.exit(not passes(cross_validate(sys.argv[1])))

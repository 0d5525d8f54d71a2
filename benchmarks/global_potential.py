"""The global fit of recipes/global_potential.py, beside jitr's time for a pass over the same data, on one thread."""

import timing  # isort: skip

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import periodictable
import torch
from optical_model import ask

import torchcal as tc
from torchcal.reactions import KoningDelaroche, Workspace, global_fit, koning_delaroche
from torchcal.reactions.kinematics import coulomb_radius_of

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))  # ahead of this file, which has the same name
import global_potential as recipe

FITTED, LEFT_OUT = ["27Al", "40Ca", "54Fe", "58Ni", "89Y", "120Sn", "208Pb", "209Bi"], "90Zr"
CHAINS, FULL_BATCH, SAMPLE = 8, 256, 20


def survey(entries):
    """Every nucleon set from 10 to 200 MeV beside the published potential, as a check on units and frames."""
    compared, ratios, off = 0, [], defaultdict(list)
    for m in tc.reactions.read_exfor(entries).measurements:
        A = m.target.A or round(periodictable.elements[m.target.Z].mass)
        energies = m.x if m.Einc is None else np.full(len(m.y), m.Einc)
        inside = np.flatnonzero((energies >= 10) & (energies <= 200))
        if m.projectile.A != 1 or A <= 4 or not m.is_elastic or m.quantity not in recipe.TYPES or not inside.size:
            continue
        inside = inside[:: 1 if m.Einc else 1 + len(inside) // 5]
        data = tc.from_measurement(m, tc.reactions.Reaction((A, m.target.Z), m.projectile))
        y, ym = data.y[inside], KoningDelaroche(m.quantity, [], rtol=0.03).bind(data.x[inside], data.meta)()
        compared += 1
        if m.quantity != "Ay":
            ratios.append(np.median(y / ym))
            if not 1 / 3 < ratios[-1] < 3:
                off[m.subentry, m.process].append(f"{ratios[-1]:.2g}")
        elif len(y) > 5 and (cosine := y @ ym / np.sqrt((y @ y) * (ym @ ym))) < -0.3:
            off[m.subentry, m.process].append(f"Ay of the other sign (cosine {cosine:.2f})")
    print(f"{compared} sets; the median of data/prediction over cross sections is {np.median(ratios):.3f}")
    print(f"{sum(map(len, off.values()))} are off:")
    for (subentry, process), found in off.items():
        print(f"  {subentry} {process}: {', '.join(found)}")


def jitr_pass(peer, data):
    """jitr too gets one solve for all the data at one energy, and only the waves that the published potential needs."""
    solves = list({(str(d.meta["reaction"]), d.meta["Elab"]): d for d in data}.values())
    cases = []
    for i in np.random.default_rng(0).choice(len(solves), SAMPLE, replace=False):
        reaction, Elab, angles = solves[i].meta["reaction"], solves[i].meta["Elab"], solves[i].x
        predictor = KoningDelaroche("dXS/dA", []).bind(angles, {"reaction": reaction, "Elab": Elab})
        central, spin_orbit = koning_delaroche.arguments(Workspace(reaction, reaction.kinematics(Elab)))
        case = {"target": reaction.target, "projectile": reaction.projectile, "Elab": Elab, "angles": angles.tolist()}
        case |= {"values": [*central, *spin_orbit, *spin_orbit[1:3]], "Rc": coulomb_radius_of(reaction.target.A)}
        grid = predictor.grids[0]
        cases.append(case | {"radius": grid.matching_radius, "lmax": grid.lmax, "exact": predictor().tolist()})
    seconds, errors = np.array(ask(peer, "values", cases)).T
    print(
        f"jitr: {seconds.mean() * 1e3:.2f} ± {seconds.std(ddof=1) / SAMPLE**0.5 * 1e3:.2f} ms a solve on {SAMPLE} of "
        f"the {len(solves)}, with errors of {np.median(errors):.1e} (median) and up to {errors.max():.1e}"
    )
    return seconds.mean() * len(solves)


def gradient_cost(problem, rows, calls):
    centre = torch.cat([p.value.detach().reshape(-1) for p in problem.params])
    noise = torch.randn(rows, len(centre), dtype=centre.dtype, generator=torch.Generator().manual_seed(0))
    theta = (centre * (1 + 0.003 * noise)).requires_grad_()
    return timing.seconds(lambda: torch.autograd.grad(problem.log_posterior(theta).sum(), theta), calls, 5) / rows


def costs(problem, data, params, delta):
    together = gradient_cost(problem, CHAINS, 2) / len(data)
    sample = [data[i] for i in np.linspace(0, len(data) - 1, 3 * SAMPLE, dtype=int)]
    alone = np.mean(
        [gradient_cost(tc.Problem([recipe.constraint([d], params, delta, 1.0)]), FULL_BATCH, 1) for d in sample]
    )
    print(
        f"gradient, per distribution: {together * 1e6:.0f} µs together in {CHAINS} rows; {alone * 1e6:.0f} µs "
        f"alone in {FULL_BATCH} rows (mean of {len(sample)})   ratio {together / alone:.2f}"
    )


def scores(name, problem, data, posterior):
    samples = np.column_stack([posterior[name].ravel() for name in problem.names])
    fitted = samples.mean(0)
    published = np.array([koning_delaroche.PUBLISHED.get(n, v) for n, v in zip(problem.names, fitted, strict=True)])
    y, y_err = (np.concatenate([getattr(d, field) for d in data]) for field in ("y", "y_err"))
    print(f"{name}: {len(data)} distributions, {len(y)} points, {(y_err > 0).sum()} with errors. χ² per point:")
    for label, theta in (("this fit", fitted), ("Koning-Delaroche", published)):
        pulls = ((y - problem.predict(theta)[0])[y_err > 0] / y_err[y_err > 0]) ** 2
        print(f"  {label:<18}{pulls.mean():.1f} (median {np.median(pulls):.1f}) with independent reported errors alone")
    draws = tc.predictive.predictive_draws(problem, samples[:: len(samples) // 200], n_rep=2, seed=0)
    for level in (68, 95):
        low, high = tc.predictive.predictive_band(draws, (50 - level / 2, 50 + level / 2))
        print(f"  the {level}% predictive interval covers {np.mean((low <= y) & (y <= high)):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", help="EXFOR entries with nucleon elastic scattering on the targets named here")
    parser.add_argument("--peer", help="a Python with jitr and emcee")
    parser.add_argument("--no-fit", action="store_true", help="time the density and jitr only")
    parser.add_argument("--survey", action="store_true", help="only compare all the data with Koning-Delaroche")
    arguments = parser.parse_args()
    if arguments.survey:
        sys.exit(survey(arguments.entries))
    print(f"{timing.processor()}, torch {torch.__version__}, {tc.ops.cpu_kernels()}, {torch.get_num_threads()} thread")

    start = time.process_time()
    angular = [
        d for d in recipe.datasets(arguments.entries, targets=[*FITTED, LEFT_OUT]) if not np.ndim(d.meta["Elab"])
    ]
    data, unseen = (
        [d for d in angular if (str(d.meta["reaction"].target) == LEFT_OUT) == out] for out in (False, True)
    )
    print(f"reading: {time.process_time() - start:.0f} s")
    start, params, delta = time.process_time(), recipe.coefficients(), recipe.model_errors()
    problem = tc.Problem([recipe.constraint(data, params, delta)])
    compiling = time.process_time() - start
    print(f"binding and compiling {len(data)} distributions with {problem.ndim} parameters: {compiling:.0f} s")
    costs(problem, data, params, delta)
    if arguments.peer:
        print(f"jitr's pass over the data: {jitr_pass(arguments.peer, data):.2f} s")
    if not arguments.no_fit:
        start = time.process_time()
        posterior = tc.sample(problem, "hmc", seed=0, ess=400, chains=CHAINS, progress=False)
        total = time.process_time() - start + compiling
        print(
            f"fit: converged {posterior.converged}, ess {posterior.ess:.0f}, {posterior.evaluations} gradients; "
            f"{total:.0f} s with binding"
        )
        print(global_fit.report(problem, posterior.samples.mean(0)))
        print("model errors:", ", ".join(f"{n} {posterior[n].mean():.3f}" for n in problem.names if "delta" in n))
        scores("fitted", problem, data, posterior)
        scores(f"{LEFT_OUT}, left out", tc.Problem([recipe.constraint(unseen, params, delta)]), unseen, posterior)
        sys.exit(not posterior.converged)

"""The optical-model solver and its sampler beside jitr and emcee, on one thread.

The sampler's part needs the `lead` problem under TORCHCAL_REFERENCE, and is skipped without it.
"""

import timing  # isort: skip

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import torchcal as tc

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import reference

BATCH = 256
# Koning and Delaroche's potentials, rounded: target, projectile, Elab, Rc, then the 15 numbers.
CASES = {
    "n + 208Pb, 14 MeV": (
        (208, 82),
        (1, 0),
        14.0,
        7.32,
        [43.3, 7.32, 0.647, 1.0, 7.32, 0.647, 6.1, 7.40, 0.51, 6.0, 6.38, 0.59, -0.05, 6.38, 0.59],
    ),
    "p + 48Ca, 35 MeV": (
        (48, 20),
        (1, 1),
        35.0,
        4.62,
        [47.1, 4.33, 0.671, 3.5, 4.33, 0.671, 6.9, 4.67, 0.544, 5.1, 3.66, 0.59, -0.21, 3.66, 0.59],
    ),
}


def ask(peer, task, request):
    command = [peer, Path(__file__).with_name("jitr_peer.py"), task]
    return json.loads(
        subprocess.run(command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def solver(peer, name, target, projectile, Elab, Rc, values):
    angles = np.deg2rad(np.arange(2.0, 179, 2))
    meta = {"reaction": tc.reactions.Reaction(target, projectile), "Elab": Elab}
    potential = dict(zip(reference.CENTRAL + reference.SPIN_ORBIT, values, strict=True), Rc=Rc)
    exact = reference.optical_model("dXS/dA", potential, rtol=1e-7)[0].bind(angles, meta)(*values)
    case = {"target": target, "projectile": projectile, "Elab": Elab, "Rc": Rc, "values": values}
    jitr = ask(peer, "solver", case | {"angles": angles.tolist(), "exact": exact.tolist()})

    model, _ = reference.optical_model("dXS/dA", potential, spread=0.05)
    predictor = model.bind(angles, meta)
    rows = torch.tensor(values * np.random.default_rng(0).uniform(0.95, 1.05, (BATCH, 15)))
    leaves = rows.clone().requires_grad_()
    ours = {
        "value, batched": timing.seconds(lambda: predictor(*rows.unbind(1)), 20) / BATCH,
        "value and gradient, batched": timing.seconds(
            lambda: torch.autograd.grad(predictor(*leaves.unbind(1)).sum(), leaves), 20
        )
        / BATCH,
        "one value": timing.seconds(lambda: predictor(*values), 300),
        "binding": timing.seconds(lambda: model.bind(angles, meta), 3),
    }
    print(f"\n{name}\n  torchcal: {predictor.grids[0]}; error {np.abs(predictor(*values) / exact - 1).max():.1e}")
    print(f"  jitr: {jitr['settings']}; error {jitr['error']:.1e}")
    for task, seconds in ours.items():
        theirs = jitr["bind" if task == "binding" else "value"]
        print(f"  {task:<28}{seconds * 1e6:10.1f} µs   jitr {theirs * 1e6:10.0f} µs   ratio {theirs / seconds:.1f}")


def sampler(peer, steps):
    rates = []
    problem, answer = reference.lead()
    for seed in range(5):
        start = time.process_time()
        posterior = tc.sample(reference.lead()[0], seed=seed, progress=False)
        elapsed = time.process_time() - start
        assert posterior.converged
        rates.append(posterior.ess / elapsed)
    data = problem.constraints[0].comparisons[0].data
    start = np.random.default_rng(0).choice(posterior.samples, 32, replace=False)
    case = {"target": (208, 82), "projectile": (1, 0), "Elab": data.meta["Elab"], "angles": data.x.tolist()}
    case |= {"y": data.y.tolist(), "y_err": data.y_err.tolist(), "start": start.tolist()}
    emcee = ask(
        peer,
        "lead",
        case | {"steps": steps, "prior": [p["prior"]["normal"] for p in answer["parameters"].values()]},
    )
    # As if it had run on to 4000 effective samples, which spreads its warm-up thinner.
    theirs = 4000 / (emcee["warm_up"] + emcee["sampling"] * 4000 / emcee["ess"])
    print("\nlead, effective samples per CPU second, warm-up included")
    print(f"  torchcal: median {np.median(rates):.0f}, from {min(rates):.0f} to {max(rates):.0f} over 5 seeds")
    print(f"  emcee on jitr: {theirs:.1f} ({emcee['ess']:.0f} drawn)   ratio {np.median(rates) / theirs:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python with jitr and emcee")
    parser.add_argument("--steps", type=int, default=3000, help="emcee's steps after warm-up")
    arguments = parser.parse_args()
    print(f"{timing.processor()}, torch {torch.__version__}, {tc.ops.cpu_kernels()}, {torch.get_num_threads()} thread")
    for name, case in CASES.items():
        solver(arguments.peer, name, *case)
    if os.environ.get("TORCHCAL_REFERENCE"):
        sampler(arguments.peer, arguments.steps)
    else:
        print("\nlead: skipped, as TORCHCAL_REFERENCE is not set")

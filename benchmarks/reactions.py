"""The reaction models beside the spherical one, on one thread.

Frescox cannot be installed as a package, so its times are those that were measured with its answers: the whole
process on one ordinary core, at a step of 0.05 fm, of which 10 ms is start-up.
"""

import timing  # isort: skip

import sys
import time

import numpy as np
import torch
from scipy import stats

import torchcal as tc
from torchcal.reactions import CoupledXS, ElasticXS, InelasticXS, Level, Orbital, Reaction, TransferXS, potentials

ANGLES = np.deg2rad(np.arange(5.0, 176, 5))
FORMS = (potentials.central, potentials.spin_orbit)
NICKEL = [47.3, 4.645, 0.67, 2.8, 4.645, 0.67, 6.2, 4.955, 0.55, 5.2, 3.948, 0.59]
DEUTERON = [93.0, 4.452, 0.76, 2.4, 5.187, 0.55, 10.2, 5.342, 0.71, 3.56, 3.755, 1.01]
CALCIUM = [53.5, 4.355, 0.67, 2.1, 4.355, 0.67, 8.2, 4.684, 0.54, 5.3, 3.659, 0.59]
TUNGSTEN = [46.5, 7.053, 0.64, 0.3, 7.053, 0.64, 3.6, 7.11, 0.52, 6.2, 6.37, 0.59]
SAMARIUM = [49.5, 6.271, 0.72, 3.8, 6.807, 0.66, 5.5, 6.807, 0.66, 5.6, 5.628, 0.63]


def uncertain(name, value):
    return tc.Parameter(name, stats.norm(value, 0.03 * abs(value)))


def model(kind, values, **options):
    params = [uncertain(f"p{i}", value) for i, value in enumerate(values)]
    return kind("dXS/dA", *FORMS, lambda workspace, *v: (v[:9], v[9:]), params, **options)


def rotor(values, energies, lengths):
    band = [Level(energy, 2 * i, 1) for i, energy in enumerate(energies)]
    deformation = {order: uncertain(f"delta{order}", length) for order, length in lengths.items()}
    return model(CoupledXS, values, levels=band, level=1, deformation=deformation, max_multipole=4)


def excitation(**options):
    return model(InelasticXS, NICKEL, level=Level(1.454, 2, 1), deformation=uncertain("delta", 0.9), **options)


def transfer():
    well = (uncertain("R", 4.543), uncertain("a", 0.65), 6.0)
    return model(TransferXS, CALCIUM, orbital=Orbital(1, 1, 1.5), well=well, spectroscopic_factor=uncertain("S", 1))


# The model, the target, the projectile, Elab, the batch, and Frescox's milliseconds.
CASES = {
    "p + 58Ni, elastic": (lambda: model(ElasticXS, NICKEL), (58, 28), (1, 1), 30.0, 256, None),
    "d + 58Ni, elastic": (lambda: model(ElasticXS, DEUTERON), (58, 28), (2, 1), 21.6, 256, 15),
    "p + 58Ni, 2+, nuclear": (lambda: excitation(coulomb_moment=0), (58, 28), (1, 1), 30.0, 64, 21),
    "p + 58Ni, 2+, and Coulomb": (excitation, (58, 28), (1, 1), 30.0, 64, 22),
    "48Ca(d,p), ADWA": (transfer, (48, 20), (2, 1), 19.3, 64, 21),
    "n + 184W, rotor": (
        lambda: rotor(TUNGSTEN, [0, 0.1112, 0.3641], {2: 1.58, 4: -0.49}),
        (184, 74),
        (1, 0),
        3.4,
        16,
        120,
    ),
    "p + 154Sm, rotor": (
        lambda: rotor(SAMARIUM, [0, 0.082, 0.2668], {2: 1.72, 4: 0.45}),
        (154, 62),
        (1, 1),
        35.0,
        8,
        410,
    ),
}


def measure(build, target, projectile, Elab, batch):
    """Milliseconds for a row: a value, and a value with its gradient. Then the seconds to bind, and the grid."""
    start = time.process_time()
    predictor = build().bind(ANGLES, {"reaction": Reaction(target, projectile), "Elab": Elab})
    binding = time.process_time() - start
    centre = np.array([p.value.item() for p in predictor.params])
    rows = torch.tensor(centre * np.random.default_rng(0).uniform(0.97, 1.03, (batch, len(centre))))
    leaves = rows.clone().requires_grad_()
    value = timing.seconds(lambda: predictor(*rows.unbind(1)), repeats=5)
    gradient = timing.seconds(lambda: torch.autograd.grad(predictor(*leaves.unbind(1)).sum(), leaves), repeats=5)
    return 1e3 * value / batch, 1e3 * gradient / batch, binding, predictor.grids[0]


if __name__ == "__main__":
    print(f"{timing.processor()}, torch {torch.__version__}, {tc.ops.cpu_kernels()}, {torch.get_num_threads()} thread")
    print(f"{'':<28}{'value, ms':>10}{'spherical':>11}{'gradient':>10}{'Frescox, ms':>13}{'binding, s':>12}")
    spherical = None
    for name, (*case, frescox) in CASES.items():
        if spherical and not all(word in name for word in sys.argv[1:]):
            continue
        value, gradient, binding, grid = measure(*case)
        spherical = spherical or value
        ratios = f"{value / spherical:10.0f}x{gradient / value:9.1f}x"
        print(f"{name:<28}{value:10.3f}{ratios}{frescox or '':>13}{binding:12.1f}   {grid}", flush=True)

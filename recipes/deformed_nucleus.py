"""One fit of a potential and a shape to the elastic and inelastic scattering of neutrons from a deformed nucleus.

    python recipes/deformed_nucleus.py

The data are simulated for n + 184W at 3.4 MeV. A spherical fit of the elastic data follows, to show what it gets wrong.
"""

import numpy as np
from scipy import stats

import torchcal as tc
from torchcal.reactions import CoupledXS, ElasticXS, Level, Reaction, potentials

TRUTH = {"V": 46.5, "Wd": 3.6, "delta2": 1.58, "delta4": -0.49}
BAND = [Level(0.0, 0, 1), Level(0.1112, 2, 1), Level(0.3641, 4, 1)]
META = {"reaction": Reaction(target=(184, 74), projectile=(1, 0)), "Elab": 3.4}
FORMS = (potentials.central, potentials.spin_orbit)


def arguments(workspace, V, Wd):
    return (V, 7.05, 0.64, 0.3, 7.05, 0.64, Wd, 7.11, 0.52), (6.2, 6.37, 0.59)


def main(ess=400):
    rng = np.random.default_rng(0)
    depths = [tc.Parameter("V", stats.norm(47, 1.5)), tc.Parameter("Wd", stats.lognorm(0.4, scale=5))]
    shape = {2: tc.Parameter("delta2", stats.norm(1.5, 0.2)), 4: tc.Parameter("delta4", stats.norm(-0.3, 0.2))}
    angles = np.deg2rad(np.arange(20.0, 165, 10))

    # The three levels have one potential and one shape, so the problem solves the coupled equations once for all.
    comparisons = []
    for level, error in enumerate((0.04, 0.06, 0.12)):
        model = CoupledXS(
            "dXS/dA", *FORMS, arguments, depths, levels=BAND, level=level, deformation=shape, compound=False
        )
        exact = model.bind(angles, META)(*TRUTH.values())
        data = tc.Dataset(angles, exact * (1 + error * rng.normal(size=len(angles))), error * exact, meta=META)
        comparisons.append(tc.Comparison(data, model))
    # There is one mode, so a Gaussian about it, corrected by importance sampling, needs the fewest solves.
    posterior = tc.sample(tc.Problem([tc.Constraint(comparisons)]), "laplace", seed=0, ess=ess)
    print(posterior.summary())

    spherical = tc.Comparison(comparisons[0].data, ElasticXS("dXS/dA", *FORMS, arguments, depths, compound=False))
    miss = tc.terms.model_error(tc.Parameter("miss", stats.halfnorm(scale=0.3)), log=False)
    distorted = tc.sample(tc.Problem([tc.Constraint([spherical], [miss])]), seed=0, ess=ess)["Wd"]
    print(f"A sphere needs Wd = {distorted.mean():.1f} ± {distorted.std():.1f} MeV, for a true {TRUTH['Wd']}.")
    return posterior


if __name__ == "__main__":
    raise SystemExit(not main().converged)

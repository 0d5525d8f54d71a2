"""An elastic fit carried to a (d,p) prediction, and then to a spectroscopic factor.

    python recipes/transfer_from_elastic.py

The data are simulated for 48Ca(d,p)49Ca at 20 MeV. The ADWA needs the nucleons' potentials at 10 MeV, and the exit
channel the proton's at 23 MeV, so those are the energies of the elastic data.
"""

import numpy as np
from scipy import stats

import torchcal as tc
from torchcal.reactions import KoningDelaroche, Orbital, Reaction, TransferXS, koning_delaroche

TRUTH = {"v1_0": 58.0, "rv_0": 1.32, "av_0": 0.66, "d1_0": 17.5, "rd_0": 1.33, "S": 0.74}
CALCIUM = (48, 20)
DEUTERONS = {"reaction": Reaction(CALCIUM, (2, 1)), "Elab": 20.0}


def simulated(model, degrees, meta, error, rng):
    angles = np.deg2rad(degrees)
    exact = model.bind(angles, meta)(*(TRUTH[p.name] for p in model.params))
    data = tc.Dataset(angles, exact * (1 + error * rng.normal(size=len(angles))), error * exact, meta=meta)
    return tc.Comparison(data, model)


def main(ess=400):
    rng = np.random.default_rng(0)
    params = [p for p in koning_delaroche.parameters() if p.name in TRUTH]
    optical = KoningDelaroche("dXS/dA", params)
    elastic = [
        simulated(optical, np.arange(20.0, 165, 8), {"reaction": Reaction(CALCIUM, beam), "Elab": Elab}, 0.1, rng)
        for beam, Elab in (((1, 0), 10.0), ((1, 1), 10.0), ((1, 1), 23.0))
    ]
    potential = tc.sample(tc.Problem([tc.Constraint(elastic)]), seed=0, ess=ess)

    # The transfer takes the elastic model's own potential. Every draw goes through it in one call.
    nucleon = (optical.central, optical.spin_orbit, optical.args_from_params, params)
    single_particle = TransferXS("dXS/dA", *nucleon, orbital=Orbital(nodes=1, l=1, j=1.5))
    degrees = np.arange(3.0, 46, 4)
    every = len(potential.samples) // 200
    draws = single_particle.bind(np.deg2rad(degrees), DEUTERONS)(*(potential[p][::every] for p in params))
    print("angle   16%   50%   84%  (mb/sr, for a spectroscopic factor of 1)")
    for angle, band in zip(degrees, 1000 * tc.predictive.predictive_band(draws).T, strict=True):
        print(f"{angle:5.0f}", *(f"{value:5.1f}" for value in band))

    # Fitted beside the elastic data, the spectroscopic factor carries the uncertainty of the potential.
    S = tc.Parameter("S", stats.uniform(0, 1.5))
    transfer = TransferXS("dXS/dA", *nucleon, orbital=Orbital(nodes=1, l=1, j=1.5), spectroscopic_factor=S)
    measured = simulated(transfer, degrees, DEUTERONS, 0.05, rng)
    posterior = tc.sample(tc.Problem([tc.Constraint([*elastic, measured])]), seed=0, ess=ess)
    anc = transfer.bound_state(DEUTERONS, *(posterior[p] for p in transfer.params)).anc
    print(posterior.summary())
    print(f"ANC = {anc.mean():.2f} ± {anc.std():.2f} fm^(-1/2)")
    return posterior


if __name__ == "__main__":
    raise SystemExit(not main().converged)

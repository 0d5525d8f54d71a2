"""Conformational states of a simulated molecule whose arm swings through 40 degrees, from its images alone."""

import tempfile
from pathlib import Path

import numpy as np

import torchcal as tc


def main(folder, count=2000, box=32):
    truth = tc.cryoem.simulate(folder, count, box, snr=0.3, swing=40, seed=0)
    states = tc.cryoem.preimage(tc.cryoem.read_particles(truth.path))
    states.save(folder)

    correlation = np.corrcoef(states.latent[:, 0], truth.latent[:, 0])[0, 1]
    print(states)
    print(f"The first coordinate correlates {abs(correlation):.2f} with the arm's angle.")
    tc.cryoem.trajectory(truth.path, states.model, between=(0, len(states.maps) - 1)).save(Path(folder, "movie"))
    print(f"See {Path(folder, 'report.html')}, and open {Path(folder, 'movie', 'trajectory.cxc')} in ChimeraX.")
    return states


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    main(tempfile.mkdtemp(prefix="cryoem-", dir="runs"))

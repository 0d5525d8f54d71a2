"""One table for the particles."""

from pathlib import Path

import numpy as np
import pandas as pd

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.space import LAST, Space
from torchcal.io import atomic_path

_FORMULA = r"^(?=[=+\-@\s])"  # a spreadsheet would run a cell that starts so


def particle_table(particles: Particles, space: Space, labels: np.ndarray, populations: Populations) -> pd.DataFrame:
    columns = {"image": particles.table["rlnImageName"].astype(str).to_numpy()}
    if particles.uid is not None:
        columns["uid"] = particles.uid
    columns |= {
        "state": labels,
        "class": populations.labels,
        "class_probability": populations.probability.max(1),
        "contrast": space.nuisances.contrast.numpy(),
        "junk": space.nuisances.junk.numpy(),
    }
    blocks = {"latent": space.reported, "latent_sd": space.reported_sd, "component": space.coordinates[:, LAST]}
    for name, block in blocks.items():
        if block is not None:
            columns |= {f"{name}_{i}": values for i, values in enumerate(block.numpy().T)}
    return pd.DataFrame(columns)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """An image whose name looks like a formula has no number before it, so it is a path, and ./ makes it text."""
    table = table.assign(image=table["image"].str.replace(_FORMULA, "./", regex=True))
    with atomic_path(path) as temporary:
        table.to_csv(temporary, index=False, encoding="utf-8")

"""cryoSPARC's aberrations as RELION's Zernike coefficients and magnification matrix.

With k in 1/Å at the angle θ, and cryoSPARC's fields in Å:

    odd  = −2π [k·shift + λ² k² k·tilt + λ² k³ (trefoil₀ cos 3θ + trefoil₁ sin 3θ) / 3]
    even = 2π λ³ k⁴ [tetra₀ cos 2θ + tetra₁ sin 2θ + (tetra₂ cos 4θ + tetra₃ sin 4θ) / 4]
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd


def wavelength(kilovolts: np.ndarray) -> np.ndarray:
    """Of an electron, in Å."""
    volts = 1e3 * kilovolts
    return 12.2643247 / np.sqrt(volts * (1 + 0.978466e-6 * volts))


def relion_aberrations(cs: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A row for each particle, and only the columns that are needed."""
    count = len(cs["uid"])
    sizes = {"shift_A": 2, "tilt_A": 2, "trefoil_A": 2, "tetra_A": 4, "anisomag": 4}
    shift, tilt, trefoil, tetra, stretch = (
        cs.get(f"ctf/{name}", np.zeros((count, size))).reshape(count, size).T.astype(float)
        for name, size in sizes.items()
    )
    length = wavelength(cs["ctf/accel_kv"].astype(float)) if "ctf/accel_kv" in cs else np.zeros(count)
    columns = pd.DataFrame(index=range(count))

    # Zernike's coma is (3k³ − 2k) cos θ, and his secondary astigmatism (4k⁴ − 3k²) cos 2θ. Lower terms cancel the rest.
    coma = -2 * np.pi / 3 * length**2 * tilt
    linear = -2 * np.pi * shift + 2 * coma
    threefold = -2 * np.pi / 3 * length**2 * trefoil
    twofold, fourfold = np.split(np.pi / 2 * length**3 * tetra, 2)
    zero = np.zeros(count)
    odd = [linear[1], linear[0], threefold[1], coma[1], coma[0], threefold[0]]
    even = [zero, 3 * twofold[1], zero, 3 * twofold[0], fourfold[1], twofold[1], zero, twofold[0], fourfold[0]]
    for label, coefficients in (("rlnOddZernike", odd), ("rlnEvenZernike", even)):
        if np.any(coefficients):
            distinct, which = np.unique(np.stack(coefficients, 1), axis=0, return_inverse=True)
            texts = [f"[{','.join(map(repr, row))}]" for row in distinct.tolist()]
            columns[label] = np.array(texts, dtype=object)[which]

    if stretch.any():
        # cryoSPARC stores the matrix less the identity, and some programs that write its format store the matrix.
        identity = np.outer(stretch[0] < 0.5, [1, 0, 0, 1])
        columns[["rlnMagMat00", "rlnMagMat01", "rlnMagMat10", "rlnMagMat11"]] = stretch.T + identity
    return columns

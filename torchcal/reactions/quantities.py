"""The names of what is measured, and how figures show each."""

import numpy as np

from torchcal.models import Axes

TENSOR_POWERS = ("T20", "T21", "T22")
ANALYSING_POWERS = ("Ay", "iT11", *TENSOR_POWERS)
ANGULAR = ("dXS/dA", "dXS/dRuth", *ANALYSING_POWERS)
LEGENDRE = ("legendre", "legendre_ratio")
CROSS_SECTIONS = ("sigma_total", "sigma_reaction", "sigma_elastic", "sigma_absorption", "sigma")
RESONANCE_AVERAGES = ("S0", "S1", "R_prime")
INTEGRAL = CROSS_SECTIONS + RESONANCE_AVERAGES

_LABELS = {
    "dXS/dA": "dσ/dΩ (b/sr)",
    "dXS/dRuth": "ratio to Rutherford",
    "Ay": "analysing power",
    "sigma_total": "total cross section (b)",
    "sigma_reaction": "reaction cross section (b)",
    "sigma_elastic": "elastic cross section (b)",
    "sigma_absorption": "absorption cross section (b)",
    "sigma": "cross section (b)",
    "legendre": "Legendre coefficient (b/sr)",
    "legendre_ratio": "Legendre coefficient over the first",
    "S0": "s-wave strength function",
    "S1": "p-wave strength function",
    "R_prime": "scattering radius (fm)",
}


def axes_of(quantity: str) -> Axes:
    label = _LABELS.get(quantity, quantity)
    if quantity in LEGENDRE:
        return Axes("order", label)
    if quantity in INTEGRAL:
        return Axes("laboratory energy (MeV)", label)
    return Axes("centre-of-mass angle (degrees)", label, 180 / np.pi, log_y=quantity not in ANALYSING_POWERS)

"""Native operators, each with a plain-torch twin."""

from torchcal.ops.backend import cpu_kernels
from torchcal.ops.coupled import Blocks, coupled_wave, coupled_wave_twin
from torchcal.ops.factors import factor_log_prob, factor_quadratic, factor_stack
from torchcal.ops.radial import radial_ratio, radial_ratio_twin, radial_wave, radial_wave_twin, wave_table
from torchcal.ops.status import cuda_status
from torchcal.ops.woods_saxon import woods_saxon_terms, woods_saxon_terms_twin

__all__ = [
    "Blocks",
    "coupled_wave",
    "coupled_wave_twin",
    "cpu_kernels",
    "cuda_status",
    "factor_log_prob",
    "factor_quadratic",
    "factor_stack",
    "radial_ratio",
    "radial_ratio_twin",
    "radial_wave",
    "radial_wave_twin",
    "wave_table",
    "woods_saxon_terms",
    "woods_saxon_terms_twin",
]

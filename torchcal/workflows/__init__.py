"""Loops over fits, as one call each. The `verdict` of each result is on all of its fits."""

from torchcal.workflows.calibration import Calibration, simulation_based_calibration
from torchcal.workflows.cut import CutPosterior, cut_posterior
from torchcal.workflows.evidence import EvidenceTable, evidence_table
from torchcal.workflows.leave_out import LeftOut, Stacking, leave_one_experiment_out, stacking
from torchcal.workflows.outliers import Rejection, reject_outliers
from torchcal.workflows.safe_bayes import SafeBayes, safe_bayes

__all__ = [
    "Calibration",
    "CutPosterior",
    "EvidenceTable",
    "LeftOut",
    "Rejection",
    "SafeBayes",
    "Stacking",
    "cut_posterior",
    "evidence_table",
    "leave_one_experiment_out",
    "reject_outliers",
    "safe_bayes",
    "simulation_based_calibration",
    "stacking",
]

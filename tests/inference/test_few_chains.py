import numpy as np
import torch
from scipy import stats

import torchcal as tc
from torchcal.inference.hamiltonian.adaptation import Ensemble
from torchcal.inference.targets.target import Target


def test_four_chains_learn_a_stiff_metric_in_forty_dimensions():
    rng = np.random.default_rng(0)
    design = np.geomspace(1, 1000, 40)[:, None] * stats.ortho_group.rvs(40, random_state=rng)
    model = tc.Model(lambda x, c: x @ c, [tc.Parameter("c", stats.norm(), shape=40)])
    target = Target(tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(design, rng.normal(size=40), 1.0), model)])]))
    with torch.no_grad():
        ensemble = Ensemble(target, 4, torch.Generator().manual_seed(0))
        for _ in ensemble.warm_up():
            assert target.evaluations < 10_000
    root = (target.theta(ensemble.metric.root.mT) - target.theta(0 * ensemble.metric.root)).numpy().T
    whitened = np.linalg.eigvalsh(root.T @ (np.eye(40) + design.T @ design) @ root)
    np.testing.assert_allclose(whitened, 1, rtol=0.01)

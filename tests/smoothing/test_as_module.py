"""A GAM under Pyro and Lightning, and with a problem's likelihoods, against closed forms."""

import lightning
import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import torchcal as tc
from torchcal.seeds import seeded
from torchcal.smoothing import GAM

RNG = np.random.default_rng(0)
X = RNG.uniform(1000, 3000, 60)
LINE = {"x": X, "y": 500 + 0.02 * X + 3 * RNG.normal(size=60)}
EXACT = stats.linregress(X, LINE["y"])


def slopes(gam, draws):
    def rise(beta):
        raw = {"beta.raw": beta / gam.beta.unit}
        return torch.func.functional_call(gam, raw, ({"x": torch.tensor([0.0, 1.0], dtype=torch.float64)},)).diff()

    return torch.vmap(rise)(draws.reshape(len(draws), -1)).detach().numpy()


@pytest.mark.parametrize(("name", "family"), [("gaussian", tc.Gaussian()), ("poisson", tc.Poisson())])
def test_a_likelihood_is_the_family_of_its_name(name, family):
    frame = {"x": X, "y": np.random.default_rng(1).poisson(X / 500)}
    assert_allclose(
        GAM("y ~ s(x)", family).fit(frame).interval(frame), GAM("y ~ s(x)", name).fit(frame).interval(frame)
    )


def test_a_binomial_likelihood_takes_counts_of_its_trials():
    hits = np.random.default_rng(1).binomial(7, X / 4000)
    of_counts = GAM("y ~ x", tc.Binomial(7)).fit({"x": X, "y": hits})
    of_shares = GAM("y ~ x", "binomial").fit({"x": X, "y": hits / 7}, np.full(60, 7))
    assert_allclose(of_counts.coefficients()["x"], of_shares.coefficients()["x"])


def test_nuts_gives_the_t_distribution_of_least_squares():
    gam = GAM("y ~ x").fit(LINE)
    # The sites come scaled to their standard errors, so short paths under a unit mass are enough.
    kernel = pyro.infer.NUTS(gam.pyro_model, adapt_mass_matrix=False, max_tree_depth=2)
    mcmc = pyro.infer.MCMC(kernel, 400, 30, disable_progbar=True)
    with seeded(0):
        mcmc.run(LINE)
        new = pyro.infer.Predictive(gam.pyro_model, mcmc.get_samples(), parallel=True)({"x": [X.mean()]})["y"]
    found, effective = slopes(gam, mcmc.get_samples()["beta"]), 150
    assert found.mean() == pytest.approx(EXACT.slope, abs=4 * EXACT.stderr / effective**0.5)
    assert found.std() == pytest.approx(EXACT.stderr * stats.t(58).std(), rel=4 / (2 * effective) ** 0.5)
    assert new.std().item() == pytest.approx(gam.result.scale**0.5, rel=4 / (2 * effective) ** 0.5)


def test_pyro_starts_a_curve_that_has_become_a_line_within_the_datas_own_errors():
    gam = GAM("y ~ s(x)").fit(frame := LINE | {"y": LINE["y"] - np.polyval(np.polyfit(X, LINE["y"], 6), X) + X})
    assert gam.result.edf.sum() < 2.01
    with pyro.get_param_store().scope(), seeded(0):
        start = AutoNormal(gam.pyro_model)(frame)["beta"].detach()
    # Its functions are orthonormal over the data, so each coefficient has the error σ/√n.
    assert abs(start.numpy() - gam.result.coef).max() < (gam.result.scale / 60) ** 0.5


def test_svi_finds_the_slope():
    gam = GAM("y ~ x").fit(LINE)
    guide = AutoNormal(gam.pyro_model)
    with pyro.get_param_store().scope(), seeded(0):
        elbo = pyro.infer.Trace_ELBO(8, vectorize_particles=True, max_plate_nesting=1)
        svi = pyro.infer.SVI(gam.pyro_model, guide, pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.99}), elbo)
        for _ in range(300):
            svi.step(LINE)
        assert slopes(gam, guide.median()["beta"][None]).item() == pytest.approx(EXACT.slope, abs=EXACT.stderr / 3)


def test_lightning_trains_it_on_minibatches_of_new_data():
    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gam = GAM("y ~ x").fit(LINE | {"y": LINE["y"] + 0.01 * X})

        def training_step(self, batch):
            return self.gam.loss({"x": batch[0], "y": batch[1]}, total_rows=60)

        def configure_optimizers(self):
            optimiser = torch.optim.Adam(self.parameters(), lr=0.05)
            return [optimiser], [torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 150)]

    batches = list(zip(*(torch.tensor(LINE[name]).split(20) for name in "xy"), strict=True))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=150, accelerator="cpu", enable_checkpointing=False, **quiet)
    trainer.fit(training := Training(), torch.utils.data.DataLoader(batches, batch_size=None))
    assert training.gam.coefficients()["x"][0] == pytest.approx(EXACT.slope, abs=EXACT.stderr / 3)

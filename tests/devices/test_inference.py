"""Fits on the device, of a line whose posterior is known in closed form."""

import lightning
import numpy as np
import pyro
import pytest
import simple
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import torchcal as tc
from torchcal.inference.tempered import moves
from torchcal.seeds import seeded

MEAN, COVARIANCE, LOG_Z = simple.exact()
SD = np.sqrt(COVARIANCE.diagonal())


def assert_right(samples, ess):
    """Four standard errors of the mean and of the standard deviation."""
    assert (np.abs(samples.mean(0) - MEAN) < 4 * SD / ess**0.5).all()
    assert (np.abs(samples.std(0) / SD - 1) < 4 / ess**0.5).all()


@pytest.fixture
def problem(device):
    with seeded(0), pyro.get_param_store().scope():
        yield simple.problem().to(device)


@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in ("tempered", "hmc", "laplace", "svi")] + [{"method": "svi", "guide": "flow"}],
    ids=lambda options: "-".join(options.values()),
)
def test_sample(options, device):
    problem = simple.problem()
    posterior = tc.sample(problem, seed=0, ess=400, device=device, progress=False, **options)
    assert posterior.converged and problem.probes.is_cpu
    assert_right(posterior.samples, 400)
    if options["method"] != "hmc":
        assert abs(posterior.log_z - LOG_Z) < 4 * posterior.log_z_err + 1e-6


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize("method", ["tempered", "hmc", "nuts"])
def test_a_short_run_is_kept_and_resumed(method, problem, tmp_path):
    first, second = (
        tc.sample(problem, method, seed=0, max_evaluations=300, checkpoint=tmp_path / "state", progress=False)
        for _ in range(2)
    )
    np.testing.assert_array_equal(first.samples, second.samples)


def test_a_start_and_gradient_moves(problem, monkeypatch):
    monkeypatch.setattr(moves.Moves, "uses_gradients", lambda self, populations: True)
    assert_right(tc.sample(problem, seed=0, ess=200, init=MEAN, progress=False).samples, 200)


def test_the_mode(problem):
    mode = tc.find_map(problem)
    np.testing.assert_allclose(mode.theta, MEAN, atol=1e-3 * SD.min())
    np.testing.assert_allclose(mode.covariance, COVARIANCE, rtol=1e-3)


def test_fits_in_one_batch(problem):
    for posterior in tc.sample_together([problem, problem], seed=0, ess=200, progress=False):
        assert_right(posterior.samples, 200)


def test_workflows(device):
    model = simple.line()
    problem = tc.Problem([tc.Constraint([simple.comparison(model=model) for _ in range(2)])]).to(device)
    left_out = tc.workflows.leave_one_experiment_out(problem, seed=0, ess=200)
    assert len(left_out) == 2
    for part in left_out:
        assert_right(part.posterior.samples, 200)
    assert tc.workflows.reject_outliers(problem, seed=0).problem.probes.device == device


def test_pyro_nuts(problem, device):
    start = autoguide.init_to_value(values=dict(zip("mb", problem.probes.new_tensor(MEAN), strict=True)))
    mcmc = MCMC(NUTS(problem.pyro_model, init_strategy=start), 100, 30, disable_progbar=True)
    mcmc.run()
    samples = torch.stack([mcmc.get_samples()[name] for name in "mb"], 1)
    assert samples.device == device
    samples = samples.cpu().numpy()
    assert_right(samples, float(pyro.ops.stats.effective_sample_size(torch.tensor(samples)[None]).min()))


def test_pyro_svi(problem, device):
    guide = autoguide.AutoMultivariateNormal(problem.pyro_model, init_loc_fn=autoguide.init_to_median(num_samples=100))
    optimiser = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.99, "betas": (0.8, 0.9)})
    svi = SVI(problem.pyro_model, guide, optimiser, Trace_ELBO(16, max_plate_nesting=0, vectorize_particles=True))
    for _ in range(300):
        svi.step()
    median = torch.stack([guide.median()[name] for name in "mb"])
    assert median.device == device
    assert (np.abs(median.cpu().numpy() - MEAN) < SD / 2).all()


@pytest.mark.parametrize("guide", [None, "full-rank"])
def test_lightning(guide, device):
    class Where(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            assert outputs["loss"].device == module.problem.probes.device == device

    class Any(CPUAccelerator):
        def setup_device(self, device):
            pass

    known = device.type in ("cpu", "cuda")
    place = {"accelerator": device.type, "devices": 1} if known else {"strategy": SingleDeviceStrategy(device, Any())}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    fit = tc.LightningFit(problem := simple.problem(), guide, lr=0.3 if guide is None else 0.02)
    lightning.Trainer(max_steps=300 if guide is None else 30, callbacks=[Where()], **place, **quiet).fit(fit)
    if guide is None:
        assert (np.abs([p.value.item() for p in problem.params] - MEAN) < SD / 4).all()
    else:
        assert_right(fit.to(device).posterior(seed=0, ess=400, progress=False).samples, 400)

"""Files that earlier code wrote still open, and give what their models gave before they were saved."""

import shutil

import arviz
import numpy as np
import pytest
import torch
from formats import samples
from numpy.testing import assert_allclose, assert_array_equal

import torchcal as tc


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def opened(version):
    return lambda cls, name: cls.load(samples.HERE / f"{name}_{version}.nc")


def test_a_posterior(opened):
    loaded = opened(tc.Posterior, "posterior")
    assert_array_equal(loaded.samples, np.arange(280).reshape(40, 7) / 8)
    assert loaded.shapes == {"V/W": (), "σ": (2, 3)} and np.flatnonzero(loaded.diverging).tolist() == [38, 39]
    assert (loaded.method, loaded.seed, loaded.evaluations) == ("tempered", 2**62 + 1, 99)
    assert (loaded.messages, loaded.notes, loaded.log_z, loaded.log_z_err) == (["Too short."], ["Note."], -3.5, np.inf)
    data = arviz.from_netcdf(samples.HERE / "posterior_1.nc")
    assert data.posterior["σ"][0, 1, 1, 2] == 13 / 8 and data.sample_stats["diverging"].sum() == 2


def test_results_that_are_saved_field_by_field():
    mode = tc.inference.Mode.load(samples.HERE / "mode_2.nc")
    assert (mode.theta.tolist(), mode.covariance[1, 1], mode.messages) == ([2, 0.5], 0.09, ["Flat."])
    cut = tc.workflows.CutPosterior.load(samples.HERE / "cut_posterior_2.nc")
    assert cut["σ"][1, 1, 2] == cut.second_stages[0]["σ"][1, 1, 2] == 13 / 8 and not cut.converged


def test_a_cryoem_model(tmp_path):
    truth = samples.particles(tmp_path)
    states = tc.cryoem.preimage(truth.path, model=samples.HERE / "state_model_2.nc", states=2, pad=1)
    assert_array_equal(states.latent, truth.latent)
    assert (states.latent_sd == 0.05).all() and states.verdict.accepted and states.verdict.held_out is not None


def test_a_gam(opened):
    gam, new = opened(tc.smoothing.GAM, "gam"), {"x": [0.3, 0.8], "g": ["ü", "b"], "t": [0.5, 3.0]}
    assert_allclose(gam.predict(new), [0.3**2 - 1, 0.8**2 + 2], atol=0.005)
    assert_allclose(gam.interval(new), [[-0.9107225089, 2.6389288949], [-0.9087236453, 2.6410627574]], rtol=1e-9)


def test_a_smoothing_fit(opened):
    """A ridge of 1 on an identity matrix halves y."""
    fit = opened(tc.smoothing.Fit, "smoothing_fit")
    assert_allclose(fit.coef, samples.Y / 2)
    assert_allclose(fit.variance(np.eye(3)), np.mean(samples.Y**2) / 4)


def test_a_transformation_model(opened, version):
    model = opened(tc.conditional.TransformationModel, "transformation")
    expected = {1: [-0.1881733008, -9.5708584799], 2: [0.0829166261, -8.0496029114]}
    assert_allclose(model.log_prob({"x": [0.3, 2], "g": ["a", "ü"], "y": [0.5, 1]}), expected[version])


def test_a_conditional_covariance(opened, version):
    model = opened(tc.conditional.ConditionalCovariance, "covariance")
    assert model.is_conditional and model.columns == ["x"]
    assert_allclose(model.log_prob([1, 2], 0.9), {1: -2.9198288025, 2: -2.9577063626}[version])


def test_a_marginal_slope_with_late_entry(opened, version):
    model = opened(tc.conditional.MarginalSlope, "marginal_slope")
    expected = {1: [[0.1168767976], [0.243725556]], 2: [[0.1157198318], [0.2436970192]]}
    assert_allclose(model.interval({"x": [0.5], "z1": [1.0]}, times=1), expected[version])


def test_an_emulator(opened, version):
    emulator = opened(tc.Emulator, "emulator")
    # Its kernel matrices are factored anew, and have condition numbers of up to 1e11.
    assert_allclose(emulator.mean([1, 1]), [0.3678160115, 0.1352789227, 0.0497511087], rtol=1e-5)
    sd = np.array([2.6279248921e-04, 1.1309194425e-04, 8.3308525162e-05])
    optimism = {1: 1, 2: (16 + 4) / (16 - 4)}[version]
    assert_allclose(emulator.var([1, 1]) ** 0.5, sd * optimism**0.5, rtol=1e-3)


def test_a_local_linear_fit(opened, version):
    fit = opened(tc.preimage.LocalLinear, "local_linear")
    assert_allclose(fit.mean([1, 1]), [0.3685988012, 0.1363930128, 0.0506668319])
    widening = {1: 1, 2: 1.157353037}[version]
    assert_allclose(fit.var([1, 1]) ** 0.5, widening * np.array([0.008627028, 0.0116711556, 0.0101619105]))


def test_a_simulation_run(tmp_path):
    cache = shutil.copytree(samples.RUNS, tmp_path / "runs")
    assert tc.simulate(lambda a, b: [0, 0], [[2, 3]], cache, version="first").tolist() == [[5, 6]]


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
def test_a_checkpoint_is_finished(name, version, tmp_path):
    path = shutil.copy(samples.HERE / f"{name}_{version}.pt", tmp_path)
    options = samples.SETTINGS | samples.CHECKPOINTS[name][0]
    posterior = tc.sample(samples.line(), checkpoint=path, **options)
    slope, sd = samples.X @ samples.Y / 14, samples.Y_ERR / 14**0.5
    assert posterior.seed == 7 and (posterior.converged or name == "checkpoint_nuts")
    assert posterior["m"].mean() == pytest.approx(slope, abs=4 * sd / posterior.ess**0.5)


def test_a_checkpoint_is_not_begun_again(version, tmp_path):
    calls = []
    problem = samples.line(tc.batched(lambda x, m: calls.append(m.tolist()) or m[:, None] * x))  # so never recorded
    calls.clear()
    tc.sample(problem, seed=7, **samples.SETTINGS)
    afresh = len(calls)
    calls.clear()
    tc.sample(problem, checkpoint=shutil.copy(samples.HERE / f"checkpoint_{version}.pt", tmp_path), **samples.SETTINGS)
    assert len(calls) < afresh


def test_state_dicts(version):
    states = torch.load(samples.HERE / f"state_dicts_{version}.pt", weights_only=True)
    problem = samples.hybrid()
    problem.load_state_dict(states["problem"])
    assert_allclose([p.value.item() for p in problem.params], [3, -1.5, -0.5])
    assert problem.constraints[0].comparisons[0].model.fn.bend.item() == 0.25
    design, outputs = samples.decay()
    other = tc.preimage.LocalLinear().fit(design, outputs + 1)
    other.load_state_dict(states["local_linear"])
    assert_allclose(other.mean([1, 1]), [0.3685988012, 0.1363930128, 0.0506668319])


TRAINED_LOSS = {1: 10.093822424767767, 2: 2.1039893549595146}  # only version 2 trained the covariance too


def test_a_lightning_checkpoint_has_the_trained_weights(version):
    problem = samples.hybrid()
    tc.LightningFit.load_from_checkpoint(samples.HERE / f"lightning_{version}.ckpt", problem=problem, weights_only=True)
    assert problem().item() == pytest.approx(TRAINED_LOSS[version], rel=1e-9)


def test_training_resumes_from_a_lightning_checkpoint(version):
    problem = samples.hybrid()
    trainer = samples.trainer(110)
    trainer.fit(tc.LightningFit(problem, guide=None, lr=0.1), ckpt_path=samples.HERE / f"lightning_{version}.ckpt")
    assert trainer.global_step == 110
    assert problem().item() < TRAINED_LOSS[version]

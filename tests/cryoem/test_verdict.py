from dataclasses import replace

import numpy as np
import pytest
import torch

import torchcal as tc
from torchcal.cryoem import Imperfections
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.axes import confounds
from torchcal.cryoem.latent.coarse import prepare
from torchcal.cryoem.latent.lowrank import fit_latent
from torchcal.cryoem.states.verdict import judge

COUNT = 1000


def thirds(values):
    """Labels for each band of `values`, (particles, bands)."""
    values = torch.as_tensor(values).double().reshape(len(values), -1)
    return (values[..., None] > values[:, -1].quantile(torch.tensor([1 / 3, 2 / 3]).double())).sum(-1)


def prepared(particles, fitted):
    return prepare(Stream(particles), None, None, fitted)


@pytest.fixture(scope="module")
def rigid(tmp_path_factory):
    flaws = Imperfections.ordinary(angle_sd=5, shift_sd=2.5, junk=0.15, preferred=0.5, bfactor_sd=60)
    truth = tc.cryoem.simulate(tmp_path_factory.mktemp("rigid"), COUNT, 20, 1.0, 0, seed=0, imperfections=flaws)
    coarse = prepared(tc.cryoem.read_particles(truth.path), fitted=True)
    return truth, coarse, fit_latent(coarse, 2, 0)


def test_alignment_errors_and_junk_are_no_states_and_their_size_is_told(rigid):
    _, coarse, embedding = rigid
    verdict = judge(coarse, thirds(embedding.by_band[..., 0]), 3, embedding, 0)
    assert verdict.sigma < 4 and verdict.held_out < 4 and not verdict.accepted
    assert verdict.angle_sd == pytest.approx(5, rel=0.15) and verdict.shift_sd == pytest.approx(2.5, rel=0.15)
    assert f"{verdict.angle_sd:.1f}° and {verdict.shift_sd:.1f} Å" in str(verdict)


def test_a_latent_that_sorts_the_noise_fools_the_half_sets_and_not_the_held_out_images(rigid):
    _, coarse, embedding = rigid
    model = coarse.rigid_model
    change = coarse.rigid_span.shape_of(torch.randn(1, 20, 20, 20, generator=torch.Generator().manual_seed(0)))
    score = torch.zeros(COUNT)
    for images in model.residuals.of_half(None):
        column, residual = images.design(model.grid.transform(change)).unbind(1)
        score[images.rows] = (column * residual).sum(1)
    assert judge(coarse, thirds(score), 3, None, 0).accepted
    verdict = judge(coarse, thirds(score), 3, embedding, 0)
    assert not verdict.accepted and "`independent`" in str(verdict)


def test_evidence_of_a_motion_is_none_for_states_that_do_not_follow_it(rigid):
    _, coarse, embedding = rigid
    confirmed = replace(embedding, joint_evidence=50.0, evidence=torch.tensor([50.0, 0]))
    unrelated = np.random.default_rng(0).random(COUNT)
    following, others = (judge(coarse, thirds(z), 3, confirmed, 0) for z in (embedding.by_band[..., 0], unrelated))
    assert following.held_out > 10 and others.held_out < 4


@pytest.mark.parametrize("label", ["contrast", "junk", "shift"])
def test_an_independent_label_of_a_nuisance_is_rejected(rigid, label):
    truth = rigid[0]
    particles = tc.cryoem.read_particles(truth.path)
    rng = np.random.default_rng(0)
    drift = rng.uniform(-2, 2, COUNT)
    if label == "shift":  # of the molecule along its own x, as in a data set that was aligned in parts
        particles.table[["rlnOriginXAngst", "rlnOriginYAngst"]] = (
            particles.origin + drift[:, None] * particles.rotation[:, :2, 0]
        )
    values = {"contrast": truth.contrast, "junk": truth.junk + rng.random(COUNT), "shift": drift}[label]
    verdict = judge(prepared(particles, fitted=False), thirds(values), 3, None, 0)
    assert not verdict.accepted and verdict.held_out is None


def test_a_session_at_another_magnification_is_no_state(tmp_path):
    particles = tc.cryoem.read_particles(tc.cryoem.simulate(tmp_path, COUNT, 20, 3.0, 0, seed=0).path)
    session = np.arange(COUNT) // 2 % 2
    particles.table["rlnOpticsGroup"] = 1 + session
    optics = particles.optics.iloc[[0, 0]].assign(rlnOpticsGroup=[1, 2], rlnMagMat00=[1, 1.03], rlnMagMat11=[1, 1.03])
    particles = tc.cryoem.Particles(particles.path, particles.table, optics.reset_index(drop=True))
    assert not judge(prepared(particles, fitted=False), torch.tensor(session)[:, None], 2, None, 0).accepted
    assert list(confounds(Stream(particles), session[:, None] * 1.0)) == ["optics group"]

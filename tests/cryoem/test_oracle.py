"""Against RELION's images and maps, and against files as users have them."""

import mrcfile
import numpy as np
import pytest
import reference
import torch

import torchcal as tc
from torchcal.cryoem.files.mrc import Stack
from torchcal.cryoem.imaging.fourier import Spectra

CTF = {
    "defocus_u_A": "rlnDefocusU",
    "defocus_v_A": "rlnDefocusV",
    "astig_angle_deg": "rlnDefocusAngle",
    "voltage_kV": "rlnVoltage",
    "cs_mm": "rlnSphericalAberration",
    "amplitude_contrast": "rlnAmplitudeContrast",
}


def oracle(name):
    return reference.path("cryoem/oracle") / name


def real(name):
    return reference.path("cryoem/real") / name


def r20_error(volume, name):
    answer, inside = mrcfile.read(oracle(name)), np.linalg.norm(np.indices(volume.shape) - 24, axis=0) <= 20
    return np.linalg.norm((volume - answer)[inside]) / np.linalg.norm(answer[inside])


@pytest.mark.parametrize("name", ["particles.star", "particles.cs"])
def test_the_truth_is_recovered(name):
    result, spectra = tc.cryoem.reconstruct(oracle(name)), Spectra(48)
    fsc = spectra.fsc(*(spectra.of(torch.tensor(v)) for v in (result.volume, mrcfile.read(oracle("truth.mrc")))))
    assert fsc[1:23].min() >= 0.99 and r20_error(result.volume, "truth.mrc") <= 0.03 and result.pixel_size == 2
    assert r20_error(result.half1, "relion_half1.mrc") < r20_error(result.half1, "relion_half2.mrc")


def test_the_fsc_is_the_references():
    spectra = Spectra(48)
    halves = (spectra.of(torch.tensor(mrcfile.read(oracle(f"relion_half{i}.mrc")))) for i in (1, 2))
    expected = reference.load("cryoem/oracle/expected.json")["half_map_fsc"]
    np.testing.assert_allclose(spectra.fsc(*halves)[:24], expected[:24], atol=1e-3)


def test_aberrations_and_symmetry():
    assert r20_error(tc.cryoem.reconstruct(oracle("particles_aberrations.star")).volume, "truth.mrc") <= 0.04
    assert r20_error(tc.cryoem.reconstruct(oracle("particles.star"), sym="d3").volume, "relion_sym_d3.mrc") <= 0.07


def test_every_parsed_value():
    checked = 0
    for name, answer in reference.load("cryoem/real/expected.json").items():
        if not name.endswith((".star", ".cs")):
            continue
        words = f"{answer.get('supplied_by_hand_pose', '')} {answer.get('supplied_by_hand_ctf', '')}".split()
        supplied = dict(zip(words[::2], map(float, words[1::2]), strict=True))
        lacking = {"pixel_size": supplied["--Apix"], "amplitude_contrast": supplied["-w"]} if "-w" in supplied else {}
        particles = tc.cryoem.read_particles(real(name), **lacking)
        assert len(particles) == answer["particles"]
        box = particles.column("rlnImageSize", supplied.get("-D"))
        for row in answer["rows"]:
            i, checked = row["row"], checked + 1
            image = row.get("image") or f"{row['index_in_stack'] + 1}@{row['stack'].lstrip('>')}"
            assert particles.table.rlnImageName.iloc[i] == image
            assert "uid" not in row or particles.uid[i] == int(row["uid"])
            if "rotation" in row:
                np.testing.assert_allclose(particles.rotation[i], row["rotation"], atol=2e-6)
                shift = particles.origin[i] / particles.pixel_size[i] / box[i]
                np.testing.assert_allclose(shift, row["shift_fraction_of_box"], atol=1e-7, err_msg=name)
            if "ctf" in row:
                ours = {key: particles.column(label)[i] for key, label in CTF.items()}
                ours |= {"box": box[i], "phase_shift_deg": particles.column("rlnPhaseShift", 0)[i]}
                # Pixel sizes that were supplied to the other program are rounded to four digits.
                assert particles.pixel_size[i] == pytest.approx(row["ctf"].pop("pixel_A"), abs=5e-4), name
                assert ours == pytest.approx(row["ctf"], rel=2e-6, abs=1e-5), name
    assert checked >= 12


def test_stacks_and_latent_tables():
    for name, answer in reference.load("cryoem/real/expected.json").items():
        if name.endswith((".mrc", ".mrcs")):
            stack = Stack.open(real(name))
            images = stack.read(np.arange(stack.count)).astype(float)
            assert list(images.shape) == answer["shape"] and images[0, 3, 7] == answer["image0_row3_col7"]
            np.testing.assert_allclose(images.mean((1, 2)), answer["mean_per_image"], atol=1e-6)
            np.testing.assert_allclose(images.std((1, 2)), answer["std_per_image"], atol=1e-6)
        elif name.startswith(("zvals", "ctf2")):
            table = tc.cryoem.read_latent(real(name))
            assert list(table.shape) == answer[0]["shape"]
            np.testing.assert_allclose(table[0], answer[0]["first_row"], atol=1e-6)
        elif name == "pose.cs.pkl":
            particles = tc.cryoem.read_particles(real("cryosparc_P12_J24_001_particles.cs"))
            np.testing.assert_allclose(particles.rotation[0], answer[0]["first_row"], atol=2e-6)
            np.testing.assert_allclose(particles.origin[0] / 2.95 / 180, answer[1]["first_row"], atol=1e-6)


@pytest.mark.parametrize(("name", "count"), [("J24_particles.cs", 250), ("J24_first50_csdat.cs", 50)])
def test_passthrough_and_compressed_files(name, count):
    whole = tc.cryoem.read_particles(real("cryosparc_P12_J24_001_particles.cs"))
    assert tc.cryoem.read_particles(real("derived") / name).table.equals(whole.table[:count])


@pytest.mark.filterwarnings("ignore:.*has no defocus")
@pytest.mark.parametrize("name", ["relion31.star", "rln_proj_65_shifted.star"])
def test_real_stacks_reconstruct(name):
    volume = tc.cryoem.reconstruct(real(name), box=25).volume
    assert np.isfinite(volume).all() and volume.any()

"""The simulator shares its poses and CTFs with the reader, so these images owe nothing to either."""

import shutil
import subprocess

import mrcfile
import numpy as np
import pytest

import torchcal as tc

COUNT = 400
BOX = 24
PIXEL = 2.0
CENTRES = np.array([[0, 0, 0], [7, 0, 1], [0, -6, 2], [-3, 2, 8], [4, 5, -6]])  # (x, y, z) in Å, with a hand
WIDTH = 2.5
MAGNIFICATION = np.array([[1.04, 0.05], [0.0, 0.95]])
TILT = np.array([4.0, -3.0])  # in mrad
OPTICS = {
    "OpticsGroupName": "opticsGroup1",
    "OpticsGroup": 1,
    "Voltage": 200,
    "SphericalAberration": 2.7,
    "AmplitudeContrast": 0.1,
    "ImagePixelSize": PIXEL,
    "ImageSize": BOX,
    "ImageDimensionality": 2,
    "BeamTiltX": TILT[0],
    "BeamTiltY": TILT[1],
    **{f"MagMat{i}{j}": value for (i, j), value in np.ndenumerate(MAGNIFICATION)},
}
RANGES = {
    "AngleRot": (-180, 180),
    "AngleTilt": (0, 180),
    "AnglePsi": (-180, 180),
    "OriginXAngst": (-3, 3),
    "OriginYAngst": (-3, 3),
    "DefocusU": (2000, 4000),
    "DefocusV": (1000, 2000),
    "DefocusAngle": (0, 180),
    "PhaseShift": (0, 90),
    "CtfBfactor": (0, 60),
}
# RELION's own map misses the truth by 0.018. A wrong sign of the shear misses it by 0.036, and any other by more.
ERROR = 0.025


def image(rot, tilt, psi, origin_x, origin_y, defocus_u, defocus_v, azimuth, phase_shift, bfactor):
    """From the transform of the Gaussians, in RELION's conventions."""

    def turn(degrees, i, j):
        matrix = np.eye(3)
        cos, sin = np.cos(np.deg2rad(degrees)), np.sin(np.deg2rad(degrees))
        matrix[[i, i, j, j], [i, j, i, j]] = cos, sin, -sin, cos
        return matrix

    seen = CENTRES @ (turn(psi, 0, 1) @ turn(tilt, 2, 0) @ turn(rot, 0, 1))[:2].T
    nominal = np.stack(np.meshgrid(*[np.fft.fftfreq(BOX, PIXEL)] * 2), -1)
    k = nominal @ MAGNIFICATION.T
    square = (k**2).sum(-1)
    gaussian = (2 * np.pi) ** 1.5 * (WIDTH / PIXEL) ** 3 * np.exp(-2 * (np.pi * WIDTH) ** 2 * square)
    projection = gaussian * np.exp(-2j * np.pi * k @ seen.T).sum(-1)

    wavelength, cs = 0.0250793, 2.7e7  # in Å, at 200 kV
    along_u = np.cos(np.arctan2(k[..., 1], k[..., 0]) - np.deg2rad(azimuth)) ** 2
    defocus = defocus_u * along_u + defocus_v * (1 - along_u)
    chi = np.pi * wavelength * square * (defocus - cs * wavelength**2 * square / 2) + np.deg2rad(phase_shift)
    ctf = (np.sqrt(1 - 0.1**2) * np.sin(chi) + 0.1 * np.cos(chi)) * np.exp(-bfactor * square / 4)
    phase = 2 * np.pi * (nominal @ [origin_x, origin_y] - cs * wavelength**2 * square * (k @ TILT) / 1000)
    return np.fft.fftshift(np.fft.ifft2(projection * ctf * np.exp(1j * phase)).real)


def block(name, labels, rows):
    header = ["# version 30001", f"data_{name}", "loop_", *(f"_rln{label} #{i}" for i, label in enumerate(labels, 1))]
    return "\n".join([*header, *(" ".join(map(str, row)) for row in rows), "", ""])


def error(volume, expected):
    inside = np.linalg.norm(np.indices(volume.shape) - BOX // 2, axis=0) < BOX / 3
    return np.linalg.norm((volume - expected)[inside]) / np.linalg.norm(expected[inside])


@pytest.fixture(scope="module")
def particles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_hand")
    values = np.random.default_rng(0).uniform(*np.transpose([*RANGES.values()]), (COUNT, len(RANGES)))
    mrcfile.write(folder / "images.mrcs", np.float32([image(*row) for row in values]))
    rows = [(f"{i + 1}@images.mrcs", 1, *row) for i, row in enumerate(values)]
    optics = block("optics", OPTICS, [OPTICS.values()])
    (folder / "given.star").write_text(optics + block("particles", ["ImageName", "OpticsGroup", *RANGES], rows))
    return tc.cryoem.read_particles(folder / "given.star")


def test_images_from_the_formulas_give_back_their_gaussians(particles):
    places = PIXEL * (np.moveaxis(np.indices((BOX,) * 3)[::-1], 0, -1) - BOX // 2)
    truth = np.exp(-((places[..., None, :] - CENTRES) ** 2).sum(-1) / (2 * WIDTH**2)).sum(-1)
    assert error(tc.cryoem.reconstruct(particles).volume, truth) < ERROR


@pytest.mark.skipif(not shutil.which("relion_reconstruct"), reason="needs RELION")
def test_relion_makes_the_same_map_from_the_star_file_that_we_write(particles):
    folder = particles.path.parent
    particles.write(folder / "written.star")
    command = "relion_reconstruct --i written.star --o theirs.mrc --ctf --skip_gridding"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    assert error(tc.cryoem.reconstruct(particles).volume, mrcfile.read(folder / "theirs.mrc")) < ERROR

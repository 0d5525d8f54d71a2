import itertools
import os
import pickle
import shutil

import mrcfile
import numpy as np
import pytest
from cryosparc.dataset import CSDAT_FORMAT, Dataset
from scipy.spatial.transform import Rotation

import torchcal as tc
from torchcal.cryoem.files.mrc import Stack
from torchcal.cryoem.imaging.optics import Optics, Transfer


def records(**columns):
    columns = {name.replace("__", "/"): np.asarray(values) for name, values in columns.items()}
    table = np.zeros(len(columns["uid"]), [(name, v.dtype, v.shape[1:]) for name, v in columns.items()])
    for name, values in columns.items():
        table[name] = values
    return table


def save(path, table):
    with path.open("wb") as file:
        np.save(file, table)


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_cs_file_with_its_passthrough_equals_the_star_file(small, tmp_path, sign):
    star, ones = tc.cryoem.read_particles(small.path), np.ones(400)
    uid = np.uint64(2**63) + np.arange(400, dtype=np.uint64)  # these collide as floats
    poses = records(
        uid=uid,
        alignments3D__pose=Rotation.from_matrix(star.rotation.mT).as_rotvec(),
        alignments3D__shift=star.origin / 3,
        alignments3D__psize_A=3 * ones,
        alignments3D__split=star.half,
    )
    others = records(
        uid=uid,
        blob__path=[b">particles.mrcs"] * 400,
        blob__idx=np.arange(400),
        blob__shape=np.full((400, 2), 16),
        blob__psize_A=8 * ones,
        blob__sign=sign * ones,
        ctf__accel_kv=300 * ones,
        ctf__cs_mm=2.7 * ones,
        ctf__amp_contrast=0.1 * ones,
        ctf__df1_A=star.column("rlnDefocusU"),
        ctf__df2_A=star.column("rlnDefocusV"),
        ctf__df_angle_rad=np.deg2rad(star.column("rlnDefocusAngle")),
    )
    save(tmp_path / "J1_particles.cs", poses)
    save(tmp_path / "J0_passthrough_particles.cs", others[1:])
    with pytest.raises(tc.InputError, match="--passthrough"):
        tc.cryoem.read_particles(tmp_path / "J1_particles.cs")
    save(tmp_path / "J1_passthrough_particles.cs", others[::-1])
    particles = tc.cryoem.read_particles(tmp_path / "J1_particles.cs", small.path.parent, invert=sign > 0)
    particles.write(tmp_path / "again.star")
    expected = tc.cryoem.reconstruct(star).half1
    for source in particles, tc.cryoem.read_particles(tmp_path / "again.star", small.path.parent):
        np.testing.assert_allclose(tc.cryoem.reconstruct(source).half1, expected, atol=1e-5)


def cs_of(small, **more):
    star, ones = tc.cryoem.read_particles(small.path), np.ones(400)
    return records(
        uid=np.uint64(2**63) + np.arange(400, dtype=np.uint64),
        blob__path=[str(small.path.with_suffix(".mrcs")).encode()] * 400,
        blob__idx=np.arange(400),
        blob__shape=np.full((400, 2), 16),
        blob__psize_A=8 * ones,
        ctf__accel_kv=300 * ones,
        ctf__cs_mm=2.7 * ones,
        ctf__amp_contrast=0.1 * ones,
        ctf__df1_A=star.column("rlnDefocusU"),
        alignments3D__pose=Rotation.from_matrix(star.rotation.mT).as_rotvec(),
        **more,
    )


def test_the_aberrations_and_scales_of_a_cs_file(small, tmp_path):
    fields = {"shift_A": [0.3, -0.2], "tilt_A": [3e3, -2e3], "trefoil_A": [500, 900], "tetra_A": [1e6, 2e6, 3e6, -4e6]}
    given = {f"ctf__{name}": np.outer(np.arange(400) % 2, values) for name, values in fields.items()}
    alpha, stretch = np.linspace(0.5, 1.5, 400), np.tile([0.01, 0.02, 0, -0.01], (400, 1))
    save(tmp_path / "a.cs", cs_of(small, alignments3D__alpha=alpha, ctf__anisomag=stretch, **given))
    tc.cryoem.read_particles(tmp_path / "a.cs").write(tmp_path / "a.star")
    k = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 2))
    z = (k @ [[1.01, 0], [0.02, 0.99]]) @ [1, 1j]
    shift, tilt, trefoil, twofold, fourfold = np.concatenate([*fields.values()]).reshape(5, 2) @ [1, -1j]
    length = 0.0196876  # at 300 kV
    odd = -2 * np.pi * (shift * z + length**2 * (tilt * z * abs(z) ** 2 + trefoil * z**3 / 3)).real
    even = 2 * np.pi * length**3 * (twofold * z**2 * abs(z) ** 2 + fourfold * z**4 / 4).real
    for name in "a.cs", "a.star":
        optics = Optics(tc.cryoem.read_particles(tmp_path / name))
        plain, aberrated = (Transfer(optics, group, k) for group in optics.group[:2])
        np.testing.assert_allclose([aberrated.odd, aberrated.even], [odd, even], atol=2e-4)
        assert not plain.odd.any() and np.allclose(optics.scale, alpha)


def test_a_file_that_cryosparcs_own_tools_compressed(small, tmp_path):
    save(tmp_path / "plain.cs", cs_of(small))
    Dataset.load(tmp_path / "plain.cs").save(tmp_path / "compressed.cs", format=CSDAT_FORMAT)
    plain, compressed = (tc.cryoem.read_particles(tmp_path / name) for name in ("plain.cs", "compressed.cs"))
    assert b"CSDAT" in (tmp_path / "compressed.cs").read_bytes()[:6]
    assert compressed.table.equals(plain.table) and (compressed.uid == plain.uid).all()


@pytest.mark.filterwarnings("ignore::torchcal.TorchcalWarning")
def test_a_cs_file_comes_back_by_state_and_its_latent_goes_by_uid(small, tmp_path):
    save(tmp_path / "a.cs", given := cs_of(small))
    latent = records(uid=given["uid"], components_mode_0__value=small.latent[:, 0])
    save(tmp_path / "3dva.cs", latent[::-1])
    states = tc.cryoem.preimage(tmp_path / "a.cs", tmp_path / "3dva.cs", states=2, box=12, pad=1)
    assert abs(np.corrcoef(states.latent[:, 0], small.latent[:, 0])[0, 1]) > 0.999
    states.save(tmp_path / "out")
    for i in range(2):
        np.testing.assert_array_equal(np.load(tmp_path / f"out/state_00{i}.cs"), given[states.labels == i])
    save(tmp_path / "3dva.cs", latent[1:])
    with pytest.raises(tc.InputError, match="lacks some of the particles"):
        tc.cryoem.preimage(tmp_path / "a.cs", tmp_path / "3dva.cs")


def test_text_in_a_star_file_comes_back_as_it_was(tmp_path):
    labels = ["rlnImageName", "rlnGroupName", "rlnMicrographName", "ownKey", "ownScore", "rlnDefocusU"]
    rows = [["1@Bob's/a#1.mrcs", "007", "1.10", "1e5", "0.5", "9000"], ["2@a.mrcs", "7", "nan", "02", "2", "8000"]]
    rows.append(["3@NaN.mrcs", "NaN", "<NA>", "NaN", "3", "7000"])
    lines = ["data_", "loop_", *(f"_{label} #{i}" for i, label in enumerate(labels, 1)), *map(" ".join, rows)]
    (tmp_path / "a.star").write_text("\n".join(lines))
    particles = tc.cryoem.read_particles(tmp_path / "a.star")
    particles.write(tmp_path / "b.star")
    assert [line.split() for line in (tmp_path / "b.star").read_text().splitlines() if "@" in line] == rows
    assert particles.table.ownScore.tolist() == [0.5, 2, 3]


def test_relions_short_forms(small):
    full, short = (tc.cryoem.read_particles(small.path) for _ in range(2))
    full.table["rlnDefocusV"] = full.table.rlnDefocusU
    short.table = short.table.drop(columns=["rlnDefocusV", "rlnDefocusAngle"])
    short.table["rlnImageName"] += ":mrcs"
    np.testing.assert_array_equal(tc.cryoem.reconstruct(short).volume, tc.cryoem.reconstruct(full).volume)


def test_a_random_split_keeps_the_copies_of_an_image_together(small):
    particles = tc.cryoem.read_particles(small.path)[np.tile(np.arange(400), 2)]
    particles.table = particles.table.drop(columns="rlnRandomSubset")
    once, again = particles.half.reshape(2, 400)
    assert (once == again).all() and once.sum() == 200


def test_a_beam_tilt_adds_to_the_coma(small):
    def odd(**columns):
        particles = tc.cryoem.read_particles(small.path)
        particles.optics = particles.optics.assign(**columns)
        return Transfer(Optics(particles), 0, np.array([[0.1, 0.2], [-0.3, 0.1]])).odd

    tilt, coma = {"rlnBeamTiltX": 1.5, "rlnBeamTiltY": -1.0}, {"rlnOddZernike": "[1,2,3,40,50,6]"}
    np.testing.assert_allclose(odd(**tilt, **coma), odd(**tilt) + odd(**coma), rtol=1e-5)


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])))
def test_the_axis_order_of_an_mrc_file(tmp_path, order):
    volume = np.arange(27, dtype=np.float32).reshape(3, 3, 3)
    stored = np.einsum("zyx->" + "".join("xyz"[axis - 1] for axis in reversed(order)), volume)
    with mrcfile.new(tmp_path / "a.mrc", np.ascontiguousarray(stored)) as file:
        file.header.mapc, file.header.mapr, file.header.maps = order
    np.testing.assert_array_equal(Stack.open(tmp_path / "a.mrc").volume(), volume)
    if order[2] == 3:
        np.testing.assert_array_equal(Stack.open(tmp_path / "a.mrc").read(np.array([1])), volume[1:2])


def test_the_old_format_deep_in_a_project(small, tmp_path):
    new = tc.cryoem.read_particles(small.path)
    table = new.table.drop(columns=["rlnOriginXAngst", "rlnOriginYAngst", "rlnOpticsGroup"])
    table[["rlnOriginX", "rlnOriginY"]] = new.origin / 8
    table["rlnImageName"] = table.rlnImageName.str.replace("@", "@Extract/job 1/")
    table = table.assign(rlnVoltage=300, rlnSphericalAberration=2.7, rlnMagnification=6250, rlnDetectorPixelSize=5)
    path = tmp_path / "Refine3D/job2/run_data.star"
    tc.cryoem.Particles(path, table, None).write(path)
    shutil.copytree(small.path.parent, tmp_path / "Extract/job 1")
    with pytest.raises(tc.InputError, match="--amplitude-contrast"):
        tc.cryoem.reconstruct(path)
    result = tc.cryoem.reconstruct(tc.cryoem.read_particles(path, amplitude_contrast=0.1))
    np.testing.assert_allclose(result.volume, tc.cryoem.reconstruct(new).volume, atol=1e-5)


@pytest.mark.parametrize(
    ("label", "value", "message"),
    [
        ("rlnImageName", "7@gone.mrcs", "cannot be found.*gone.mrcs"),
        ("rlnImageName", "401@particles.mrcs", "particle 400.*out of range.*400 images"),
        ("rlnImageName", "0@particles.mrcs", "from 1"),
        ("rlnAngleTilt", None, "no 3D poses"),
        ("rlnDefocusV", "n/a", "particle 400: rlnDefocusV 'n/a'"),
        ("rlnOpticsGroup", 5, "not in the optics table"),
        ("rlnRandomSubset", 3, "neither 1 nor 2"),
    ],
)
def test_a_bad_table_is_named_before_any_image_is_read(small, monkeypatch, label, value, message):
    monkeypatch.delattr(Stack, "read")
    particles = tc.cryoem.read_particles(small.path)
    column = particles.table.pop(label)
    if value is not None:
        particles.table[label] = [*column[:-1], value]
    for job in tc.cryoem.reconstruct, tc.cryoem.preimage:
        with pytest.raises(tc.InputError, match=message):
            job(particles)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"latent": np.arange(399)}, "399 rows.*400 particles"),
        ({"latent": np.ones(400)}, "1 distinct"),
        ({"latent": np.arange(400), "targets": [[1, 2]]}, "2 column"),
        ({"latent": np.arange(400), "targets": [5000]}, "far outside"),
        ({"latent": np.arange(400), "latent_dim": 2}, "from 1 to 1"),
        ({"states": 0}, "number of states"),
        ({"box": 64}, "box must be"),
        ({"sym": "C0"}, "symmetry"),
        ({"memory": "lots"}, "memory budget"),
        ({"memory": "2MB"}, "needs at least"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_bad_settings_are_named_before_any_image_is_read(small, monkeypatch, settings, message):
    monkeypatch.delattr(Stack, "read")
    with pytest.raises(tc.InputError, match=message):
        tc.cryoem.preimage(small.path, **settings)


def test_damaged_stacks(small, tmp_path):
    good = small.path.with_suffix(".mrcs").read_bytes()
    for content, message in (
        (good[:-4], "cut short"),
        (good[:100], "not an uncompressed MRC"),
        (good[:-4] + np.float32("nan").tobytes(), "400@particles.mrcs has NaN"),
    ):
        (tmp_path / "particles.mrcs").write_bytes(content)
        with pytest.raises(tc.InputError, match=message):
            tc.cryoem.reconstruct(tc.cryoem.read_particles(small.path, tmp_path))


def test_latent_files(tmp_path):
    z = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "z.npy", z)
    np.savez(tmp_path / "z.npz", z)
    (tmp_path / "z.csv").write_text(",z0,z1\n0,0,1\n1,2,3\n2,4,5\n")
    for protocol in 2, 4, 5:
        (tmp_path / f"z.{protocol}.pkl").write_bytes(pickle.dumps(z, protocol))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(tc.cryoem.read_latent(path), z)


def test_a_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "z.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    np.save(tmp_path / "z.npy", np.array([MakesAFolder()]))
    for name in "z.pkl", "z.npy":
        with pytest.raises(tc.InputError, match="one array of numbers"):
            tc.cryoem.read_latent(tmp_path / name)
    assert not (tmp_path / "made").exists()


def test_a_damaged_first_row_is_no_header(tmp_path):
    (tmp_path / "z.csv").write_text("a,b\nnan,1.5\n2,3\n")
    with pytest.raises(tc.InputError, match=r"line 2.*not a number"):
        tc.cryoem.read_latent(tmp_path / "z.csv")


def test_a_named_column_without_values_is_not_dropped(tmp_path):
    (tmp_path / "z.csv").write_text("a,b\n1.5,\n2,\n")
    with pytest.raises(tc.InputError, match="column 'b': the cell is empty"):
        tc.cryoem.read_latent(tmp_path / "z.csv")


def test_damaged_star_files_are_refused_and_read_afresh_once_mended(small, tmp_path):
    good, path = small.path.read_text(), tmp_path / "particles.star"
    for text, message in (
        (good + good, "repeats a data block"),
        (good.replace("rlnDefocusV", "rlnDefocusU"), "repeats the label rlnDefocusU"),
        (good + "1 " * 30, "cannot be read"),
    ):
        path.write_text(text)
        with pytest.raises(tc.InputError, match=message):
            tc.cryoem.read_particles(path)
    path.write_text(good.replace("particles.mrcs", "mended.mrcs"), newline="\r\n")
    assert tc.cryoem.read_particles(path).table.rlnImageName[0] == "1@mended.mrcs"

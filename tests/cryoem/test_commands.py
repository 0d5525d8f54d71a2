import os
import runpy
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import torchcal as tc
from torchcal.cli import main


def run(*words):
    return main([str(word) for word in words])


def test_reconstruct_writes_maps_and_keeps_earlier_ones(small, tmp_path, capsys):
    assert run("reconstruct", small.path, "--out", tmp_path, "--box", 12) == 0
    with mrcfile.open(tmp_path / "half2.mrc") as file:
        assert file.voxel_size.x == pytest.approx(128 / 12) and file.is_volume()
        np.testing.assert_array_equal(file.data, tc.cryoem.reconstruct(small.path, box=12).half2)
    assert run("reconstruct", small.path, "--out", tmp_path) == 2 and "--overwrite" in capsys.readouterr().err
    assert run("reconstruct", small.path, "--out", tmp_path, "--overwrite", "--mask", tmp_path / "map.mrc") == 2
    assert mrcfile.read(tmp_path / "map.mrc").shape == (12,) * 3
    assert run("reconstruct", tmp_path / "map.mrc", "--out", tmp_path / "new") == 2
    assert "STAR" in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_preimage_writes_states_and_a_report(small, tmp_path):
    star, out = shutil.copy(small.path, tmp_path / "<b>.star"), tmp_path / "out"
    np.save(tmp_path / "z.npy", small.latent)
    out.mkdir()
    for name in "state_005.mrc", "notes.txt":
        (out / name).write_text("old")
    options = (
        "--out",
        out,
        "--latent",
        tmp_path / "z.npy",
        "--independent",
        "--states",
        2,
        "--datadir",
        small.path.parent,
    )
    assert run("preimage", star, *options, "--overwrite") == 0
    states = {f"state_00{i}{end}" for i in (0, 1) for end in (".mrc", "_half1.mrc", "_half2.mrc", ".star")}
    motion = {
        "consensus.mrc",
        "variance.mrc",
        "component_0.mrc",
        "trajectory.cxc",
        *(f"frame_00{i}.mrc" for i in range(8)),
    }
    others = {"latent.npy", "targets.npy", "model.nc", "particles.csv", "report.html", "notes.txt"}
    assert {path.name for path in out.iterdir()} == states | motion | others
    np.testing.assert_array_equal(np.load(out / "latent.npy"), small.latent)
    with mrcfile.open(out / "state_001.mrc") as file:
        assert file.voxel_size.tolist() == (8, 8, 8)
    lower = tc.cryoem.read_particles(small.path)[small.latent[:, 0] < np.load(out / "targets.npy").mean()]
    assert tc.cryoem.read_particles(out / "state_000.star").table.equals(lower.table.reset_index(drop=True))
    page = (out / "report.html").read_text()
    assert "Accepted" in page and page.count("<img") == 8 and "&lt;b&gt;" in page and "<b>" not in page

    options = star, "--out", out, "--model", out / "model.nc", "--datadir", small.path.parent
    assert run("preimage", *options, "--overwrite") == 2 and run("trajectory", *options) == 2
    assert run("trajectory", *options, "--between", 1, 0, "--frames", 3, "--box", 12, "--overwrite") == 0
    command, pattern, *words = (out / "trajectory.cxc").read_text().splitlines()[-1].split()
    assert (command, words) == ("open", ["vseries", "true"])
    assert [mrcfile.read(path).shape for path in out.glob(pattern)] == [(12, 12, 12)] * 3


def test_a_users_own_consensus_is_not_replaced(small, tmp_path, capsys):
    (tmp_path / "consensus.mrc").write_text("mine")
    assert run("preimage", small.path, "--out", tmp_path, "--overwrite") == 2
    assert "not from earlier states" in capsys.readouterr().err and (tmp_path / "consensus.mrc").read_text() == "mine"


def test_a_low_rank_fit_that_did_not_converge_says_so_everywhere(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torchcal.cryoem.latent.components.MOST_STEPS", 2)
    with warnings.catch_warnings(action="always"):
        assert run("preimage", small.path, "--out", tmp_path, "--states", 2, "--box", 10, "--pad", 1) == 3
    assert (
        "did not converge" in capsys.readouterr().err and "did not converge" in (tmp_path / "report.html").read_text()
    )


def test_two_ranks_give_the_result_of_one(small, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(port)]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [*torchrun, "-m", "torchcal", "preimage", small.path, "--out", tmp_path, "--states", "2", "--pad", "1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    output = subprocess.run(command, env=environment, check=True, timeout=300, stdout=subprocess.PIPE, text=True).stdout
    assert output.count("Wrote the maps") == 1
    alone = tc.cryoem.preimage(small.path, states=2, pad=1)
    # The fit amplifies rounding, which differs between processors, so the tolerance follows the posterior sd.
    np.testing.assert_allclose(np.load(tmp_path / "latent.npy"), alone.latent, atol=0.05 * alone.latent_sd[:, 0].mean())
    np.testing.assert_allclose(mrcfile.read(tmp_path / "state_001.mrc"), alone.maps[1].volume, atol=1e-3)
    (tmp_path / "state_002.mrc").write_text("of an earlier result")
    with pytest.raises(tc.InputError, match="more states"):
        alone.save(tmp_path)


def test_without_the_extra_only_these_commands_stop(tmp_path):
    script = (
        "import sys; sys.modules.update(mrcfile=None, starfile=None); from torchcal.cli import main;"
        "assert main(['doctor']) == 0; sys.exit(main(['reconstruct', 'a.star', '--out', 'b']))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "torchcal[cryoem]" in result.stderr and "Traceback" not in result.stderr


def test_the_recipe(tmp_path):
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "recipes/cryoem_states.py"))
    assert recipe["main"](tmp_path, count=500, box=16).verdict.accepted and (tmp_path / "report.html").exists()

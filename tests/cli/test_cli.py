import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

import torchcal as tc
from torchcal.cli import main
from torchcal.cli.config import Config
from torchcal.cli.fit import RESULTS
from torchcal.cli.folders import claimed
from torchcal.examples import alpha_calcium

SOURCE = """
import numpy as np, torchcal as tc
from scipy import stats

def build(table="line.txt", error=0.2, power=1):
    x, y = np.loadtxt(table).T
    m = tc.Parameter("$m_{", stats.norm(0, 5))
    data = tc.Dataset(x, y, error, label="cost in $ and $\\\\oops")
    comparison = tc.Comparison(data, tc.Model(lambda x, m: m**power * x, [m]))
    return tc.Problem([tc.Constraint([comparison]).masked_where(lambda x: x < 4)])
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "line.py").write_text(SOURCE)
    (folder / "line.txt").write_text("1 2.1\n2 3.9\n3 6.2\n4 7.8\n")
    monkeypatch.chdir(tmp_path)

    def write(text="", start="problem: line.py:build\nmethod: hmc\ness: 5e2\n"):
        (folder / "line.yaml").write_text(start + text)
        return str(folder / "line.yaml")

    return write


def leave_figures_blank(monkeypatch):
    for name in ("fit", "corner"):
        monkeypatch.setattr(tc.plot, name, lambda *_: Figure((1, 1)))


def test_a_fit_can_be_repeated_from_its_results_and_overwrites_nothing(config, tmp_path, capsys, monkeypatch):
    path, first = config("arguments: {error: 2e-1}"), tmp_path / "runs/line"
    assert main(["fit", path]) == 0
    assert (first / "summary.txt").read_text().startswith("Converged")
    assert all(imread(first / name).std() > 0 for name in ("fit.png", "corner.png"))
    before = (first / "posterior.nc").read_bytes()

    leave_figures_blank(monkeypatch)
    assert main(["fit", path, "--out", str(first)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main(["fit", path]) == 0
    assert (tmp_path / "runs/line-2/posterior.nc").exists()
    assert (first / "posterior.nc").read_bytes() == before

    assert main(["fit", str(first / "config.yaml"), "--out", "runs/line-2", "--overwrite"]) == 0
    np.testing.assert_array_equal(
        *(tc.Posterior.load(f"runs/{name}/posterior.nc").samples for name in ("line", "line-2"))
    )


@pytest.mark.filterwarnings("default::torchcal.ConvergenceWarning")
def test_a_fit_that_did_not_converge_says_so_three_ways(config, capsys):
    assert main(["fit", config("arguments: {power: 2}\nseed: 0\nmax_evaluations: 20000")]) == 3
    assert "warning: The fit did not converge" in capsys.readouterr().err
    assert not tc.Posterior.load("runs/line/posterior.nc").converged


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sede: 1", "Unknown key 'sede'. Did you mean 'seed'?"),
        ("seed: many", "'seed' is 'many'"),
        ("ess: 100", 'duplicate key "ess"'),
        ("arguments: [", "not valid YAML"),
        ("arguments: {error: -1}", "line.py, line 8: Dataset"),
        ("arguments: {eror: 1}", "unexpected keyword argument 'eror'"),
        ("arguments: {table: gone.txt}", "gone.txt"),
    ],
)
def test_bad_configs(config, capsys, tmp_path, text, message):
    assert main(["fit", config(text)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("line.py", "file.py:function"),
        ("gone.py:build", "gone.py"),
        ("line.py:make", "no function 'make'"),
        ("os:getcwd", "not str"),
    ],
)
def test_bad_problem_names(config, capsys, problem, message):
    assert main(["fit", config(start=f"problem: {problem}")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["line.py", "line.py:build"])
def test_a_script_in_place_of_a_config(config, capsys, name):
    assert main(["fit", f"project/{name}"]) == 2
    assert "Give a YAML file" in capsys.readouterr().err


OPTIONS = """
import torchcal as tc, simple
def build(flag=True, hinted: "bool | None" = None, plain=0, element: str = "", mode="on", quoted=None, nested=None):
    return simple.problem()
"""


def test_no_is_false_unless_the_function_asks_for_text(config, tmp_path):
    (tmp_path / "project/options.py").write_text(OPTIONS)
    text = "{flag: 'false', hinted: n, plain: Off, element: No, mode: off, quoted: 'no', nested: {on: [yes, None]}}"
    meant = {"flag": False, "hinted": False, "plain": False, "element": "No", "mode": "off", "quoted": "no"}
    path = Path(config(f"arguments: {text}", "problem: options.py:build\n"))
    for _ in range(2):  # as written, and as recorded with the results
        (read := Config.read(path)).build()
        assert read.arguments == meant | {"nested": {"on": [True, None]}}
        read.write(path := tmp_path / "again.yaml")
    with pytest.raises(tc.InputError, match=r"'flag' is 'nein'\. Write true or false"):
        Config.read(Path(config("arguments: {flag: nein}", "problem: options.py:build\n"))).build()


POOLED = """
import multiprocessing, pathlib, simple, torchcal as tc
from concurrent.futures import ProcessPoolExecutor
def line(x, m):
    return float(pathlib.Path("gain.txt").read_text()) * m * x
def build():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return simple.problem(simple.comparison(model=tc.Model(tc.BlackBox(line, pool), [simple.normal("m")])))
"""


def test_a_configs_model_runs_in_a_pool(config, tmp_path):
    (tmp_path / "project/pooled-line.py").write_text(POOLED)
    (tmp_path / "project/gain.txt").write_text("0.5")
    problem = Config.read(Path(config(start="problem: pooled-line.py:build"))).build()
    with problem.constraints[0].comparisons[0].model.fn.pool:
        assert problem.predict([4.0])[0].tolist() == [2, 4, 6, 8]


@pytest.fixture
def quick(config, monkeypatch):
    """A config whose model opens a file at every call."""
    source = SOURCE.replace("m**power * x", "m * x * len(np.loadtxt(table))")
    Path("project/line.py").write_text(source)
    leave_figures_blank(monkeypatch)
    return config(start="problem: line.py:build\nmethod: laplace\ness: 300\nseed: 0\n")


def test_a_folder_in_use_is_refused_or_passed_over(quick, tmp_path, capsys):
    with claimed(Path("runs/line")):
        for options in (["--out", "runs/line"], ["--overwrite"]):
            assert main(["fit", quick, *options]) == 2
            assert "Another run is writing" in capsys.readouterr().err
        assert main(["fit", quick]) == 0
    assert Path.cwd() == tmp_path and [path.name for path in Path("runs").iterdir()] == ["line-2"]
    assert sorted(path.name for path in Path("runs/line-2").iterdir()) == sorted(RESULTS)


def test_a_full_disk_does_not_lose_the_fit(quick, tmp_path, monkeypatch, capsys):
    def full_below_runs(path, *_):
        if "runs" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.replace(path, *_)

    monkeypatch.setattr(Path, "replace", full_below_runs)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["fit", quick]) == 2
    (spare,) = tmp_path.glob("*.nc")
    printed = capsys.readouterr()
    assert tc.Posterior.load(spare).summary() in printed.out and "no room" in printed.err and spare.name in printed.err


def test_no_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "reconstruct" in capsys.readouterr().out


def test_the_example_config_reads_its_table_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = Config.read(Path(__file__).parents[2] / "configs/decay.yaml").build()
    assert problem.names == ["size", "rate", "level"] and len(problem.constraints[0]) == 8


def test_the_command_shows_no_traceback(config):
    result = subprocess.run(
        [sys.executable, "-m", "torchcal", "fit", config("mehtod: hmc")], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.startswith("error: ")
    assert "Traceback" not in result.stderr


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert ("not active: " in report) != torch.cuda.is_available()


def test_the_demo_converges_and_predicts_the_back_angles(tmp_path, monkeypatch):
    monkeypatch.setattr(tc.plot, "corner", lambda *_: Figure((1, 1)))  # 28 panels, which other tests cover
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    held = alpha_calcium.build().constraints[0].complement()
    draws = tc.predictive.predictive_draws(
        tc.Problem([held]), tc.Posterior.load("runs/demo/posterior.nc").samples[::20], seed=0
    )
    y = held.y.numpy()[held.active]
    # A flat line through the fitted points' mean is the baseline.
    assert np.abs(draws.mean(0) - y).mean() < np.abs(held.y.numpy()[~held.active].mean() - y).mean()


def test_the_demo_has_exfors_angles():
    path = reference.path("reactions/measurements/a_Ca44_29MeV_dXS_dRuth_F0567003.csv")
    table = np.genfromtxt(path, delimiter=",", skip_header=1)
    angles = np.sort(np.rad2deg(alpha_calcium.measurement(44).x))
    np.testing.assert_allclose(angles, table[:, 0], atol=0.02)  # the table used exact masses


def test_the_parser_needs_no_torch_and_every_name_loads_on_first_use():
    script = (
        "import sys, torchcal as tc, torchcal.cli; tc.cli._parser(); assert 'torch' not in sys.modules;"
        "tc.preimage.medoids; assert 'pyro' not in sys.modules; from torchcal import *;"
        "assert Problem is tc.problem.Problem and not hasattr(tc, 'Problems') and not hasattr(tc, '__main__')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from simple import Y, comparison, exact, normal, problem

import torchcal as tc
from torchcal.cli import main
from torchcal.cli.config import Config
from torchcal.inference import checkpoint


class Line:
    """Raises Ctrl-C at a given call."""

    def __init__(self, bend=0.0, y=Y, sd=5.0):
        self.calls, self.fatal, self.bend = 0, None, bend
        self.problem = problem(comparison(y=y, model=tc.Model(self.predict, [normal("m", sd=sd), normal("b")])))

    def predict(self, x, m, b):
        x.numpy()  # so that it is never recorded, and sees every call
        self.calls += 1
        if self.calls == self.fatal:
            raise KeyboardInterrupt
        return m * x + b + self.bend * x**2


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize(
    ("method", "options", "shares"),
    [
        ("tempered", {"ess": 1000}, [0.1, 0.3, 0.25, 0.15, 0.15]),
        ("tempered", {"ess": 500, "init": [2, 0]}, [0.5, 0.3]),
        ("hmc", {"ess": 200, "chains": 8}, [0.02, 0.8]),
        pytest.param("nuts", {"ess": 20}, [0.6], marks=pytest.mark.slow),
    ],
)
def test_interrupted_runs_give_the_draws_of_an_uninterrupted_one(tmp_path, method, options, shares):
    line, path = Line(), tmp_path / "run.pt"
    line.calls = 0
    whole, total = tc.sample(line.problem, method, 3, **options), line.calls
    for share in shares:
        line.calls, line.fatal = 0, round(share * total)
        with pytest.raises(KeyboardInterrupt):
            tc.sample(line.problem, method, 3, checkpoint=path, **options)
    line.calls, line.fatal = 0, None
    resumed = tc.sample(line.problem, method, checkpoint=path, **options)
    assert line.calls < 0.6 * total
    np.testing.assert_array_equal(resumed.chains, whole.chains)
    assert resumed.summary() == whole.summary()
    assert list(tmp_path.iterdir()) == [path]


def test_a_run_goes_on_from_every_state_that_it_passes_through(tmp_path, monkeypatch):
    path, states, offer = tmp_path / "run.pt", [], checkpoint.Checkpoint.offer

    def keep_each(self, state):
        self.due = 0
        offer(self, state)
        states.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "offer", keep_each)
        whole = tc.sample(problem(), seed=0, ess=200, checkpoint=path)
    assert len(states) > 10
    for state in states:
        path.write_bytes(state)
        np.testing.assert_array_equal(tc.sample(problem(), ess=200, checkpoint=path).chains, whole.chains)


def test_another_problem_or_setting_is_refused_and_the_file_kept(tmp_path):
    path = tmp_path / "run.pt"
    first = tc.sample(Line().problem, seed=0, ess=200, checkpoint=path)
    np.testing.assert_array_equal(tc.sample(Line().problem, ess=200, checkpoint=path).samples, first.samples)
    before = path.read_bytes()
    for other in (Line(bend=1e-5), Line(y=Y + 1e-12), Line(sd=5.01)):
        with pytest.raises(tc.InputError, match="another problem"):
            tc.sample(other.problem, ess=200, checkpoint=path)
    for change in ({"seed": 1}, {"chains": 16}, {"method": "hmc"}, {"init": [2, 0]}):
        with pytest.raises(tc.InputError, match=f"from a run with {next(iter(change))}="):
            tc.sample(Line().problem, **{"ess": 200} | change, checkpoint=path)
    assert path.read_bytes() == before

    middle = len(before) // 2
    for content in (b"", b"my notes", before[:middle], before[:middle] + bytes(999) + before[middle + 999 :]):
        path.write_bytes(content)
        with pytest.raises(tc.InputError, match="damaged"):
            tc.sample(Line().problem, ess=200, checkpoint=path)
        assert path.read_bytes() == content
    torch.save(checkpoint.FORMAT.header() | {"torchcal_format": checkpoint.FORMAT.number + 1}, path)
    with pytest.raises(tc.InputError, match="Upgrade"):
        tc.sample(Line().problem, checkpoint=path)


@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_a_model_that_changed_on_one_flank_is_refused(tmp_path, method):
    def fit(clip):
        model = tc.Model(lambda x, m, b: m * x + clip(b), [normal("m"), normal("b")])
        return tc.sample(problem(comparison(model=model)), method, seed=0, ess=300, checkpoint=tmp_path / "run.pt")

    b = np.unique(fit(lambda b: b)["b"])
    edits = [
        lambda b_: b_.clamp(max=b[-2]),  # each of these moves a single draw
        lambda b_: b_.clamp(min=b[1]),
        lambda b_: torch.where(b_ > b[-2], torch.nan, b_),
    ]
    for edit in edits:
        with pytest.raises(tc.InputError, match="the data, model or priors differ"):
            fit(edit)


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
def test_a_model_that_was_mended_where_it_failed_is_refused(tmp_path):
    def fit(edge):
        model = tc.Model(lambda x, m: torch.where(m > edge, torch.nan, m) * x, [normal("m")])
        return tc.sample(problem(comparison(model=model)), seed=0, ess=300, checkpoint=tmp_path / "run.pt")

    fit(2.0)
    with pytest.raises(tc.InputError, match="the data, model or priors differ"):
        fit(np.inf)


def test_loading_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({**checkpoint.FORMAT.header(), "settings": MakesFolder()}, path := tmp_path / "run.pt")
    with pytest.raises(tc.InputError, match="more than tensors"):
        tc.sample(problem(), checkpoint=path)
    with pytest.raises(tc.InputError, match="not a saved Posterior"):
        tc.Posterior.load(path)
    assert not (tmp_path / "ran").exists()


SOURCE = """
import itertools, os, signal, torchcal as tc
from scipy import stats
from torchcal.inference import checkpoint

def build():
    calls = itertools.count()
    if "DIE_AT" in os.environ:
        checkpoint.SECONDS_BETWEEN_WRITES = 0

    def line(x, m):
        if str(next(calls)) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(os.path.join(os.path.dirname(__file__), "calls" + os.environ.get("RANK", "")), "a") as log:
            log.write(".")
        return m * x

    model = tc.Model(line, [tc.Parameter("m", stats.norm(0, 5))])
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset([1, 2, 3], [2.1, 3.9, 6.2], 0.2), model)])])
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.py").write_text(SOURCE)
    (tmp_path / "line.yaml").write_text("problem: line.py:build\ness: 500\n")
    return tmp_path


def assert_as_if_run_plainly(project):
    result = tc.Posterior.load("runs/line/posterior.nc")
    plain = tc.sample(Config.read(project / "line.yaml").build(), seed=result.seed, ess=500)
    np.testing.assert_allclose(result.samples, plain.samples, rtol=1e-9)


def test_the_command_resumes_after_a_kill(project, capsys):
    command = [sys.executable, "-m", "torchcal", "fit", "line.yaml"]
    assert subprocess.run(command, env=os.environ | {"DIE_AT": "20"}).returncode == -signal.SIGKILL
    assert main(["fit", "line.yaml", "--out", "runs/line"]) == 2
    assert "--resume" in capsys.readouterr().err
    assert main(["fit", "line.yaml", "--resume"]) == 0
    assert "Resuming" in capsys.readouterr().err
    assert not (project / "runs/line/checkpoint.pt").exists()
    assert_as_if_run_plainly(project)


def test_two_ranks_share_the_work_and_give_the_same_draws(project):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", port]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    subprocess.run([*torchrun, "-m", "torchcal", "fit", "line.yaml"], env=environment, check=True, timeout=300)
    assert len((project / "calls1").read_text()) > len((project / "calls0").read_text()) / 2
    assert [path.name for path in (project / "runs").iterdir()] == ["line"]
    assert_as_if_run_plainly(project)


@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_a_larger_ess_keeps_the_draws_and_adds_to_them(tmp_path, method):
    first = tc.sample(problem(), method, seed=0, ess=300, chains=8, checkpoint=tmp_path / "run.pt")
    second = tc.sample(problem(), method, ess=2 * first.ess, chains=8, checkpoint=tmp_path / "run.pt")
    assert second.ess >= 2 * first.ess
    np.testing.assert_array_equal(second.chains[:, : first.chains.shape[1]], first.chains)


@pytest.mark.parametrize("method", ["tempered", "hmc"])
@pytest.mark.parametrize("limit", [{"max_evaluations": 2500}, {"max_seconds": 1e-9}])
def test_a_run_that_was_cut_short_says_so_and_goes_on(tmp_path, method, limit):
    options = {"seed": 0, "ess": 1000, "checkpoint": tmp_path / "run.pt"}
    with pytest.warns(tc.ConvergenceWarning, match="evaluations" if "max_evaluations" in limit else "max_seconds="):
        tc.sample(problem(), method, **options, **limit)
    finished = tc.sample(problem(), method, **options)
    mean, covariance, _ = exact()
    assert (np.abs(finished.samples.mean(0) - mean) < 4.5 * (covariance.diagonal() / 1000) ** 0.5).all()


def test_a_full_disk_does_not_lose_the_fit(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.warns(tc.TorchcalWarning, match="without a new checkpoint") as caught:
        assert tc.sample(problem(), seed=0, ess=200, checkpoint=tmp_path / "run.pt").converged
    assert len(caught) == 1

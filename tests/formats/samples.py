"""Makes the samples of a format version that this folder lacks: `python tests/formats/samples.py VERSION`.

Run it with the torchcal that writes that version. A sample stands for the files that users hold, so it is never
replaced once its format is released.
"""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

import torchcal as tc

HERE = Path(__file__).parent
RUNS = HERE / "runs_1"
X, Y, Y_ERR = np.array([1.0, 2, 3]), np.array([2.1, 3.9, 6.2]), 0.2
SETTINGS = {"ess": 200, "max_evaluations": 1e6, "progress": False}

# Each run's options, and the share of its calls after which it is interrupted.
CHECKPOINTS = {
    "checkpoint": ({}, 1 / 3),
    "checkpoint_annealing": ({}, 0.2),
    "checkpoint_sampling": ({}, 0.8),
    "checkpoint_from_start": ({"init": [2.0]}, 0.4),
    "checkpoint_hmc": ({"method": "hmc", "chains": 8}, 0.8),
    "checkpoint_nuts": ({"method": "nuts", "ess": 20}, 0.8),
}


def frame(rows=300):
    rng = np.random.default_rng(0)
    x, t, z1, z2 = *rng.random((2, rows)), *rng.normal(size=(2, rows))
    g, noise = np.resize(["a", "b", "ü"], rows), rng.normal(size=rows)
    death = np.exp(-x - 0.5 * z1 + noise)
    columns = {"exact": x**2 + (g == "b") + np.cos(2 * np.pi * t) + 0.001 * noise, "y": x + (0.1 + 0.2 * x) * noise}
    columns |= {"entry": 0.2 * t, "exit": death.clip(max=2), "event": death < 2}
    return pd.DataFrame({"x": x, "t": t, "g": g, "z1": z1, "z2": z2 + z1 * x, **columns})


def posterior():
    chains = np.arange(4 * 10 * 7).reshape(4, 10, 7) / 8
    shapes = {"V/W": (), "σ": (2, 3)}
    return tc.Posterior(
        chains, shapes, chains[..., 0] > 33, "tempered", 2**62 + 1, 99, ["Too short."], -3.5, np.inf, notes=["Note."]
    )


def mode():
    return tc.inference.Mode(np.array([2.0, 0.5]), np.diag([0.04, 0.09]), -1.5, ["m", "b"], ["Flat."])


def cut_posterior():
    first = posterior()
    return tc.workflows.CutPosterior(first.samples, line(), first, [first], first.shapes)


def smoothing_fit():
    return tc.smoothing.reml(np.eye(3), Y, [tc.smoothing.Penalty(np.eye(3), 0)], log_lambda=[0.0], select=False)


def marginal_slope():
    model = tc.conditional.MarginalSlope("Surv(entry, exit, event) ~ x", "z1")
    return model.fit(frame().query("exit > entry"))


def particles(folder):
    return tc.cryoem.simulate(folder, count=200, box=12, snr=3.0, seed=0)


def state_model():
    with tempfile.TemporaryDirectory() as folder:
        truth = particles(folder)
        return tc.cryoem.preimage(truth.path, truth.latent, latent_sd=0.05, targets=[-0.5, 0.5]).model


def decay():
    design = tc.design([tc.Parameter(name, bounds=(0.5, 1.5)) for name in "ab"], 16)
    return design, design[:, :1] * np.exp(-design[:, 1:] * X)


MODELS = {
    "posterior": posterior,
    "mode": mode,
    "cut_posterior": cut_posterior,
    "gam": lambda: tc.smoothing.GAM("exact ~ s(x, k=5) + g + s(t, bs='cc', period=1)").fit(frame(90)),
    "smoothing_fit": smoothing_fit,
    "transformation": lambda: tc.conditional.TransformationModel("y ~ s(x, k=4) + g", knots=4).fit(frame()),
    "covariance": lambda: tc.conditional.ConditionalCovariance().fit(frame(2000)[["z1", "z2"]], frame(2000)[["x"]]),
    "marginal_slope": marginal_slope,
    "emulator": lambda: tc.Emulator().fit(*decay()),
    "state_model": state_model,
    "local_linear": lambda: tc.preimage.LocalLinear().fit(*decay()),
}


def line(predict=lambda x, m: m * x):
    model = tc.Model(predict, [tc.Parameter("m", stats.uniform(0, 4))])
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(X, Y, Y_ERR), model)])])


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bend = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x, m, b):
        return m * x + b + self.bend * x**2


def hybrid():
    """It has a network, bounded and unbounded parameters, and a fitted covariance."""
    params = [tc.Parameter("m", stats.uniform(0, 4)), tc.Parameter("b", stats.norm(0, 3))]
    model = tc.Model(Network(), params)
    both = [tc.Comparison(tc.Dataset(X, y, Y_ERR), model) for y in (Y, Y[::-1] + 4 * X - 8)]
    errors = tc.terms.row_covariance(tc.conditional.ConditionalCovariance.load(HERE / "covariance_1.nc"), X / 3)
    return tc.Problem([tc.Constraint(both, [errors, tc.terms.noise(tc.Parameter("log_noise", stats.norm(-2, 1)))])])


def write_state_dicts(path):
    problem = hybrid()
    for parameter, value in zip(problem.params, [3.0, -1.5, -0.5], strict=True):
        parameter.assign(value)
    torch.nn.init.constant_(problem.constraints[0].comparisons[0].model.fn.bend, 0.25)
    torch.save({"problem": problem.state_dict(), "local_linear": MODELS["local_linear"]().state_dict()}, path)


def trainer(steps):
    import lightning

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(max_steps=steps, accelerator="cpu", enable_checkpointing=False, **quiet)


def write_lightning(path):
    (training := trainer(100)).fit(tc.LightningFit(hybrid(), guide=None, lr=0.1))
    training.save_checkpoint(path)


def write_checkpoint(path, options, share):
    calls, fatal = [], None

    def predict(x, m):
        calls.append(None)
        if len(calls) == fatal:
            raise KeyboardInterrupt
        return m * x

    problem = line(predict)
    calls.clear()
    tc.sample(problem, seed=7, **SETTINGS | options)
    fatal = len(calls) + int(share * len(calls))
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(KeyboardInterrupt):
            tc.sample(problem, seed=7, checkpoint=Path(folder, "run.pt"), **SETTINGS | options)
        path.write_bytes(Path(folder, "run.pt").read_bytes())


def main(version):
    writers = {f"{name}_{version}.nc": lambda path, build=build: build().save(path) for name, build in MODELS.items()}
    writers |= {f"state_dicts_{version}.pt": write_state_dicts, f"lightning_{version}.ckpt": write_lightning}
    for name, (options, share) in CHECKPOINTS.items():
        writers[f"{name}_{version}.pt"] = partial(write_checkpoint, options=options, share=share)
    for name, write in writers.items():
        if not (HERE / name).exists():
            write(HERE / name)
    tc.simulate(lambda a, b: [a + b, a * b], [[2, 3]], RUNS, version="first")


if __name__ == "__main__":
    main(*sys.argv[1:])

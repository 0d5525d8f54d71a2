import runpy
from pathlib import Path

import numpy as np
import pytest
import reference
from exfor_text import entry, subentry
from scipy import special, stats

import torchcal as tc
from torchcal.cli.config import Config
from torchcal.cli.fit import fit
from torchcal.reactions import KoningDelaroche, Reaction, global_fit, koning_delaroche

ROOT = Path(__file__).parents[2]
DEGREES = np.arange(15.0, 150, 12)


def distribution(Elab, factor=1.0, quantity="dXS/dA"):
    meta = {"reaction": Reaction((40, 20), (1, 0)), "Elab": Elab}
    y = factor * KoningDelaroche(quantity, []).bind(np.deg2rad(DEGREES), meta)()
    unit, code = ("NO-DIM", "POL/DA,,ANA") if quantity == "Ay" else ("B/SR", "DA")
    table = {"ANG-CM ADEG": list(DEGREES), f"DATA-CM {unit}": list(y), "ERR-S PER-CENT": [3.0] * len(y)}
    return subentry(table, {"EN MEV": Elab}, f"(20-CA-40(N,EL)20-CA-40,,{code})")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entries")
    totals = subentry({"EN MEV": list(np.linspace(1, 40, 40)), "DATA B": [2.1] * 40}, reaction="(20-CA-40(N,TOT),,SIG)")
    first = entry(distribution(14.0), distribution(17.0), distribution(14.0, quantity="Ay"), totals, distribution(5.0))
    (folder / "a.x4").write_text(first)
    in_wrong_units, scrambled = distribution(22.0, factor=1000.0), distribution(23.0, 3.0 ** (-1) ** np.arange(12))
    (folder / "b.x4").write_text(entry(in_wrong_units, scrambled, distribution(24.0), number="X0002"))
    return folder


def built(folder, name, **arguments):
    config = Config.read(ROOT / f"configs/{name}.yaml")
    config.arguments |= {"entries": str(folder), "most_energies": 2} | arguments
    return config.build()


def test_the_recipe_correlates_each_experiment_and_its_density_is_the_mixture(folder):
    problem = built(folder, "global_potential")
    assert problem.ndim == 44 and problem.names[41:] == ["delta_dxs", "delta_ay", "delta_sig_tot"]
    theta = [koning_delaroche.PUBLISHED.get(name, 1.2) for name in problem.names]
    data = [c.data for c in problem.constraints[0].comparisons]
    y, ym, covariance = np.concatenate([d.y for d in data]), problem.predict(theta)[0], problem.covariance(theta)
    assert (covariance[:12, 12:24].diagonal() > 0).all() and not covariance[:24, -12:].any()
    is_relative = np.concatenate([[d.meta["quantity"] != "Ay"] * len(d) for d in data])
    factor = np.linalg.cholesky(covariance)
    errors = np.concatenate([d.y_err for d in data])
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = np.where(errors != 0, np.arcsinh(y / errors) - np.arcsinh(ym / errors), np.log(y / ym))
    whitened = np.linalg.solve(factor, np.where(is_relative, np.hypot(y, errors) * relative, y - ym))
    chances, scales = 0.1 ** np.arange(7) / 1.111111, 1.2 * 2.0 ** np.arange(7)
    sets = np.split(whitened, np.cumsum([len(d) for d in data])[:-1])
    expected = sum(special.logsumexp(stats.norm(0, scales).logpdf(z[:, None]).sum(0), b=chances) for z in sets)
    weight = problem.constraints[0].weight
    assert problem.log_likelihood(theta) == pytest.approx(
        weight * (expected - np.log(factor.diagonal()).sum()), rel=1e-6
    )


def test_a_config_alone_fits_and_a_bad_data_set_is_named_and_does_no_harm(folder):
    problem = built(folder, "optical_fit", subentries=None, free=["v1_0", "d1_0"])
    mode = tc.find_map(problem)
    assert np.abs((mode.theta - [59.3, 16, 0, 0, 0]) / mode.covariance.diagonal() ** 0.5)[:2].max() < 1
    (units, _), (scrambled, factor) = global_fit.suspects(problem, mode.theta)  # and not their sound neighbour
    assert units.startswith("X0002002") and float(units.split(", ")[-1].split()[0]) == pytest.approx(1000, rel=0.1)
    assert scrambled.startswith("X0002003") and factor >= 8
    draws = tc.predictive.predictive_draws(problem, mode.theta[None], n_rep=2000, seed=0)
    # The log of a cross section scatters about its prediction as the covariance says, but for the rare inflations.
    spread = stats.iqr(np.log(draws[:, 3]), scale="normal") * problem.constraints[0].y[3].item()
    assert spread == pytest.approx(1.06 * mode.theta[2] * problem.covariance(mode.theta)[3, 3] ** 0.5, rel=0.1)


def test_a_left_out_experiment_is_predicted_within_its_physical_range(folder):
    problem = built(folder, "optical_fit", subentries="X0001", free="v1_0", targets="ca-40")
    draws = tc.predictive.predictive_draws(problem, [[59.3, 1.1, 1.1, 1.1]], n_rep=4000, seed=0)
    cross_sections, analysing_powers = draws[:, :24], draws[:, 24:36]
    assert np.abs(analysing_powers).max() <= 1
    assert (cross_sections.mean(0) < 1.5 * np.median(cross_sections, 0)).all()
    with pytest.warns(tc.TorchcalWarning, match="No data on 90Zr"):
        global_fit.select(folder, targets=["40Ca", "Zr90"])
    with pytest.raises(tc.InputError, match='named as "90Zr"'):
        global_fit.select(folder, targets=["zirconium"])


def test_the_command_names_the_suspects(folder, tmp_path, capsys):
    config = Config.read(ROOT / "configs/optical_fit.yaml")
    config.arguments |= {"entries": str(folder), "subentries": ["X0002"], "free": ["v1_0"]}
    config.model_copy(update={"method": "laplace", "ess": 100}).write(tmp_path / "fit.yaml")
    fit(tmp_path / "fit.yaml", tmp_path / "out", overwrite=False)
    for text in (capsys.readouterr().out, (tmp_path / "out/summary.txt").read_text()):
        assert "Suspect data sets:\n  X0002002: n + 40Ca at 22 MeV, dXS/dA" in text


def simulated(depths, errors=0.03):
    """One experiment for each real depth."""
    meta = {"reaction": Reaction((40, 20), (1, 0)), "Elab": 20.0, "quantity": "dXS/dA"}
    params, angles = koning_delaroche.parameters(["v1_0"]), np.deg2rad(DEGREES)
    data = [
        tc.Dataset(angles, y, errors * y, meta=meta)
        for y in KoningDelaroche("dXS/dA", params).bind(angles, meta)(depths)
    ]
    return tc.Problem([global_fit.constraint(data, params, global_fit.error_scales())])


def test_the_error_of_a_coefficient_follows_the_scatter_between_experiments():
    spread = stats.norm.ppf((np.arange(20) + 0.5) / 20)
    assert simulated(59.3 + 0.2 * spread).constraints[0].weight == 1
    scattered = simulated(59.3 + 4 * spread)
    assert scattered.constraints[0].weight < 0.4
    # The power's prior counts as four experiments more, and the coefficient's as two.
    assert tc.find_map(scattered).covariance[0, 0] ** 0.5 == pytest.approx(4 / 20**0.5, rel=0.3)


def test_a_point_far_below_its_error_is_predicted_to_within_that_error():
    problem = simulated(np.array([59.3]), errors=np.r_[np.full(11, 0.03), 400.0])
    error = problem.constraints[0].comparisons[0].data.y_err[-1]
    draws = tc.predictive.predictive_draws(problem, [[59.3, 1.0001]], n_rep=2000, seed=0)
    assert np.isfinite(draws).all() and 1 < stats.iqr(draws[:, -1], scale="normal") / error < 1.5


def test_a_config_chooses_the_form_the_errors_and_the_compound_part(folder):
    options = {"subentries": ["X0001002"], "form": "chapel_hill", "free": ["V0"], "errors": "reported"}
    assert built(folder, "optical_fit", **options).names == ["V0"]
    options = {"subentries": ["X0001006"], "free": ["v1_0"], "compound": "fitted"}
    assert "compound_sigma" in built(folder, "optical_fit", **options).names
    for changes, message in (({"compound": None, "energies": [1, 20]}, "compound="), ({"free": ["V"]}, "'V' is not")):
        with pytest.raises(tc.InputError, match=message):
            built(folder, "optical_fit", **options | changes)


def test_reported_errors_fail_a_fit_that_misses_them_and_no_other(folder):
    def mode(subentry):
        return tc.find_map(global_fit.problem(folder, subentry, free="v1_0", errors="reported"), [59.3])

    assert mode("X0002004").converged
    with pytest.warns(tc.ConvergenceWarning, match="for 12 points, so the intervals are too narrow"):
        assert not mode("X0002003").converged


def test_deformed_nuclei_are_fitted_only_on_request_and_with_a_warning(tmp_path):
    targets = ["12-MG-24", "14-SI-28", "16-S-32", "60-ND-148", "62-SM-154", "74-W-184", "79-AU-197", "92-U-238"]
    totals = [subentry({"EN MEV": [14.0], "DATA B": [5.0]}, reaction=f"({name}(N,TOT),,SIG)") for name in targets]
    (tmp_path / "a.x4").write_text(entry(*totals))
    assert [str(data.meta["reaction"].target) for data in global_fit.select(tmp_path)] == ["32S", "148Nd", "197Au"]
    with pytest.warns(tc.RangeWarning, match="deformed ones such as 184W"):
        global_fit.problem(tmp_path, targets="184W", free="v1_0")


def test_each_low_point_of_a_nonelastic_cross_section_has_its_compound_part():
    meta = {"reaction": Reaction((56, 26), (1, 0)), "quantity": "sigma_reaction", "nonelastic": True}
    data = tc.Dataset([3.0, 5.0, 14.0, 20.0], [1.1, 1.4, 1.4, 1.3], 0.05, meta=meta, norm_err=0.02)
    params = koning_delaroche.parameters(["d1_0"])
    constraint = global_fit.constraint([data], params, global_fit.error_scales(), compound="fitted")
    assert [len(c) for c in constraint.comparisons] == [1, 1, 2] and len(constraint.params) == 1 + 2 * 3 + 1
    with pytest.raises(tc.InputError, match="conditional=False"):
        tc.Problem([constraint.masked_where(lambda energy: energy < 10).complement()])


@pytest.mark.slow
def test_the_errors_hold_on_experiments_that_the_fit_has_not_seen():
    check = runpy.run_path(str(ROOT / "benchmarks/held_out_experiments.py"))
    assert check["passes"](reference.path("reactions/exfor_nucleon_elastic.tar.xz"))

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transfer_from_elastic", "deformed_nucleus"])
def test_the_recipe_recovers_what_it_simulated(name):
    recipe = runpy.run_path(str(Path(__file__).parents[2] / f"recipes/{name}.py"))
    posterior = recipe["main"]()
    assert posterior.converged
    for parameter, truth in recipe["TRUTH"].items():
        assert abs(posterior[parameter].mean() - truth) < 4 * posterior[parameter].std()

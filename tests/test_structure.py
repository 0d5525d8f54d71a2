"""Rules of the design that the linters do not check."""

import ast
import inspect
from pathlib import Path

import public

import torchcal as tc
from torchcal.verdict import Judged

ROOT = Path(__file__).parents[1]
SOURCES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.glob("torchcal/**/*.py")}
PUBLIC_OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}


def nodes(*kinds):
    return [(path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_dependencies_are_in_one_file():
    outside = [(path, node) for path, node in nodes(ast.AST) if path != "torchcal/internals.py"]
    ours = {node.name for _, node in outside if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.attr for _, node in outside if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.id for _, node in outside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = [(path, node.attr) for path, node in outside if isinstance(node, ast.Attribute)]
    for path, node in outside:
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("torchcal"):
            used += [(path, part) for alias in node.names for part in (*node.module.split("."), alias.name)]
    assert [(path, name) for path, name in used if is_private(name) and name not in ours | PUBLIC_OF_NAMED_TUPLES] == []


def test_only_the_problem_package_reaches_into_the_density():
    reaching = {path for path, node in nodes(ast.Attribute) if ast.unparse(node).endswith("problem.density")}
    assert {path for path in reaching if not path.startswith("torchcal/problem/")} == set()


def test_a_tuple_assignment_swaps_or_unpacks():
    def is_packed(node):
        if not (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)):
            return False
        read = {ast.unparse(part) for part in ast.walk(node.value) if isinstance(part, ast.expr)}
        return not read & set(map(ast.unparse, node.targets[0].elts))

    assert [f"{path}:{node.lineno}" for path, node in nodes(ast.Assign) if is_packed(node)] == []


def test_every_result_that_can_fail_has_the_one_verdict():
    classes = {thing for path in public.MODULES for thing in public.exported(path).values() if inspect.isclass(thing)}
    results = {cls for cls in classes if "converged" in {*dir(cls), *inspect.get_annotations(cls)}}
    assert len(results) > 12
    assert [cls for cls in results if not issubclass(cls, Judged | tc.Verdict)] == []


def test_a_star_import_gives_every_public_name():
    for path in public.MODULES:
        exec(f"from {public.module(path).__name__} import *", imported := {})
        assert set(public.exported(path)) - set(imported) <= {"cryoem"}, path  # which needs an extra

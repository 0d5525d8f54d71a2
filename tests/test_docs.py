"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import ctypes
import inspect
import os
import re
import subprocess
from dataclasses import is_dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import public as api
import pytest
import torch
from markdown_it import MarkdownIt

from scripts.run_pages import PAGES, run
from torchcal.cli import _parser
from torchcal.ops import backend

ROOT = Path(__file__).parents[1]
WITH_CODE = [
    pytest.param(page, marks=[pytest.mark.slow] * (page.parent.name == "tutorials"))
    for page in PAGES
    if "```python" in page.read_text()
]


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Each relative link or picture, as a file and an anchor."""
    children = [child for token in parsed(page) for child in token.children or []]
    urls = [urlsplit(url) for child in children if (url := child.attrGet("href") or child.attrGet("src"))]
    return [((page.parent / u.path).resolve() if u.path else page, unquote(u.fragment)) for u in urls if not u.scheme]


def anchors(page):
    tokens = parsed(page)
    titles = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page_runs_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [(f, anchor) for f, anchor in links(page) if not f.exists() or (anchor and anchor not in anchors(f))]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_and_keywords_in_the_text_exist(page):
    prefixes = {"tc": "tc", "T": "tc.terms", "tf": "tc.transforms"}
    for prefix, path, arguments in re.findall(r"`(tc|T|tf)((?:\.\w+)+)(\([^`()]*\))?", page.read_text()):
        thing = api.module(prefixes[prefix] + path)
        if keywords := set(re.findall(r"(\w+)=", arguments)):
            inspect.signature(thing).bind_partial(**dict.fromkeys(keywords))


def test_every_page_can_be_found_from_the_readme_and_from_the_sites_menu():
    linked = {file for index in ("README.md", "docs/api.md") for file, _ in links(ROOT / index)}
    menu = (ROOT / "docs/site.yml").read_text()
    pages = ROOT.glob("docs/**/*.md")
    assert [page for page in pages if page not in linked or str(page.relative_to(ROOT)) not in menu] == []


def test_every_command_and_option_is_in_the_manual():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("command-line.md", "cryoem.md"))
    commands = _parser()._subparsers._group_actions[0].choices
    words = [f"torchcal {name}" for name in commands]
    words += [option for command in commands.values() for option in re.findall(r"--[\w-]+", command.format_usage())]
    assert [word for word in words if word not in text] == []


def public_things():
    things = {f"{path}.{name}": thing for path in api.MODULES for name, thing in api.exported(path).items()}
    things = {k: v for k, v in things.items() if inspect.isclass(v) or inspect.isroutine(v) or inspect.ismodule(v)}
    classes = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
    return things | {f"{name}.{k}": member for name, cls in classes.items() for k, member in api.members(cls).items()}


def test_every_public_name_has_a_docstring():
    assert [name for name, thing in public_things().items() if not api.docstring(thing)] == []


def test_every_public_argument_is_documented():
    """It has an entry under "Args:", or the text names it as code."""
    missing = []
    for name, thing in public_things().items():
        if callable(thing) and not (inspect.isclass(thing) and issubclass(thing, BaseException)):
            text = "\n".join(map(api.docstring, thing.__mro__ if is_dataclass(thing) else [thing]))
            named = re.findall(r"[`*](\w+)", text) + ", ".join(re.findall(r"^ +([\w, ]+): ", text, re.M)).split(", ")
            missing += [f"{name}({p})" for p in inspect.signature(thing).parameters if p not in ["self", *named]]
    assert missing == []


def test_the_example_of_a_native_operator_works_on_the_cpu_and_on_host_threads(tmp_path, monkeypatch):
    page = ROOT / "docs/architecture.md"
    for source, name in re.findall(r"```cpp\n(// \S+/(\S+)\n.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / name).write_text(source)
    (tmp_path / "both.cpp").write_text("""
        #include "cpu.cpp"
        #include "cuda.cu"
        using namespace torchcal;
        extern "C" void on_cpu(cube::Job* job, ParallelFor loop) { torch_parallel_for = loop, cube::forward(*job); }
    """)
    flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", f"-I{ROOT / 'cuda_ext'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "both.cpp", "-o", "both.so"], cwd=tmp_path, check=True)
    library, threads = ctypes.CDLL(str(tmp_path / "both.so")), ctypes.CDLL(torch._C.__file__).torch_parallel_for
    cube, x = run(page)["cube"], torch.linspace(-2, 2, 70, dtype=torch.float64).reshape(10, 7).T
    for driver in (
        lambda name, job, device: library.on_cpu(ctypes.byref(job), threads),
        lambda name, job, device: backend.launch(library, name, job, 0, 0),
    ):
        monkeypatch.setattr(backend, "run", driver)
        torch.testing.assert_close(torch.vmap(cube, 1, 1)(x), x**3)
        assert torch.autograd.gradcheck(cube, x[0].clone().requires_grad_())

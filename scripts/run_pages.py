"""Runs the Python blocks of the manual's pages, prints their output, and replaces the pictures that they draw.

python scripts/run_pages.py [PAGE ...]

Without arguments it takes every page that has both code and a picture.
"""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def code(page: Path) -> str:
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def pictures(page: Path) -> list[Path]:
    return [page.parent / path for path in re.findall(r"]\(([^()]+\.png)\)", page.read_text(encoding="utf-8"))]


def run(page: Path) -> dict:
    """As one script, in the current folder. It returns the script's names."""
    exec(compile(code(page), page.name, "exec"), names := {"__name__": "__main__"})
    return names


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or [p for p in PAGES if code(p) and pictures(p)]:
        print(f"== {page.name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run(page)
            for picture in pictures(page):
                if Path(picture.name).exists():
                    shutil.copy(picture.name, picture)

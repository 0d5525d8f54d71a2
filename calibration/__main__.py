"""Prints nominal against actual coverage, and fails if any interval is outside its limits or has too few studies."""

import argparse
import re
import sys
from pathlib import Path

from calibration.runner import fields, measure, pooled, table

PAGE = Path(__file__).parents[1] / "docs/calibration.md"


def write(title, text):
    """Replaces the table under a heading of the page, or adds both."""
    page = PAGE.read_text()
    found = re.search(rf"^## {re.escape(title)}\n(?:(?!## |\| ).*\n)*((?:\| .*\n)+)", page, re.MULTILINE)
    if found is None:
        PAGE.write_text(f"{page}\n## {title}\n\n{text}\n")
    else:
        PAGE.write_text(f"{page[: found.start(1)]}{text}\n{page[found.end(1) :]}")


def main():
    known = fields()
    parser = argparse.ArgumentParser(prog="python -m calibration", description=__doc__)
    parser.add_argument("fields", nargs="*", help=f"some of {', '.join(known)}; by default all")
    parser.add_argument("--only", default="", help="a pattern that the designs' names must hold")
    parser.add_argument("--times", type=float, default=1, help="multiplies the number of studies")
    parser.add_argument("--write", action="store_true", help="puts the tables in docs/calibration.md")
    options = parser.parse_args()
    if unknown := set(options.fields) - set(known):
        parser.error(f"there is no field {unknown.pop()}")
    if options.write and options.only:
        parser.error("--write replaces whole tables, so it cannot go with --only")

    results = {}
    for name in options.fields or known:
        coverages = results[known[name].TITLE] = []
        for design in known[name].DESIGNS:
            if re.search(options.only, design.name):
                print(f"{name}: {design.name}", file=sys.stderr)
                coverages += measure(design, max(2, round(options.times * design.studies)))
        coverages += pooled(coverages)
    grid = [coverage for coverages in results.values() for coverage in coverages]
    for title, coverages in results.items():
        print(f"\n## {title}\n\n{table(coverages, len(grid))}")
        if options.write:
            write(title, table(coverages, len(grid)))
    failures = sum(coverage.verdict(len(grid)) != "yes" for coverage in grid)
    print(f"\n{len(grid) - failures} of {len(grid)} intervals hold.")
    return int(failures > 0)


sys.exit(main())

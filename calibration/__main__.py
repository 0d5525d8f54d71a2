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

    chosen = {name: known[name] for name in options.fields or known}
    results = {}
    for name, field in chosen.items():
        coverages = results[field.TITLE] = []
        for design in field.DESIGNS:
            if re.search(options.only, design.name):
                print(f"{name}: {design.name}", file=sys.stderr)
                coverages += measure(design, max(2, round(options.times * design.studies)))
        coverages += pooled(coverages)
    grid = [coverage for coverages in results.values() for coverage in coverages]
    tables = {title: table(coverages, len(grid)) for title, coverages in results.items()}
    holds = [coverage.verdict(len(grid)) == "yes" for coverage in grid]
    for field in chosen.values():
        if not field.DESIGNS:
            tables[field.TITLE], rows = field.own_table(options.only, options.times)
            holds += rows
    for title, text in tables.items():
        print(f"\n## {title}\n\n{text}")
        if options.write:
            write(title, text)
    print(f"\n{sum(holds)} of {len(holds)} rows hold.")
    return int(not all(holds))


sys.exit(main())

"""Runs the measures, and prints each figure with its target. Exits 1 if a target is missed."""

import argparse
import importlib
import json
import pkgutil
import sys
from dataclasses import asdict

from bench.costs import measures
from bench.costs.harness import Bench

NAMES = [module.name for module in pkgutil.iter_modules(measures.__path__)]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def describe(figure):
    low, high = figure.spread
    spread = f"({number(low)} to {number(high)})" if len(figure.samples) > 1 else ""
    bounds = {"at most": figure.at_most, "at least": figure.at_least}
    target = ", ".join(f"{word} {number(at)}" for word, at in bounds.items() if at is not None)
    outcome = target and ("MISSED" if figure.is_missed else "met")
    value = f"{number(figure.value):>9} {figure.unit:<8} {spread:<22}"
    return f"  {figure.name:<60} {value} {outcome:<7}{target}".rstrip()


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="one small round, held to no target")
    parser.add_argument("--json", action="store_true", help="a line for each figure")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(NAMES):
        parser.error(f"no measure is named {name}; choose from {', '.join(NAMES)}")
    is_missed = False
    for name in arguments.names or NAMES:
        module = importlib.import_module(f"{measures.__name__}.{name}")
        if not arguments.json:
            print(f"{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for figure in module.measure(Bench(arguments.quick)):
            if arguments.quick:
                figure.at_most = figure.at_least = None
            is_missed |= figure.is_missed
            line = json.dumps({"measure": name, "median": figure.value, **asdict(figure)})
            print(line if arguments.json else describe(figure), flush=True)
    return int(is_missed)


sys.exit(main())

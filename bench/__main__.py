"""Runs groups of benchmarks, and writes their figures as JSON, and as one report with plots."""

import argparse
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

from bench import groups, plots, report
from bench.figures import Bench, Figure, Unavailable
from bench.results import Result
from harness import WEIR, Rig

GROUPS = [module.name for module in pkgutil.iter_modules(groups.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, metavar="GROUP", help=f"any of: {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side (default %(default)s)")
    parser.add_argument("--runtime", type=float, default=2, help="seconds in a timed run (default %(default)s)")
    parser.add_argument("--output", type=Path, default=WEIR.parent / "bench/results", help="default: %(default)s")
    parser.add_argument("--report-only", action="store_true", help="measure nothing; use the JSON of earlier runs")
    arguments = parser.parse_args()
    for name in arguments.groups:
        if name not in GROUPS:
            parser.error(f'there is no group "{name}"; the groups are: {", ".join(GROUPS)}')
    if arguments.rounds < 1 or not 0.01 <= arguments.runtime <= 3600:
        parser.error("--rounds must be at least 1, and --runtime from 0.01 to 3600")
    return arguments


def run_group(name: str, arguments: argparse.Namespace, conditions: str) -> Result:
    group = importlib.import_module(f"{groups.__name__}.{name}")
    title = (inspect.getdoc(group) or name).splitlines()[0]
    print(f"\n{name}: {title}", flush=True)

    figures: list[Figure] = []
    try:
        with Rig() as rig:
            for figure in group.measure(Bench(rig, arguments.rounds, arguments.runtime, arguments.output)):
                figures.append(figure)
                print(report.progress_line(figure), flush=True)
    except Unavailable as reason:
        print(f"  skipped: {reason}")
        return Result(name, title, conditions, [], skipped=str(reason))
    return Result(name, title, conditions, figures)


def run_groups(arguments: argparse.Namespace) -> None:
    conditions = (
        f"Measured on {report.describe_machine()}. Rounds: {arguments.rounds}, of {arguments.runtime:g} s each."
    )
    print(conditions)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.groups:
        path = arguments.output / f"{name}.json"
        # A group that fails must not leave its earlier figures to pass for new ones.
        path.unlink(missing_ok=True)
        run_group(name, arguments, conditions).save(path)


def write_report(folder: Path) -> None:
    """From every group that has results in the folder, whichever run left them."""
    results = [Result.load(path) for name in GROUPS if (path := folder / f"{name}.json").exists()]
    if not results:
        sys.exit(f'bench: there are no results in {folder}; run "make bench" first')
    for result in results:
        if result.figures:
            plots.draw(result, folder / result.plot_name)
    (folder / "report.md").write_text(report.markdown(results))
    print(f"\nThe report of {len(results)} of {len(GROUPS)} groups is {folder / 'report.md'}, with its plots and JSON.")


def main() -> None:
    arguments = parse_arguments()
    if not arguments.report_only:
        run_groups(arguments)
    write_report(arguments.output)


main()

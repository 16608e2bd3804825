"""Runs groups of benchmarks, and writes their figures as Markdown and JSON."""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path

from bench import groups, report
from bench.figures import Bench, Figure, Unavailable
from harness import WEIR, Rig


def parse_arguments() -> argparse.Namespace:
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("groups", nargs="*", default=known, metavar="GROUP", help=f"any of: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side (default %(default)s)")
    parser.add_argument("--runtime", type=float, default=2, help="seconds in a timed run (default %(default)s)")
    parser.add_argument("--output", type=Path, default=WEIR.parent / "bench/results", help="default: %(default)s")
    arguments = parser.parse_args()
    for name in arguments.groups:
        if name not in known:
            parser.error(f'there is no group "{name}"; the groups are: {", ".join(known)}')
    if arguments.rounds < 1 or not 0.01 <= arguments.runtime <= 3600:
        parser.error("--rounds must be at least 1, and --runtime from 0.01 to 3600")
    return arguments


def run_group(name: str, arguments: argparse.Namespace, conditions: str) -> str:
    """Writes the group's JSON and returns its Markdown."""
    group = importlib.import_module(f"{groups.__name__}.{name}")
    title = (inspect.getdoc(group) or name).splitlines()[0]
    json_path = arguments.output / f"{name}.json"
    json_path.unlink(missing_ok=True)
    print(f"\n{name}: {title}", flush=True)

    figures: list[Figure] = []
    try:
        with Rig() as rig:
            for figure in group.measure(Bench(rig, arguments.rounds, arguments.runtime, arguments.output)):
                figures.append(figure)
                print(report.progress_line(figure), flush=True)
    except Unavailable as reason:
        print(f"  skipped: {reason}")
        return f"### {title}\n\nSkipped: {reason}\n"
    json_path.write_text(report.as_json(title, conditions, figures))
    return report.markdown(title, figures)


def main() -> None:
    arguments = parse_arguments()
    conditions = (
        f"Measured on {report.describe_machine()}. Rounds: {arguments.rounds}, of {arguments.runtime:g} s each."
    )
    print(conditions)
    arguments.output.mkdir(parents=True, exist_ok=True)
    sections = [run_group(name, arguments, conditions) for name in arguments.groups]
    (arguments.output / "report.md").write_text("\n".join([conditions + "\n", *sections]))
    print(f"\nThe tables are in {arguments.output / 'report.md'}, and each group's JSON is beside it.")


main()

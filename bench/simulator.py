"""Tables of figures that the simulator takes on its virtual clock."""

import csv

from bench.figures import Unavailable
from harness import WEIR, run

Row = dict[str, str]


def table(name: str, seed: int) -> list[Row]:
    program = WEIR.parent / "tests/sim/figures"
    if not program.exists():
        raise Unavailable(f"{program} is built with the tests; run scripts/configure build")
    return list(csv.DictReader(run(program, name, seed).stdout.splitlines(), delimiter="\t"))

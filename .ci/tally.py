"""Sums the JUnit files in the given stage folders into one line, and exits with 1 if anything failed."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def tally_stage(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in folder.glob("*.xml"):
        try:
            counts.update(outcome(case) for case in ElementTree.parse(path).iter("testcase"))
        except ElementTree.ParseError as error:
            print(f"{path}: {error}")
            counts["failed"] += 1
    # A build or a linter fails with no test to blame.
    if not (folder / "passed").exists():
        counts["failed"] = max(counts["failed"], 1)
    return counts


def main() -> int:
    total = sum((tally_stage(Path(folder)) for folder in sys.argv[1:]), Counter[str]())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

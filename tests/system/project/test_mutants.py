"""The breaks of `make test-mutants` still fit the source. Running them takes minutes, and is a target of its own."""

import collections
import re
import sys

from harness import ROOT

sys.path.append(str(ROOT / "tests/mutants"))
import mutants  # noqa: E402

JOURNAL_STEPS = "records", "commit", "apply", "retire", "replay"


def test_every_mutant_has_one_place_in_the_source():
    stale = {}
    for mutant in mutants.load():
        try:
            path, text = mutant.apply()
            assert text != path.read_text(), f"{mutant.name} changes nothing"
        except mutants.StaleMutant as error:
            stale[mutant.name] = str(error)
    assert stale == {}


def test_each_invariant_and_each_step_of_the_journal_has_three():
    section = (ROOT / "docs/internals/architecture.md").read_text().partition("## Invariants")[2].partition("\n## ")[0]
    subjects = [f"{number}-" for number in re.findall(r"^(\d+)\. ", section, re.MULTILINE)]
    assert len(subjects) >= 7
    subjects += [f"journal-{number}-{step}" for number, step in enumerate(JOURNAL_STEPS, 1)]
    counts = collections.Counter(s for s in subjects for mutant in mutants.load() if mutant.name.startswith(s))
    assert [subject for subject in subjects if counts[subject] < 3] == []

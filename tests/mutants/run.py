"""Breaks the shipped source in each listed way, and expects a test to notice. README.md says how.

The tree and its build stay as they are. A mutant is a copy of one source file in a scratch folder. Its object is linked
in front of the build's static libraries, so the linker never takes the original from them.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mutants import Mutant, StaleMutant, load

SUITE = "weir:sim"
FIRST_FAILURE = re.compile(r"^not ok \d+ - (.*)|^ +(seed \d+) failed|: (\w+: Assertion .*) failed")
UNBROKEN_SECONDS = 600.0


@dataclass
class Test:
    name: str
    command: list[str]
    environment: dict[str, str]
    seconds: float = 0  # that it takes unbroken


def output_of(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def run_test(test: Test, program: str | Path, seconds: float) -> str | None:
    """Returns how the test failed, as soon as it has, or None if it passed."""
    with subprocess.Popen(
        [program, *test.command[1:]],
        env=os.environ | test.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, end)
        timer.start()
        try:
            for line in process.stdout or ():
                if found := FIRST_FAILURE.search(line):
                    return found[1] or found[2] or found[3]
            status = process.wait()
        finally:
            timer.cancel()
            if process.returncode is None:
                end()
    if status == -signal.SIGKILL:
        return f"no end within {seconds:.0f} s"
    return f"exit status {status}" if status else None


class Build:
    """A Meson build folder, whose own commands compile and link the mutants."""

    def __init__(self, folder: Path, test_word: str) -> None:
        self.folder = folder.resolve()
        listed = json.loads(output_of(["meson", "introspect", "--tests", "."], self.folder))
        self.tests = [
            Test(test["name"], test["cmd"], test["env"])
            for test in listed
            if SUITE in test["suite"] and test_word in test["name"]
        ]
        targets = {test.command[0]: os.path.relpath(test.command[0], self.folder) for test in self.tests}
        subprocess.run(["ninja", "--quiet", *targets.values()], cwd=self.folder, check=True)
        self._links = {
            program: shlex.split(output_of(["ninja", "-t", "commands", "-s", target], self.folder))
            for program, target in targets.items()
        }
        # A file of the core is compiled twice. The simulator links the checked copy, so that entry comes last and wins.
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        self._compiles = {
            (self.folder / entry["file"]).resolve(): shlex.split(entry["command"])
            for entry in sorted(entries, key=lambda entry: "-DWEIR_CHECKED" in entry["command"])
        }

    def _make(self, command: list[str], result: Path) -> None:
        command = [*command]
        command[command.index("-o") + 1] = str(result)
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise StaleMutant(f"it does not build:\n{done.stderr}")

    def compile(self, mutant: Mutant, scratch: Path) -> Path:
        original, text = mutant.apply()
        copy, result = scratch / original.name, scratch / "mutant.o"
        copy.write_text(text)
        command = [*self._compiles[original], "-w", "-g0", "-iquote", str(original.parent)]
        command[command.index("-c") + 1] = str(copy)
        command[command.index("-MF") + 1] = str(scratch / "mutant.d")
        self._make(command, result)
        return result

    def link(self, test: Test, mutant_object: Path) -> Path:
        program = mutant_object.with_name(Path(test.command[0]).name)
        command = [*self._links[test.command[0]], "-s"]
        command.insert(command.index("-o"), str(mutant_object))
        if not program.exists():
            self._make(command, program)
        return program


def passes_unbroken(test: Test) -> bool:
    began = time.monotonic()
    failure = run_test(test, test.command[0], UNBROKEN_SECONDS)
    test.seconds = time.monotonic() - began
    if failure:
        print(f'the test "{test.name}" fails with nothing broken, so it can show nothing: {failure}', file=sys.stderr)
    return not failure


def judge(build: Build, mutant: Mutant) -> tuple[bool, str]:
    """Returns whether a test caught it, and words for the report."""
    with tempfile.TemporaryDirectory(prefix="weir-mutant-") as scratch:
        try:
            mutant_object = build.compile(mutant, Path(scratch))
            for test in sorted(build.tests, key=lambda test: (test.name != mutant.test, test.seconds)):
                if failure := run_test(test, build.link(test, mutant_object), 60 + 10 * test.seconds):
                    return True, f"{test.name}: {failure}"
        except StaleMutant as error:
            return False, f"update it in tests/mutants/, since {error}"
    return False, "every test passed with this break"


def main() -> int:
    parser = argparse.ArgumentParser(prog="test-mutants", description="Checks that the tests catch deliberate breaks.")
    parser.add_argument("words", nargs="*", metavar="WORD", help="only mutants with one of these in their names")
    parser.add_argument("--tests", default="", metavar="WORD", help="only tests with this in their names")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth of those mutants")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--build", type=Path, required=True, metavar="FOLDER")
    arguments = parser.parse_args()
    mutants = load()
    chosen = [mutant for mutant in mutants if any(word in mutant.name for word in arguments.words or [""])]
    chosen = chosen[:: max(1, arguments.every)]
    build = Build(arguments.build, arguments.tests)
    if not chosen or not build.tests:
        parser.error(f"no {'test' if chosen else 'mutant'} has such a name")

    with ThreadPoolExecutor(max(1, arguments.jobs)) as pool:
        if not all(list(pool.map(passes_unbroken, build.tests))):
            print(f"0 passed, 1 failed, {len(mutants)} skipped")
            return 1
        passed = 0
        for mutant, (caught, words) in zip(chosen, pool.map(lambda mutant: judge(build, mutant), chosen)):
            print(f"{'caught' if caught else 'FAILED'}  {mutant.name}  ({words})", flush=True)
            passed += caught
    print(f"{passed} passed, {len(chosen) - passed} failed, {len(mutants) - len(chosen)} skipped")
    return passed != len(chosen)


if __name__ == "__main__":
    sys.exit(main())

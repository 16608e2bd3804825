"""The shape of src/: modules, their public headers, and which may use which. CONTRIBUTING.md states the rules."""

import graphlib
import json
import re
from pathlib import Path

import pytest

from harness import ROOT, WEIR, run

SOURCE = ROOT / "src"
FOLDERS = re.findall(r"subdir\('(.*)'\)", (SOURCE / "meson.build").read_text())  # lowest first
FILES = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.[ch]")}
INCLUDES = {name: set(re.findall(r'(?m)^#include ["<](.*)[">]', text)) & FILES.keys() for name, text in FILES.items()}
RETIRED_WORDS = (
    "herald errand warden deposits? holdings lifeline stand.in desks? departure fates? setbacks? ruin verdicts? "
    "outsiders patience has_leave appetite hungry ways?.in"
).split()


def module_of(name):
    """The Ceph plug-in is linked apart, but it is the other half of the RBD store."""
    return str(Path(name).parent).removesuffix("/module")


def public_header(module):
    return f"{module}/{Path(module).name}.h"


# The program's entry point is called by nothing, and the library's header is include/weir.h.
MODULES = sorted({module_of(name) for name in FILES} - {"cli", "library"})


def height(name):
    (found,) = (index for index, folder in enumerate(FOLDERS) if name.startswith(f"{folder}/"))
    return found


@pytest.fixture(scope="module")
def symbols():
    """For each source file, the symbols that it defines and those that it needs."""
    sources = {}
    for entry in json.loads((WEIR.parent / "compile_commands.json").read_text()):
        source, output = (Path(entry["directory"], entry[key]).resolve() for key in ("file", "output"))
        if source.is_relative_to(SOURCE) and output.exists():
            sources[str(output)] = str(source.relative_to(SOURCE))
    found = {name: (set(), set()) for name in sources.values()}
    for line in run("nm", "--extern-only", "--print-file-name", *sources).stdout.splitlines():
        output, _, rest = line.rpartition(":")
        kind, name = rest.split()[-2:]
        defined, needed = found[sources[output]]
        if kind == "U":
            needed.add(name)
        elif kind in "TDRB" and name != "main":
            defined.add(name)
    return found


def cycle_in(pairs):
    sorter = graphlib.TopologicalSorter()
    for user, used in pairs:
        if user != used:
            sorter.add(user, used)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_a_folder_includes_only_itself_and_those_below():
    pairs = [(name, header) for name, headers in INCLUDES.items() for header in headers]
    assert pairs and [(name, header) for name, header in pairs if height(header) > height(name)] == []


def test_headers_form_no_cycle():
    assert set(graphlib.TopologicalSorter(INCLUDES).static_order()) == FILES.keys()


@pytest.mark.parametrize("module", MODULES)
def test_a_module_has_a_public_header_that_says_its_job(module):
    header = public_header(module)
    assert re.match(r"/\*\s+(\* )?[A-Za-z`][^.]+\.", FILES[header]), "it opens with a sentence"
    assert [name for name in INCLUDES[header] if module_of(name) == module] == [], "it includes no private header"


def test_nothing_includes_the_private_header_of_another_module():
    pairs = [(name, header) for name, headers in INCLUDES.items() for header in headers]
    foreign = [(name, header) for name, header in pairs if module_of(name) != module_of(header)]
    assert foreign and [pair for pair in foreign if pair[1] != public_header(module_of(pair[1]))] == []


def test_no_modules_include_or_call_each_other_in_a_circle(symbols):
    owners = {symbol: name for name, (defined, _) in symbols.items() for symbol in defined}
    calls = [(name, owners[symbol]) for name, (_, needed) in symbols.items() for symbol in needed & owners.keys()]
    includes = [(name, header) for name, headers in INCLUDES.items() for header in headers]
    assert calls and cycle_in((module_of(user), module_of(used)) for user, used in calls + includes) is None


def test_the_core_starts_no_thread_and_reads_no_clock(symbols):
    needed = {symbol for name, (_, needs) in symbols.items() if name.startswith("core/") for symbol in needs}
    assert needed and needed & {"pthread_create", "clock_gettime", "gettimeofday", "time", "nanosleep"} == set()


@pytest.mark.parametrize("word", RETIRED_WORDS)
def test_a_private_word_stays_out_of_the_code_and_the_manual(word):
    pages = {str(page): page.read_text() for top in (SOURCE, ROOT / "docs") for page in top.rglob("*.md")}
    pattern = re.compile(f"(?<![a-z]){word}(?![a-z])", re.IGNORECASE)
    assert [name for name, text in (FILES | pages).items() if pattern.search(text)] == []

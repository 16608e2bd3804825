"""The help, the manual pages, the completion and the docs keep in step with the program and with each other."""

import functools
import re
import shlex
from pathlib import Path

import pytest

from harness import ROOT, WEIR, run, weir

pytestmark = pytest.mark.unsanitized

PAGES = [*ROOT.glob("*.md"), *(page for top in ("docs", "src", "tests") for page in (ROOT / top).rglob("*.md"))]
SOURCE, INTERNALS = ROOT / "src", ROOT / "docs/internals"
BASH_COMPLETION = Path("/usr/share/bash-completion/bash_completion")


@functools.cache
def help_of(*command):
    return weir(*command, "--help").stdout


def commands():
    return re.findall(r"(?m)^  (\w+) ", help_of().partition("Commands:")[2])


def options_of(command):
    found = re.findall(r"(?m)^  --([\w-]+)", help_of(command))
    assert len(found) == len(set(found)), f"{command} lists an option twice"
    return set(found) - {"help"}


def sections(page):
    """The text under each heading of a manual page."""
    parts = re.split(r"(?m)^##? (.*)\n", (ROOT / f"man/{page}.scd").read_text())
    return dict(zip(parts[1::2], parts[2::2]))


def test_each_help_starts_with_an_example_and_fits_a_terminal():
    assert {"serve", "mount", "stop"} < set(commands())
    for command in [[], *([name] for name in commands())]:
        lines = help_of(*command).splitlines()
        assert lines[0] == "Examples:"
        assert lines[1].startswith(" ".join(["  weir", *command]))
        assert max(map(len, lines)) <= 80, command
        assert weir("help", *command).stdout == help_of(*command)


def test_the_manual_has_exactly_the_commands_and_their_options():
    manual = sections("weir.1")
    headings = {heading.split()[1]: heading for heading in manual if heading.startswith("weir ")}
    assert set(headings) == set(commands())
    inherited = {"serve": ["DISK OPTIONS"], "attach": ["DISK OPTIONS"], "mount": ["DISK OPTIONS", headings["attach"]]}
    inherited["clone"] = [headings["snapshot"]]
    for command, heading in headings.items():
        assert f"Usage: {heading.removesuffix(' [options]')}" in help_of(command)
        text = "".join(manual[name] for name in [heading, *inherited.get(command, [])])
        described = set(re.findall(r"(?m)^\*--([\w-]+)\*.*\n\t", text))
        if command in ("snapshot", "clone"):  # they list some of the options that are described for other commands
            described = set(re.findall(r"\*--([\w-]+)\*", "".join(re.findall(r"(?s)It takes.*?\n\n", text))))
        assert described == options_of(command), command


def test_the_config_page_has_each_key_in_its_section_and_a_working_example(rig):
    manual, config = sections("weir.conf.5"), rig.folder / "weir.conf"
    server_keys, disk_keys = (set(re.findall(r"\*([\w-]+)\*", manual[name])) for name in ("[weir]", "[disk NAME]"))
    assert server_keys | disk_keys == options_of("serve") - {"name", "config"}
    for wrong_heading, keys, right_heading in ("[disk a]", server_keys, "[weir]"), ("[weir]", disk_keys, "[disk"):
        for key in keys:
            config.write_text(f"{wrong_heading}\n{key} = 1\n")
            assert right_heading in weir("serve", "--config", config, status=2).stderr

    config.write_text(manual["EXAMPLE"].replace("```", ""))
    assert rig.serve("--config", config).connect("data").get_size() == 10 << 30


def test_the_library_page_has_exactly_the_header():
    def declarations(text):
        return {" ".join(found.split()) for found in re.findall(r"(?m)^\w[\w *]*\bweir_\w+\([^;]*;", text)}

    header, manual = (ROOT / "include/weir.h").read_text(), sections("libweir.3")
    assert declarations(manual["SYNOPSIS"]) == declarations(header) != set()
    assert set(re.findall(r"WEIR_MAP_[A-Z]+", manual["DESCRIPTION"])) == set(re.findall(r"WEIR_MAP_[A-Z]+", header))


def test_the_docs_show_only_commands_and_options_that_exist():
    shown = 0
    for page in PAGES:
        for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text()):
            for command, rest in re.findall(r"(?m)(?:^|sudo |\[ )weir (\w+)([^#|\]\n]*)", block.replace("\\\n", "")):
                assert command in commands(), page
                assert set(re.findall(r" --([\w-]+)", rest)) <= options_of(command), page
                shown += 1
    assert shown


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if not re.match(r"\w+:", link)]


def test_every_relative_link_resolves():
    broken = []
    for page in PAGES:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken


def test_the_readme_leads_to_every_page():
    pages = {page.relative_to(ROOT) for page in (ROOT / "docs").rglob("*.md")}
    assert {str(page.parent) for page in pages} == {"docs/guide", "docs/reference", "docs/internals"}
    assert set(map(str, pages)) <= set(links(ROOT / "README.md"))


@functools.cache
def sources():
    return {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.[ch]")}


def defines(text, function):
    """A definition starts in the first column, and has a body."""
    return re.search(rf"(?m)^\w[^(\n]*\b{function}\([^;{{]*^{{", text)


def functions_named(page):
    """Each `function()`, with the file that follows it after "in", else the file that opens its step, else None."""
    for passage in re.split(r"\n\n|\n(?=\d+\. )", prose(page)):
        opening = re.match(r"\d+\. `(\S+\.c)`:", passage)
        for function, file in re.findall(r"`(\w+)\(\)`(?:\s+in\s+`(\S+\.[ch])`)?", passage):
            yield function, file or (opening and opening[1])


def test_the_internals_name_only_functions_that_are_where_they_say():
    named = [(page.name, *found) for page in INTERNALS.glob("*.md") for found in functions_named(page)]
    everything = "".join(sources().values())
    assert ("tour.md", "disk_submit", "core/disk/submit.c") in named
    missing = [
        (page, function, file)
        for page, function, file in named
        if not defines(sources().get(file, "") if file else everything, function)
    ]
    assert missing == []


def test_the_internals_name_only_files_types_and_constants_that_exist():
    quoted = {word for page in INTERNALS.glob("*.md") for word in re.findall(r"`([^`]+)`", prose(page))}
    paths = {word for word in quoted if re.fullmatch(r"[\w/]+(\.[ch]|\.build|/)", word)}
    assert paths and {path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()} == set()
    # A constant that starts with CONFIG_ is an option of the kernel.
    names = {word for word in quoted if re.fullmatch(r"(struct|enum) \w+|(?!CONFIG_)[A-Z]+_[A-Z_]+", word)}
    everything = "".join(sources().values())
    assert names and {name for name in names if not re.search(rf"\b{name}\b", everything)} == set()


def test_the_map_lists_every_module_after_those_that_it_includes():
    def module_of(file):
        return str(Path(file).parent).removesuffix("/module")  # the Ceph plug-in is part of the RBD store

    listed = re.findall(r"(?m)^\| `(\S+)/` \|", (INTERNALS / "modules.md").read_text())
    assert sorted(listed) == sorted(set(map(module_of, sources())))
    uses = {
        (module_of(file), module_of(header))
        for file, text in sources().items()
        for header in re.findall(r'(?m)^#include "(.*)"', text)
        if header in sources()
    }
    assert uses and [(user, used) for user, used in uses if listed.index(used) > listed.index(user)] == []


def test_the_source_names_only_pages_that_exist():
    named = {page for text in sources().values() for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


def complete(rig, typed):
    """What bash offers after `weir TYPED`."""
    if not BASH_COMPLETION.exists():
        pytest.skip("needs bash-completion")
    words = [str(WEIR), *(word for word in re.split(r" |(=)", typed) if word is not None)]
    script = f"""
        . {BASH_COMPLETION}; . "$1"
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1} COMP_LINE=$2 COMP_POINT=${{#2}}
        _weir "${{COMP_WORDS[0]}}"; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    done = run("bash", "-c", script, "bash", ROOT / "packaging/weir.bash", f"{WEIR} {typed}", cwd=rig.folder)
    assert not done.stderr
    return set(filter(None, done.stdout.splitlines()))


def test_completion_offers_commands_options_names_and_paths(rig):
    rig.serve("--size", "1M", name="first")
    rig.serve("--size", "1M", name="second")
    rig.image("a disk.img", 0)

    assert complete(rig, "") == complete(rig, "help ") == set(commands())
    assert complete(rig, "mount --") == {f"--{name}" for name in options_of("mount") | {"help"}}
    assert complete(rig, "sync ") == complete(rig, "stop --force ") == {"first", "second"}
    assert complete(rig, "status f") == complete(rig, "clone f") == complete(rig, "save f") == {"first"}
    assert complete(rig, "save first a") == {"a disk.img"} and complete(rig, "snapshot first ") == set()
    assert complete(rig, "set first ") == complete(rig, "stop --force first ") == set()
    assert complete(rig, "set --memory 1G f") == {"first"}
    assert complete(rig, "save --force first a") == complete(rig, "serve b.img a") == {"a disk.img"}
    assert complete(rig, "serve a") == complete(rig, "recover --journal a") == {"a disk.img"}
    assert complete(rig, "serve --durability=d") == {"deferred"}
    assert complete(rig, "serve --size ") == complete(rig, "list ") == complete(rig, "nonsense ") == set()


@pytest.mark.parametrize(
    "typed",
    [
        "serve --durability",
        "serve --pageout",
        "serve --compress",
        "status --format",
        "bench --format",
        "mount --fs",
        "mount --via",
    ],
)
def test_completion_offers_the_choices_that_the_program_names(rig, typed):
    refusal = weir(*typed.split(), "?", status=2).stderr
    choices = re.split(r", | or ", refusal.strip().partition("choose ")[2].partition(", or leave")[0])
    assert complete(rig, typed + " ") == set(choices)

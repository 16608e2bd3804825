"""An installed copy, as a program's build sees it."""

import os
import re

import pytest

from harness import ROOT, WEIR, run

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def prefix(rig):
    run("meson", "install", "-C", WEIR.parent, "--no-rebuild", "--destdir", rig.folder / "staged")
    return next(rig.folder.rglob("weir.h")).parents[1]


def test_the_example_builds_and_runs_shared_and_static(rig, prefix):
    package = next(prefix.rglob("weir.pc"))
    server, hello = rig.serve("--size", "1M"), rig.folder / "hello"

    def flags(*options):
        return run("pkg-config", f"--define-variable=prefix={prefix}", *options, package).stdout.split()

    shared = [*flags("--libs"), f"-Wl,-rpath,{package.parents[1]}"]
    needs = re.search(r"Requires.private: (.*)", package.read_text())[1]
    static = [package.parents[1] / "libweir.a", *run("pkg-config", "--libs", needs).stdout.split()]
    for libraries in shared, static:
        strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
        run("cc", *strict, *flags("--cflags"), ROOT / "examples/hello.c", "-o", hello, *libraries)
        assert ("libweir.so" in run("objdump", "-p", hello).stdout) == (libraries is shared)
        assert run(hello).stdout == "Hello from Weir, on a disk of 67108864 bytes\n"
        assert run(hello, server.name).stdout == "Hello from Weir, on a disk of 1048576 bytes\n"
        assert "No such disk" in run(hello, "absent", status=1).stderr
    assert os.access(prefix / "bin/weir", os.X_OK)


def test_the_libraries_export_the_header_and_never_print_or_exit(prefix):
    declared = set(re.findall(r"^\w[\w *]*\b(weir_\w+)\(", (prefix / "include/weir.h").read_text(), re.MULTILINE))
    shared, static = next(prefix.rglob("libweir.so")), next(prefix.rglob("libweir.a"))

    def symbols(*arguments):
        return set(run("nm", "--just-symbols", "--extern-only", *arguments).stdout.split())

    versioned = {name for name in symbols("--dynamic", "--defined-only", shared) if not name.startswith("WEIR_")}
    assert {name.partition("@@WEIR_")[0] for name in versioned} == declared and not versioned & declared
    assert symbols("--defined-only", static) == declared
    forbidden = {"exit", "_exit", "abort", "signal", "sigaction", "stdout", "stderr", "printf", "puts", "perror", "err"}
    # The processes that serve a Ceph image or another format end themselves, and nothing else may.
    in_children = {"_exit", "signal"}
    assert symbols("--undefined-only", static) & forbidden <= in_children
    layers = "base", "store", "core", "export/direct", "config", "runtime", "library"
    objects = [path for layer in layers for path in (WEIR.parent / "src" / layer).glob("*.a.p/*.o")]
    needs = [line.split() for line in run("nm", "--undefined-only", "--print-file-name", *objects).stdout.splitlines()]
    enders = {words[0].rstrip(":").rpartition("/")[2] for words in needs if words[-1] in in_children}
    assert enders == {"nbd_supervisor.c.o", "rbd_supervisor.c.o"}

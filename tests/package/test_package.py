"""Weir as a user gets it: from a clone of the last commit, by `make install` and by `make deb`.

Each builds again, unoptimised, so `make test-package` runs these apart from the other tests. The clone is deleted
before anything is tried, and nothing is installed on this machine.
"""

import os
import random
import shutil

import pytest

import devices
from harness import MIB, ROOT, Rig, run, wait_until

BUILD_SECONDS = 900
pytestmark = [
    pytest.mark.timeout(BUILD_SECONDS),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout"),
]


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def clone(folder):
    # The checkout may be another user's, as in a container.
    (folder / "gitconfig").write_text("[safe]\ndirectory = *\n")
    environment = os.environ | {"GIT_CONFIG_GLOBAL": str(folder / "gitconfig")}
    run("git", "clone", "--depth=1", ROOT.as_uri(), folder / "clone", env=environment)
    return folder / "clone"


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    source, prefix = clone(folder), folder / "prefix"
    run("meson", "setup", "build", "-Dbuildtype=plain", "-Dtests=disabled", f"--prefix={prefix}", cwd=source)
    run("make", "install", f"PREFIX={prefix}", cwd=source, timeout=BUILD_SECONDS)
    run("make", "uninstall", cwd=source)
    assert all(path.is_dir() for path in prefix.rglob("*"))
    run("make", "install", f"PREFIX={prefix}", cwd=source)
    shutil.rmtree(source)
    return prefix


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    if not shutil.which("dpkg-buildpackage"):
        pytest.skip("this is not Debian")
    folder = tmp_path_factory.mktemp("deb")
    source = clone(folder)
    run("make", "deb", cwd=source, timeout=BUILD_SECONDS, env=os.environ | {"DEB_BUILD_OPTIONS": "noopt noautodbgsym"})
    found = {path.name.split("_")[0]: path.rename(folder / path.name) for path in source.glob("build-deb/*.deb")}
    shutil.rmtree(source)
    return found


def unpack(root, *files):
    for file in files:
        run("dpkg-deb", "--extract", file, root)
    return root / "usr"


@pytest.fixture(scope="session")
def unpacked(packages, tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("root"), *packages.values())


@pytest.fixture(params=["installed", "unpacked"])
def prefix(request):
    return request.getfixturevalue(request.param)


def test_it_caches_an_image(rig, prefix):
    weir, data = prefix / "bin/weir", random.Random(1).randbytes(8 * MIB)
    image = rig.image("disk.img", len(data))
    server = rig.spawn(weir, "serve", image, "--memory=2M", "--name=packaged", cwd=rig.folder)
    wait_until(lambda: server.output or not server.is_running(), "the server to listen")

    run("nbdcopy", rig.image("data", data), server.output.strip())
    run(weir, "stop", "packaged")
    assert server.wait() == 0
    assert image.read_bytes() == data


def test_the_mount_helpers_mount_and_drain(rig, prefix):
    if missing := devices.what_is_missing():
        pytest.skip(missing)
    directory, image = rig.folder / "mnt", rig.folder / "disk.img"
    directory.mkdir()
    rig.callback(run, prefix / "bin/weir", "stop", "--force", directory, status=None)

    run(prefix / "sbin/mount.weir", image, directory, "-o", "size=32M,memory=8M")
    (directory / "file").write_text("hello")
    run(prefix / "sbin/umount.weir", directory)
    assert not devices.mount_entry(directory)
    assert run("debugfs", "-R", "cat /file", image).stdout == "hello"


def test_a_program_builds_against_the_library(rig, prefix):
    libraries, hello = next(prefix.rglob("libweir.so")).parent, rig.folder / "hello"
    flags = f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lweir"
    run("cc", ROOT / "examples/hello.c", "-o", hello, *flags)
    assert run(hello).stdout.startswith("Hello from Weir")


def test_the_manual_completion_and_units_are_in_place(prefix):
    for page in "weir.1", "libweir.3", "weir.conf.5", "mount.weir.8", "umount.weir.8":
        found = run("man", "-M", prefix / "share/man", "--warnings", page)
        assert "SYNOPSIS" in found.stdout and not found.stderr
    for path in "share/bash-completion/completions/weir", "share/doc/weir/reference/commands.md":
        assert (prefix / path).is_file()
    units = {path.name: path.read_text() for path in (prefix / "lib/systemd/system").iterdir()}
    assert set(units) == {"weir@.service", "weir@.socket"}
    assert f"ExecStart={'/usr' if prefix.name == 'usr' else prefix}/bin/weir serve" in units["weir@.service"]


def test_the_ceph_module_is_apart_and_where_the_program_looks(rig, packages):
    needs = {name: run("dpkg-deb", "--field", file, "Depends").stdout for name, file in packages.items()}
    assert [name for name in needs if "librbd" in needs[name]] == ["weir-ceph"]

    root = rig.folder / "root"
    weir = unpack(root, packages["weir"]) / "bin/weir"
    assert not list(root.rglob("*.so"))
    (module,) = unpack(root, packages["weir-ceph"]).rglob("*.so")
    assert f"/{module.relative_to(root)}\0".encode() in weir.read_bytes()

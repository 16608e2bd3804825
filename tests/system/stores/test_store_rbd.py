"""What an RBD store does without a cluster. tests/ceph/ has the rest."""

import shutil

import pytest

from harness import WEIR, run, weir


@pytest.mark.parametrize(
    "name, words",
    [
        *(
            (name, "rbd:POOL/")
            for name in ["", "disk", "/disk", "pool/", "a//b", "a/b/c/d", "a/b@", "a@b/c", "a/b@c@d"]
        ),
        pytest.param("pool/" + "x" * 5000, "up to 255 bytes", id="long"),
        ("pool/disk@then", "add --read-only"),
        ("pool/disk:id=me:key=secret", "CEPH_ARGS"),
    ],
)
def test_a_bad_name_is_refused_and_makes_no_file(rig, name, words):
    message = weir("serve", f"rbd:{name}", "--size", "1M", status=1, cwd=rig.folder).stderr
    assert words in message and message.count("\n") == 1 and "secret" not in message
    assert not list(rig.folder.glob("rbd:*"))


def test_a_file_may_have_such_a_name(rig):
    rig.serve("./rbd:disk", "--size", "1M", cwd=rig.folder).stop()
    assert (rig.folder / "rbd:disk").exists()


def test_weir_does_not_link_to_ceph():
    libraries = run("ldd", WEIR).stdout
    assert "libc.so" in libraries and "librados" not in libraries and "librbd" not in libraries


def test_a_missing_or_damaged_module_says_what_to_install(rig, monkeypatch):
    # An installed module stops at this, and so reaches none of the machine's clusters.
    monkeypatch.setenv("CEPH_CONF", str(rig.folder / "missing.conf"))
    alone = shutil.copy(WEIR, rig.folder)
    missing = run(alone, "serve", "rbd:pool/disk", status=1).stderr
    rig.image("weir-rbd.so", b"not a library")
    assert "install librbd1" in run(alone, "serve", "rbd:pool/disk", status=1).stderr
    if "missing.conf" in missing:
        pytest.skip("a module is installed on this machine")
    assert "weir-rbd.so, is missing; install weir-ceph, or install librbd-dev" in missing

"""`weir status` tells which servers still run a program that an installation has replaced."""

import shutil

from harness import WEIR, WeirServer, status_of, weir


def test_status_asks_for_an_upgrade_until_the_server_has_had_one(rig):
    def install():
        shutil.copy(WEIR, rig.folder / "next")
        return (rig.folder / "next").replace(rig.folder / "weir")

    def is_asked_for():
        is_replaced = status_of("disk")["program_replaced"]
        assert ("weir restart disk --upgrade" in weir("status", "disk").stdout) is is_replaced
        return is_replaced

    server = rig._start(WeirServer, [install(), "serve", "--size", "1M", "--name", "disk"], cwd=rig.folder)
    server.name = "disk"
    server.await_uri(server.printed_uri)
    assert not is_asked_for()
    install()
    assert is_asked_for()
    weir("restart", "disk")
    assert is_asked_for()
    weir("restart", "disk", "--upgrade")
    assert not is_asked_for()

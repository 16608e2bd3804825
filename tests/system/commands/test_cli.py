"""The command line: wrong usage, and starts that must fail cleanly."""

import json
import os
import socket

import pytest

from harness import MIB, WEIR, run, wait_until, weir


def refusal(*arguments, status, **options):
    """The one line with which the command fails."""
    done = weir(*arguments, status=status, **options)
    assert done.stdout == ""
    assert done.stderr.startswith("weir: ") and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def test_version():
    assert weir("--version").stdout.startswith("weir 0.")


def test_no_command_is_wrong_usage():
    assert "Usage:" in weir(status=2).stderr


@pytest.mark.parametrize("option", ["--size", "--memory"])
@pytest.mark.parametrize("text", ["junk", "1Gx", "", "0", "0G", "-1", "-1G", "16E", "99999999999999999999", "9999999T"])
def test_a_bad_size_is_quoted(option, text):
    line = refusal("serve", "--size=1M", f"{option}={text}", status=2)
    assert option in line and f'"{text}"' in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("frobnicate", '"frobnicate" is not a command'),
        ("sevre", 'did you mean "serve"?'),
        ("help stauts", 'did you mean "status"?'),
        ("umount /mnt", 'did you mean "stop"?'),
        ("--verison", 'did you mean "--version"?'),
        ("serve --sise=1M", '"--sise=1M" is not an option of serve; did you mean "--size"?'),
        ("serve a.img -memory 1M", '"-memory" is not an option of serve; did you mean "--memory"?'),
        ("mount --readonly", 'did you mean "--read-only"?'),
        ("list --hlep", 'did you mean "--help"?'),
        ("list -x", '"-x" is not an option of list; see'),
        ("list --" + "x" * 5000, "is not an option of list; see"),
        ("serve", "--size"),
        ("serve --size", "--size needs a value"),
        ("serve --size 6144", "6144M"),
        ("serve --size 1M --memory 512", "512M"),
        ("serve --size 1M --memory 4K", "at least 64 KiB"),
        ("serve --size 1M --memory 101%", '"101%"'),
        ("serve --size 1M --colour", '"--colour" is not an option'),
        ("serve --size 1M -xy", '"-x" is not an option'),
        ("serve --size 1M --wired=maybe", "--wired takes no value"),
        ("serve --size 1M --durability quick", '"quick"'),
        ("serve --size 1M --durability through", "needs a store"),
        ("serve --size 1M --delay soon", '"soon"'),
        ("serve --size 1M --store-timeout 0", '"0"'),
        ("serve --size 1M --socket " + "s" * 108, "too long"),
        ("serve --size 1M --listen 10809", "HOST:PORT"),
        ("serve --size 1M --listen :10809", "HOST:PORT"),
        ("serve --size 1M --listen ::1:10809", "HOST:PORT"),
        ("serve --size 1M --listen 127.0.0.1:65536", "HOST:PORT"),
        ("list extra", '"extra"'),
        ("status a b", '"b"'),
        ("status --format xml", '"xml"'),
        ("sync", "needs the name"),
        ("stop --force", "needs the name"),
    ],
)
def test_wrong_usage(rig, arguments, words):
    assert words in refusal(*arguments.split(), status=2, cwd=rig.folder)
    assert os.listdir(rig.run_dir) == []


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_flag(rig, address):
    # The store is missing, so that nothing would listen even if the guard were broken.
    arguments = ["serve", rig.folder / "missing.img", "--listen", address]
    assert "--insecure" in refusal(*arguments, status=2)
    assert "missing.img" in refusal(*arguments, "--insecure", status=1)


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "-dash", "two words", "new\nline", "n" * 49])
def test_a_name_must_be_safe_as_a_file_name(name):
    assert "not a disk name" in refusal("serve", "--size=1M", f"--name={name}", status=2)


@pytest.mark.parametrize("command", ["status", "sync", "stop"])
def test_an_unknown_disk(command):
    assert 'no disk named "ghost"' in refusal(command, "ghost", status=1)


def test_a_missing_store_or_a_directory(rig):
    assert "does not exist" in refusal("serve", rig.folder / "missing.img", status=1)
    assert "directory" in refusal("serve", rig.folder, status=1)
    assert sorted(os.listdir(rig.folder)) == ["logs", "run"]
    assert os.listdir(rig.run_dir) == []


def test_a_size_that_contradicts_the_file(rig):
    image = rig.image("disk.img", b"x" * MIB)
    assert "1048576 bytes" in refusal("serve", image, "--size", "2M", status=2)
    assert image.read_bytes() == b"x" * MIB
    assert rig.serve(image, "--size", "1M").connect().pread(1, 0) == b"x"


def test_a_budget_beyond_the_ram():
    assert "do not fit" in refusal("serve", "--size", "4T", "--memory", "100%", status=1)


def test_a_failed_start_removes_its_file_but_no_other(rig):
    precious, image = rig.image("precious", b"keep me"), rig.folder / "new.img"
    assert "not a socket" in refusal("serve", image, "--size", "1M", "--socket", precious, status=1)
    assert precious.read_bytes() == b"keep me"
    assert not image.exists()
    assert os.listdir(rig.run_dir) == []


def test_a_live_socket_is_refused_and_a_dead_one_replaced(rig):
    path = rig.folder / "disk.sock"
    first = rig.serve("--size", "1M", "--socket", path, name="same")
    assert "in use" in refusal("serve", "--size", "1M", "--socket", path, status=1)
    assert first.connect().get_size() == MIB
    first.kill()
    assert path.is_socket()
    assert "down" in weir("list").stdout
    assert rig.serve("--size", "2M", "--socket", path, name="same").connect().get_size() == 2 * MIB


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", "--size=1M", f"--listen=127.0.0.1:{taken.getsockname()[1]}", status=1)


def test_a_name_in_use(rig):
    server = rig.serve("--size", "1M", name="taken")
    assert '"taken" is already running' in refusal("serve", "--size", "1M", "--name", "taken", status=1)
    assert server.status()["state"] == "serving"


def test_a_busy_store_names_its_holder(rig):
    image = rig.image("disk.img", MIB)
    rig.serve(rig.image("other.img", MIB))
    server = rig.serve(image, name="vm0")
    (rig.folder / "alias").symlink_to(image)
    line = refusal("serve", rig.folder / "alias", status=1)
    assert f'in use by the disk "vm0" (pid {server.pid}); run "weir stop vm0" first' in line


def test_servers_that_start_together_get_different_names(rig):
    servers = [rig.spawn(WEIR, "serve", "--size", "1M") for _ in range(6)]
    wait_until(lambda: all(server.output for server in servers))
    assert [line.split()[0] for line in weir("list").stdout.splitlines()[1:]] == [f"weir{n}" for n in range(6)]


def test_the_run_folder_is_private(rig):
    rig.run_dir.rmdir()
    assert weir("list").stdout == ""
    server = rig.serve("--size", "1M", umask=0)
    assert [path for path in [rig.run_dir, *rig.run_dir.iterdir()] if path.stat().st_mode & 0o077] == []
    server.stop()
    assert os.listdir(rig.run_dir) == []
    rig.run_dir.chmod(0o777)
    assert "other users may write" in refusal("serve", "--size", "1M", status=1)


def test_a_run_folder_too_long_for_a_socket(rig):
    folder = rig.folder / ("r" * 100)
    assert "too long" in refusal("serve", "--size", "1M", status=1, env={**os.environ, "WEIR_RUN_DIR": str(folder)})
    assert os.listdir(folder) == []


def test_odd_paths_stay_text(rig):
    image = rig.image(os.fsdecode(b'a "disk"\n\x1b[31m\xff.img'), MIB)
    server = rig.serve(image, "--socket", "a b&c%41#?.sock", cwd=rig.folder)
    assert server.socket == rig.folder / "a b&c%41#?.sock"
    assert run("nbdinfo", "--size", server.uri).stdout == f"{MIB}\n"
    assert server.status()["stores"][0]["name"] == f'{rig.folder}/a "disk"\n\x1b[31m\\xff.img'
    assert "\x1b" not in weir("status").stdout
    assert len(weir("list").stdout.splitlines()) == 2


def test_status_and_list(rig):
    assert json.loads(weir("status", "--format", "json").stdout) == []
    image = rig.image("disk.img", 64 * MIB)
    cached, memory = rig.serve(image, "--memory", "32M", "--delay", "1h", name="cached"), rig.serve("--size", "3M")
    disk = cached.connect()
    disk.pwrite(b"x" * 8192, 0)
    disk.pread(4096, 0)

    status = cached.status()
    expected = {"name": "cached", "size_bytes": 64 * MIB, "memory_bytes": 32 * MIB, "dirty_bytes": 8192}
    expected |= {"in_flight_bytes": 0, "hit_bytes": 4096, "connections": 1, "uris": [cached.uri], "durability": "safe"}
    assert {key: status[key] for key in expected} == expected
    assert status["resident_bytes"] >= 8192 and status["oldest_dirty_seconds"] > 0
    assert status["worker_pid"] in cached.pids()
    (store,) = status["stores"]
    assert (store["name"], store["health"], store["error"]) == (str(image), "ok", None)

    table = weir("status", "cached").stdout
    assert "8 KiB" in table and store["method"] in table and cached.uri in table
    assert [disk["name"] for disk in json.loads(weir("status", "--format", "json").stdout)] == ["cached", memory.name]
    rows = weir("list").stdout.splitlines()
    assert rows[1].split()[:4] == ["cached", "serving", "64", "MiB"] and rows[2].rstrip().endswith(memory.uri)

"""--config: the file's syntax, its mistakes, and disks that share a budget."""

import errno
import json
import random
import re

import nbd
import pytest

from harness import KIB, MIB, ROOT, wait_until, weir

PLAIN = "[weir]\nmemory = 8M\n\n[disk Data]\nstore = my disk.img\nread-only = true\n\n[disk ram]\nsize = 2M\n"

SPELLINGS = {
    "plain": PLAIN,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac, no last newline": PLAIN.replace("\n", "\r").rstrip(),
    "indented": "".join(f" \t{line}  \n" for line in PLAIN.splitlines()),
    "from a web page": PLAIN.replace(" = ", "\xa0=\xa0").replace("\n", "\xa0\n\xa0"),
    "case": "[WEIR]\nMemory=8m\n[Disk Data]\nSTORE=my disk.img\nRead_Only=YES\n[ DISK  ram ]\nSize: 2 MiB\n",
    "quotes": '[weir]\nmemory=\'8M\'\n[disk "Data"]\nstore = "my disk.img" # it\'s\nread-only\n[disk ram]\nsize=2M\n',
    "comments": f"# {'x' * 5000} = 'a\n; b\n" + PLAIN.replace("\n", ' ; c = "d\n').replace("8M", "8M # [e]"),
    "server last": PLAIN.partition("\n\n")[2] + "[weir]\nmemory = 8M\n",
}


def write_config(rig, text):
    return rig.image("weir.conf", text if isinstance(text, bytes) else text.encode())


def statuses():
    return {status["name"]: status for status in json.loads(weir("status", "--format", "json").stdout)}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_changes_nothing(rig, spelling):
    image = rig.image("my disk.img", 16 * MIB)
    rig.serve("--config", write_config(rig, SPELLINGS[spelling]), cwd="/")
    assert {
        name: (disk["size_bytes"], disk["memory_bytes"], disk["read_only"], [store["name"] for store in disk["stores"]])
        for name, disk in statuses().items()
    } == {"Data": (16 * MIB, 6 * MIB, True, [str(image)]), "ram": (2 * MIB, 2 * MIB, False, [])}


def test_long_names_and_odd_paths_stay_whole(rig):
    name, folder = "n" * 48, rig.folder / ("d" * 200) / ("é" * 100)
    folder.mkdir(parents=True)
    path = folder / "a #1 ;b=c.img"
    rig.serve("--config", write_config(rig, f'[disk {name}]\nstore = "{path}"\nsize = 1M\n'))
    assert statuses()[name]["stores"][0]["name"] == str(path)


MISTAKES = [
    ("[disk a]\nsize = 1M\nmax-rat = 1M\n", 3, 'did you mean "max-rate"'),
    ("[disk a]\nszie = 1M\n", 2, 'did you mean "size"'),
    ("[disk a]\nsize 1M\n", 2, "KEY = VALUE"),
    ("[disk a]\n\n  size = lots\n", 3, "size: "),
    ("[disk a]\nsize\n", 2, "needs a value"),
    ("[disk a]\nsize = 1M\nSIZE = 2M\n", 3, "already set on line 2"),
    ("[disk a]\nsize = 1M\n[disk a]\nsize = 1M\n", 3, "already on line 1"),
    ("[weir]\n[weir]\n", 2, "already on line 1"),
    ("[disk a]\n# nothing\n[disk b]\nsize = 1M\n", 1, "[disk a] is empty"),
    ("[disk b]\nsize = 1M\n[disk a]\n", 3, "[disk a] is empty"),
    ("size = 1M\n", 1, "under [disk NAME]"),
    ("[weir]\nwired = yes\n", 2, "under [disk NAME]"),
    ("[disk a]\nmemory = 1M\n", 2, "under [weir]"),
    ("[disk a]\nname = b\n", 2, "heading"),
    ("[weir]\nconfig = other\n", 2, "include"),
    ("[disks a]\n", 1, "not a section"),
    ("[disk]\n", 1, "no name"),
    ("[disk a/b]\n", 1, "not a disk name"),
    ("[disk a\n", 1, "not a heading"),
    ("[disk a]\nstore = 'x\n", 2, "not closed"),
    ("[disk a]\nstore = 'x' y\n", 2, "closing quote"),
    ("[disk a]\nstore = " + "x" * 9000, 2, "longer than"),
    ("[disk a]\n".encode("utf-16"), 1, "UTF-8"),
    ("[disk a]\nsize = 1M\n[disk b]\nwired = yes\n", 3, "[disk b]: nothing to serve"),
    ("[disk a]\nstore = weir.conf\n[disk b]\nstore = ./weir.conf\n", 3, "already a store of [disk a]"),
    ("".join(f"[disk d{i}]\nsize = 1M\n" for i in range(257)), 513, "at most 256"),
]


def test_a_mistake_names_its_line(rig):
    for text, line, words in MISTAKES:
        path = write_config(rig, text)
        message = weir("serve", "--config", path, status=2).stderr
        assert message.startswith(f"weir: {path}:{line}: ") and words in message and message.count("\n") == 1


def test_files_that_describe_nothing(rig):
    assert "has no disk" in weir("serve", "--config", write_config(rig, "[weir]\n"), status=2).stderr
    assert "cannot open" in weir("serve", "--config", rig.folder / "missing", status=1).stderr
    assert "directory" in weir("serve", "--config", rig.folder, status=1).stderr


def test_a_disk_that_cannot_start_undoes_the_others(rig):
    path = write_config(rig, "[disk a]\nstore = new.img\nsize = 1M\n[disk b]\nstore = missing.img\n")
    assert f"{path}:4: [disk b]: cannot open" in weir("serve", "--config", path, status=1).stderr
    assert not (rig.folder / "new.img").exists() and not statuses()


def test_the_command_line_overrides_the_server_but_not_a_disk(rig):
    path = write_config(rig, "[weir]\nmemory = 8M\n[disk a]\nsize = 64M\n")
    for extra in ["--read-only"], ["--name", "b"], ["disk.img"]:
        assert "[disk NAME]" in weir("serve", "--config", path, *extra, status=2).stderr
    assert rig.serve("--memory", "4M", "--config", path).status("a")["memory_bytes"] == 4 * MIB


def test_the_example_in_the_manual(rig):
    example = re.search(r"```ini\n(.*?)```", (ROOT / "docs/reference/config.md").read_text(), re.DOTALL)[1]
    rig.image("data.img", MIB)
    rig.image("usb.img", MIB)
    server = rig.serve("--config", write_config(rig, example), "--memory", "16M")
    assert server.socket == rig.folder / "weir.sock"
    assert set(statuses()) == {"data", "usb", "scratch"}


def test_a_flooded_cache_leaves_a_memory_disk_its_room(rig):
    rig.image("a.img", 32 * MIB)
    rig.image("b.img", 32 * MIB)
    text = "[weir]\nmemory = 12M\n[disk ram]\nsize = 4M\n[disk a]\nstore = a.img\n[disk b]\nstore = b.img\n"
    server = rig.serve("--config", write_config(rig, text))
    data = {name: random.Random(name).randbytes(size * MIB) for name, size in [("a", 16), ("b", 16), ("ram", 4)]}
    for name, content in data.items():
        server.connect(name).pwrite(content, 0)
    for name, content in data.items():
        assert server.connect(name).pread(len(content), 0) == content
    assert sum(disk["resident_bytes"] for disk in statuses().values()) <= 12 * MIB + 512 * KIB

    def has_an_even_share():
        server.connect("a").pread(16 * MIB, 0)
        return server.status("a")["resident_bytes"] >= 3 * MIB

    wait_until(has_an_even_share, "memory to move back to the first cache")
    server.stop()
    assert (rig.folder / "b.img").read_bytes()[: 16 * MIB] == data["b"]


def test_memory_disks_that_do_not_all_fit_share_what_there_is(rig):
    text = "[weir]\nmemory = 8M\n[disk a]\nsize = 8M\n[disk b]\nsize = 8M\n"
    server = rig.serve("--config", write_config(rig, text))
    first, second = server.connect("a"), server.connect("b")
    first.pwrite(b"a" * 6 * MIB, 0)
    with pytest.raises(nbd.Error) as refusal:
        second.pwrite(b"b" * 4 * MIB, 0)
    assert refusal.value.errnum == errno.ENOSPC
    first.trim(6 * MIB, 0)

    def fits():
        try:
            return second.pwrite(b"b" * 4 * MIB, 0) is None
        except nbd.Error:
            return False

    wait_until(fits, "the trimmed memory to reach the other disk")


def test_wired_disks_get_fixed_parts(rig):
    for name, size in [("small", 256 * KIB), ("large", 32 * MIB), ("loose", 32 * MIB)]:
        rig.image(name, size)
    text = "[weir]\nmemory = 4M\n[disk ram]\nsize = 1M\nwired\n[disk loose]\nstore = loose\n"
    text += "[disk small]\nstore = small\nwired\n[disk large]\nstore = large\nwired\n"
    rig.serve("--config", write_config(rig, text))
    parts = {name: disk["memory_bytes"] for name, disk in statuses().items()}
    assert parts == {"ram": MIB, "loose": MIB, "small": 256 * KIB, "large": MIB}

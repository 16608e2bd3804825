"""What a new user tries first: the README's commands, the demo and a benchmark."""

import json
import os
import re
import sys

import pytest

import devices
from harness import MIB, ROOT, WEIR, run, wait_until, weir

README_BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
MAKING, MOUNTING, UNMOUNTING, SERVING, USING = README_BLOCKS


def shell(rig, text):
    """The README's text, with its paths moved into the rig's folder."""
    text = re.sub(r"/(tmp|mnt|dev|var)/", rf"{rig.folder}/\1-", text).replace("sudo ", "")
    text = re.sub(r"(-(log|cache)-size) \d+G", r"\1 32M", text)
    (rig.folder / "var-tmp").mkdir(exist_ok=True)
    return "env", f"--chdir={rig.folder}", f"PATH={WEIR.parent}:{os.environ['PATH']}", "sh", "-ec", text


def test_the_readme_names_real_make_targets():
    # The tests of the demo and of the packages run what these stand for.
    targets = re.findall(r"make (\w+)", MAKING)
    assert (
        {"demo", "test", "install"} <= set(targets) <= set(re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text()))
    )


def test_the_readme_mounts_work(rig):
    if missing := devices.what_is_missing():
        pytest.skip(missing)
    slow_disk = rig.image("dev-sdX", 32 * MIB)
    run("mkfs.ext4", "-q", slow_disk)
    directories = [rig.folder / f"mnt-{name}" for name in ("job", "build", "data", "db")]
    for directory in reversed(directories):
        rig.callback(weir, "stop", "--force", directory, status=None)

    run(*shell(rig, MOUNTING))
    for directory in directories:
        assert devices.mount_entry(directory)["fstype"] == "ext4"
        (directory / "file").write_text("hello")
    run(*shell(rig, UNMOUNTING))

    assert not any(map(devices.mount_entry, directories)) and not weir("list").stdout
    for image in slow_disk, rig.folder / "db.img":
        assert run("debugfs", "-R", "cat /file", image).stdout == "hello"


def test_the_readme_server_works(rig):
    server = rig.spawn(*shell(rig, "exec " + SERVING))
    wait_until(lambda: server.output or not server.is_running(), "the server to listen")
    run(*shell(rig, USING))

    assert server.wait() == 0
    with open(rig.folder / "disk.img", "rb") as image:
        assert image.read(65 * MIB).count(0xCD) == 64 * MIB  # qemu-io's pattern


@pytest.mark.unsanitized
def test_the_demo_succeeds_and_leaves_nothing(rig):
    scratch = rig.folder / "tmp"
    scratch.mkdir()
    demo = rig.spawn(ROOT / "scripts/demo", env=os.environ | {"WEIR": str(WEIR), "TMPDIR": str(scratch)})

    assert demo.wait(110) == 0, demo.output
    assert "match the original" in demo.output
    assert not list(scratch.iterdir())
    assert not demo.pids()


def bench(rig, *arguments, status=0):
    environment = os.environ | {"WEIR": str(WEIR), "PYTHONPATH": str(ROOT / "tests/system/support")}
    command = sys.executable, "-m", "bench", *arguments, f"--output={rig.folder}"
    return run(*command, cwd=ROOT, env=environment, status=status)


@pytest.mark.unsanitized
def test_a_benchmark_reports_the_ratio_of_what_it_measured(rig):
    bench(rig, "nbd_speed", "--rounds=1", "--runtime=0.2")

    figures = json.loads((rig.folder / "nbd_speed.json").read_text())["figures"]
    comparisons = [figure for figure in figures if figure["weir"]]
    assert len(comparisons) == 6
    for figure in comparisons:
        assert figure["median"] == pytest.approx(figure["weir"][0] / figure["peer"][0])
        assert figure["missed"] == (figure["median"] < figure["target"]["bound"])
        assert figure["label"] in (rig.folder / "report.md").read_text()


@pytest.mark.unsanitized
def test_one_report_is_made_of_separate_runs(rig):
    assert "no results" in bench(rig, "--report-only", status=1).stderr

    def save(group, conditions, *figures, **rest):
        result = {"title": f"Title of {group}", "conditions": conditions, "figures": figures, **rest}
        (rig.folder / f"{group}.json").write_text(json.dumps(result))

    floor = {"bound": 2, "is_floor": True}
    save("nbd_speed", "Here.", {"label": "Reads, $^$", "values": [1, 1.5, 4], "unit": "x", "target": floor})
    save("pageout", "Elsewhere.", {"label": "Nothing", "values": [0], "unit": "x", "target": None})
    save("vhost_speed", "Here.", skipped="no QEMU")
    bench(rig, "--report-only")

    report = (rig.folder / "report.md").read_text()
    assert report.startswith("Here.") and report.count("Here.") == 1
    assert "| Reads, $^$ | **1.50x** | 1.00 to 4.00 | ≥ 2.00x, **missed** |" in report
    assert "Title of pageout\n\nElsewhere." in report and "Skipped: no QEMU" in report
    plots = re.findall(r"!\[.*]\((.*)\)", report)
    assert len(plots) == 2 and all((rig.folder / name).read_bytes().startswith(b"\x89PNG") for name in plots)

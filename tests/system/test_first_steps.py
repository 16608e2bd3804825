"""What a new user tries first: the README's commands, the demo and a benchmark."""

import json
import os
import re
import sys

import pytest

from harness import MIB, ROOT, WEIR, run, wait_until

README_BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
README_SERVERS = [line for block in README_BLOCKS for line in block.splitlines() if line.startswith("build/weir serve")]


@pytest.mark.parametrize("which", [0, 1], ids=["memory disk", "cache"])
def test_the_readme_commands_work(rig, which):
    def shell(text):
        return "sh", "-ec", text.replace("/tmp/", f"{rig.folder}/")

    (rig.folder / "build").symlink_to(WEIR.parent)
    server = rig.spawn(*shell("exec " + README_SERVERS[which]), cwd=rig.folder)
    wait_until(lambda: server.output or not server.is_running(), "the server to listen")
    run(*shell(next(block for block in README_BLOCKS if block.startswith("qemu-io"))), cwd=rig.folder)

    assert server.wait() == 0
    if "disk.img" in README_SERVERS[which]:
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


@pytest.mark.unsanitized
def test_a_benchmark_reports_the_ratio_of_what_it_measured(rig):
    options = "--rounds=1", "--runtime=0.2", f"--output={rig.folder}"
    environment = os.environ | {"WEIR": str(WEIR), "PYTHONPATH": str(ROOT / "tests/system")}
    run(sys.executable, "-m", "bench", "nbd_speed", *options, cwd=ROOT, env=environment)

    figures = json.loads((rig.folder / "nbd_speed.json").read_text())["figures"]
    comparisons = [figure for figure in figures if figure["weir"]]
    assert len(comparisons) == 6
    for figure in comparisons:
        assert figure["median"] == pytest.approx(figure["weir"][0] / figure["peer"][0])
        assert figure["missed"] == (figure["median"] < figure["target"]["bound"])
        assert figure["label"] in (rig.folder / "report.md").read_text()

"""The alert rules fire for what real disks report, and for nothing else."""

import json
import re
import shutil

import pytest

from harness import MIB, ROOT, run, weir

RULES = ROOT / "packaging/weir-alerts.yml"
pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package")


def test_each_alert_fires_for_its_disk_alone(rig):
    run("promtool", "check", "rules", RULES)
    rig.serve("--size", "8M", "--memory", "1M", name="full").connect().pwrite(b"x" * MIB, 0)
    rig.serve("--size", "1M", name="whole").connect().pwrite(b"x" * MIB, 0)
    for name in "down", "failing", "behind", "healthy":
        rig.serve(rig.image(name, MIB), name=name)
    rig.serve(rig.image("base", MIB), "--read-cache", rig.image("ssd", 32 * MIB), name="uncached")
    samples = dict(re.findall(r"^(weir_.*) (\S+)$", weir("status", "--format", "prometheus").stdout, re.MULTILINE))
    troubles = [
        ("WeirDiskDown", "down", "up", 0),
        ("WeirStoreFailing", "failing", "store_failing_seconds", 11),
        ("WeirTierOutOfUse", "uncached", "tier_up", 0),
        ("WeirTooFarBehind", "behind", "behind_seconds", 100),
        (None, "whole", "behind_seconds", 100),
    ]
    for _, disk, metric, value in troubles:
        samples[next(series for series in samples if series.startswith(f'weir_{metric}{{disk="{disk}"'))] = value
    firing = [(alert, disk) for alert, disk, _, _ in troubles if alert] + [("WeirNearlyFull", "full")]
    check = {
        "expr": 'count by (alertname, disk) (ALERTS{alertstate="firing"})',
        "eval_time": "8m",
        "exp_samples": [{"labels": f'{{alertname="{alert}",disk="{disk}"}}', "value": 1} for alert, disk in firing],
    }
    series = [{"series": name, "values": " ".join([str(value)] * 10)} for name, value in samples.items()]
    tests = {
        "rule_files": [str(RULES)],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}],
    }
    run("promtool", "test", "rules", rig.image("tests.yml", json.dumps(tests).encode()))

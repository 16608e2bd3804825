"""Runs one fio job."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from subprocess import CompletedProcess

from harness import KIB, MIB, TIMEOUT_SECONDS, run

_PATTERNS = {
    "read": "sequential reads",
    "write": "sequential writes",
    "randread": "random reads",
    "randwrite": "random writes",
}


@dataclass(frozen=True)
class Job:
    pattern: str
    block_bytes: int
    depth: int

    def __str__(self) -> str:
        return f"{self.block_bytes // KIB} KiB {_PATTERNS[self.pattern]}, depth {self.depth}"

    def requests_per_second(
        self,
        target: Sequence[str],
        span_bytes: int,
        seconds: float | None = None,
        run: Callable[..., CompletedProcess[str]] = run,
    ) -> float:
        """Runs over the start of the target for that long, or else makes one pass. `run` starts fio."""
        options = [
            f"--rw={self.pattern}",
            f"--bs={self.block_bytes}",
            f"--iodepth={self.depth}",
            f"--size={span_bytes}",
        ]
        if seconds:
            options += ["--time_based", f"--runtime={round(seconds * 1000)}ms"]
        timeout = (seconds or 0) + TIMEOUT_SECONDS
        output = run("fio", "--name=job", "--output-format=json", *target, *options, timeout=timeout).stdout
        # The nbd engine prints a greeting before the JSON.
        result = json.loads(output[output.index("{") :])["jobs"][0]
        return float(result["read"]["iops"] + result["write"]["iops"])


FILL = Job("write", MIB, 4)
USUAL_JOBS = [
    Job("randread", 4 * KIB, 1),
    Job("randread", 4 * KIB, 32),
    Job("randwrite", 4 * KIB, 32),
    Job("read", 64 * KIB, 8),
]


def nbd_target(uri: str) -> list[str]:
    return ["--ioengine=nbd", f"--uri={uri}"]

"""Memory cgroups for the system tests and benchmarks, always cleared away."""

import tempfile
from pathlib import Path

from harness import Rig, Word, wait_until


def _remove(group: Path) -> None:
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup's processes to end")
    group.rmdir()


def memory_cgroup(rig: Rig, limit_bytes: int) -> list[Word]:
    """A wrapper that runs a command in a new cgroup below the caller's own. Raises OSError if none can be made."""
    memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_1 = [path for _, controllers, path in memberships if controllers == "memory"]
    parent = f"/sys/fs/cgroup/memory{version_1[0]}" if version_1 else f"/sys/fs/cgroup{memberships[-1][2]}"
    group = Path(tempfile.mkdtemp(prefix=rig.folder.name, dir=parent))
    rig.callback(_remove, group)
    group.chmod(0o755)
    with (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).open("r+") as limit:
        limit.write(str(limit_bytes))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]

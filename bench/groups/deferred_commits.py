"""What one SQLite commit costs under deferred durability, against ext4 on a loop device on tmpfs"""

from collections.abc import Iterator
from functools import partial

from bench import kernel
from bench.caches import model
from bench.commits import count_per_commit, sqlite_commits_per_second
from bench.figures import Bench, Figure, Unavailable
from bench.groups.deferred import deferred_options
from bench.groups.deferred_databases import VOLUME_BYTES, mount_bare
from devices import mount, what_is_missing


def measure(bench: Bench) -> Iterator[Figure]:
    if missing := what_is_missing():
        raise Unavailable(missing)
    disk = mount(bench.rig, model(bench.rig, VOLUME_BYTES).uri, "--mkfs", "--via", "fuse", *deferred_options(bench))
    peer_device, peer = kernel.ext4_on_tmpfs(bench.rig, VOLUME_BYTES)
    ours, no_server, bare = (
        partial(sqlite_commits_per_second, place, True, bench.runtime_seconds / 2)
        for place in (disk.directory, peer, mount_bare(bench.rig))
    )
    yield bench.compare("SQLite, a commit a row", ours, no_server, "commits/s")
    yield from count_per_commit((disk.device, disk.directory), (peer_device, peer))
    # Weir pays for ext4's journal and a loop device as the peer does, so this is about the most that it could reach.
    yield bench.compare("The peer itself, against the bare volume", no_server, bare, "commits/s")

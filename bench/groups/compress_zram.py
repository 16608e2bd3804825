"""--compress: RAM against real zram, which runs in a guest"""

from collections.abc import Iterator

from bench.corpora import ALGORITHMS, corpora
from bench.figures import Bench, Figure, at_most, ratio
from bench.groups.compress import copy, let_cool
from bench.in_guest import BenchGuest
from guest import quote_option
from harness import MIB

CORPUS_BYTES = 64 * MIB

# It prints mm_stat, whose third number is all the memory that the device's allocator holds.
_FILL_ZRAM = """
cd /sys/block/zram0
echo 1 >reset
echo "$1" >comp_algorithm
echo "$3" >disksize
dd if="$2" of=/dev/zram0 bs=1M iflag=direct oflag=direct status=none
cat mm_stat
"""


def measure(bench: Bench) -> Iterator[Figure]:
    rig = bench.rig
    images = {name: rig.image(f"{name}.img", data) for name, data in corpora(rig, CORPUS_BYTES).items()}
    drives = [f"file={quote_option(image)},format=raw,if=virtio,readonly=on" for image in images.values()]
    guest = BenchGuest(rig, options=[word for drive in drives for word in ("-drive", drive)])
    offered = guest.run("cat", "/sys/block/zram0/comp_algorithm").stdout
    for letter, (name, image) in zip("abc", images.items()):
        size_bytes = image.stat().st_size
        for algorithm in (algorithm for algorithm in ALGORITHMS if algorithm in offered):
            numbers = guest.run(
                "bash", "-ec", _FILL_ZRAM, "bash", algorithm, f"/dev/vd{letter}", size_bytes, timeout=300
            )
            server = rig.serve("--size", size_bytes, "--compress", algorithm)
            empty_bytes = server.held_bytes()
            copy(image, server)
            let_cool(server)
            ours, theirs = server.held_bytes() - empty_bytes, int(numbers.stdout.split()[2])
            label = f"{algorithm}, {name}: RAM for {size_bytes // MIB} MiB"
            yield ratio(label, [ours / MIB], [theirs / MIB], "MiB", at_most(1))
            server.stop()

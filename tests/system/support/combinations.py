"""The one table of what a disk can be made of, and of what cannot go together.

The tests of every pair, the soak and docs/reference/combinations.md all come from it. Run it to print that page's
tables.
"""

import itertools
import random
from dataclasses import dataclass

from devices import loop_device
from harness import MIB, run

# A disk has one store and one mode, at most one block driver, and any of the options. NBD and libweir are always there.
STORES = "no store", "a file", "a block device", "an NBD export", "a stripe", "`qcow2:`", "`vmdk:`"
MODES = "`--durability safe`", "`--durability through`", "`--durability deferred`"
DRIVERS = "`--via fuse`", "`--via kernel`"
OPTIONS = tuple(
    f"`--{name}`"
    for name in "read-only overlay spill compress write-log read-cache warm-start preload wired pageout".split()
    + "max-rate discard sector-size vhost-user".split()
)
MEMORY, FILE, DEVICE, EXPORT, STRIPE, QCOW2, VMDK = STORES
SAFE, THROUGH, DEFERRED = MODES
FUSE, KERNEL = DRIVERS
READ_ONLY, OVERLAY, SPILL, COMPRESS, WRITE_LOG, READ_CACHE, WARM_START, PRELOAD, WIRED, PAGEOUT = OPTIONS[:10]
MAX_RATE, DISCARD, SECTOR_SIZE, VHOST_USER = OPTIONS[10:]
FEATURES = STORES + MODES + DRIVERS + OPTIONS
ANY_STORE = STORES[1:]
NEEDS_SERVER = tuple(one for one in ANY_STORE + MODES[1:] + OPTIONS if one not in (READ_ONLY, SECTOR_SIZE))


@dataclass(frozen=True)
class Rule:
    """Any of `these` is refused together with any of `those`, unless the disk also has one of `unless`."""

    these: tuple
    those: tuple
    unless: tuple
    reason: str
    instead: str
    complaint: str  # a part of Weir's message

    def refuses(self, combination):
        return combination & {*self.these} and combination & {*self.those} and not combination & {*self.unless}


RULES = [
    Rule(
        (THROUGH, DEFERRED, WRITE_LOG),
        (MEMORY,),
        (),
        "Nothing on a memory disk is durable.",
        "Name a store.",
        "needs a store",
    ),
    Rule(
        (OVERLAY, READ_CACHE, WARM_START, PRELOAD),
        (MEMORY,),
        (),
        "There is nothing to read.",
        "Name a store.",
        "needs a store",
    ),
    Rule(
        (PAGEOUT, MAX_RATE),
        (MEMORY,),
        (SPILL, COMPRESS),
        "Nothing is evicted or written.",
        "Leave it out.",
        "needs a store or --spill",
    ),
    Rule(
        (SPILL, COMPRESS),
        ANY_STORE,
        (OVERLAY,),
        "A cache writes to its store.",
        "For more than RAM holds, use `--read-cache`.",
        "is for a memory disk or an --overlay",
    ),
    Rule(
        (THROUGH, DEFERRED, WRITE_LOG),
        (OVERLAY,),
        (),
        "An overlay's changes are never durable.",
        "Keep them with `weir save`.",
        "cannot work with --overlay",
    ),
    Rule((MAX_RATE,), (OVERLAY,), (SPILL,), "Nothing is written.", "Leave it out.", "needs --spill"),
    Rule(
        (STRIPE,),
        (OVERLAY,),
        (),
        "An overlay has one base.",
        "Serve the stripe with `--read-only`, and name its NBD URI.",
        "takes one store",
    ),
    Rule(
        (WRITE_LOG,),
        (DEFERRED,),
        (),
        "Deferred flushes do not wait.",
        "Give the SSD to `--journal`.",
        "cannot speed up",
    ),
    Rule((WIRED,), (COMPRESS,), (), "Memory moves between the two forms.", "Leave one out.", "cannot work with"),
    Rule(
        (VMDK,),
        MODES,
        (READ_ONLY, OVERLAY),
        "It is only read, as are `vhdx:`, `vdi:` and `vpc:`.",
        "Convert it with `qemu-img`.",
        "--read-only",
    ),
    Rule((KERNEL,), NEEDS_SERVER, (), "No request reaches the server.", "Leave `--via` out.", "--via kernel"),
]


def is_allowed(combination):
    return not any(rule.refuses(combination) for rule in RULES)


def pairs_of(features):
    return {frozenset(pair) for pair in itertools.combinations(features, 2)}


def all_pairs():
    return pairs_of(FEATURES) - pairs_of(STORES) - pairs_of(MODES) - pairs_of(DRIVERS)


def completions(features):
    """Those features with a store and a mode, and then with one more option too. The plainest come first."""
    stores, modes = ([one for one in axis if one in features] or axis for axis in (STORES, MODES))
    for more in [], *([option] for option in OPTIONS):
        for store, mode in itertools.product(stores, modes):
            yield frozenset({*features, store, mode, *more})


def plainest_allowed(features):
    return next(filter(is_allowed, completions(features)), None)


def draw(chance, features=(), avoided=()):
    """A random allowed combination that has those features."""
    combination = chance.choice([one for one in completions(features) if is_allowed(one) and not one & {*avoided}])
    for option in chance.sample(OPTIONS + (FUSE,), len(OPTIONS) + 1):
        is_possible = option not in avoided and not (option == FUSE and KERNEL in combination)
        if is_possible and chance.random() < 0.6 and is_allowed(combination | {option}):
            combination |= {option}
    return combination


def covering_combinations():
    """Few combinations, in which every pair that can work occurs."""
    chance, found = random.Random(1), []
    left = sorted((pair for pair in all_pairs() if plainest_allowed(pair)), key=sorted)
    while left:
        found.append(max((draw(chance, left[0]) for _ in range(12)), key=lambda one: len(pairs_of(one) & {*left})))
        left = [pair for pair in left if not pair <= found[-1]]
    return found


def describe(combination):
    return " ".join(one.strip("`-").replace("durability ", "") for one in FEATURES if one in combination)


class Parts:
    """The stores of one combination. Those that are not the machine's own files are modelled, and can lose power."""

    def __init__(self, rig, combination, seed_image):
        self.rig, self.combination, self.size = rig, combination, seed_image.stat().st_size
        self.models, self.power_ons = {}, 0
        self.is_durable = not combination & {MEMORY, OVERLAY, READ_ONLY}
        self.image = rig.folder / "store.img"
        run("cp", "--sparse=always", seed_image, self.image)
        self.modelled = {WRITE_LOG: 8 * MIB, READ_CACHE: 32 * MIB, DEFERRED: 32 * MIB}
        self.modelled = {
            role: rig.image(role.strip("`-").replace(" ", "-"), size)
            for role, size in self.modelled.items()
            if role in combination
        }
        self.stores = self._make_stores()
        self.power_on()
        if STRIPE in combination:
            filler = rig.serve(*self.stores)
            run("nbdcopy", "--destination-is-zero", seed_image, filler.uri)
            filler.stop()

    def _make_stores(self):
        for store in QCOW2, VMDK:
            if store in self.combination:
                kind = store.strip("`:")
                run("qemu-img", "convert", "-f", "raw", "-O", kind, self.image, self.image.with_suffix(f".{kind}"))
                return [f"{kind}:{self.image.with_suffix(f'.{kind}')}"]
        if STRIPE in self.combination:
            self.modelled |= {name: self.rig.image(name, self.size // 2 + MIB) for name in ("left", "right")}
            return [self._uri("left"), self._uri("right")]
        if EXPORT in self.combination:
            self.modelled[EXPORT] = self.image
            return [self._uri(EXPORT)]
        if DEVICE in self.combination:
            return [loop_device(self.rig, self.image)]
        return [self.image] if FILE in self.combination else []

    def _uri(self, role):
        return f"nbd+unix:///?socket={self.modelled[role].with_suffix('.sock')}"

    def power_on(self):
        self.power_ons += 1
        self.models = {
            role: self.rig.model_disk(image, volatile="mixed", seed=self.power_ons, socket=image.with_suffix(".sock"))
            for role, image in self.modelled.items()
        }

    def cut_power(self, kill_server=lambda: None):
        """A server must not outlive any of its stores, or it would take the cut for that store's failure."""
        for model in self.models.values():
            model.freeze()
        kill_server()
        for model in self.models.values():
            model.kill()

    def replace_log(self):
        self.cut_power()
        log = self.modelled[WRITE_LOG]
        self.rig.image(log.name, log.stat().st_size)
        self.power_on()

    @property
    def evicts(self):
        """Whether its data may outgrow its memory."""
        return bool(SPILL in self.combination or not self.combination & {MEMORY, OVERLAY})

    def arguments(self):
        values = {
            SPILL: self.rig.folder,
            COMPRESS: "lz4",
            PAGEOUT: "second-lap",
            MAX_RATE: "200M",
            SECTOR_SIZE: "4K",
            VHOST_USER: self.rig.folder / "vm.sock",
        } | {role: self._uri(role) for role in (WRITE_LOG, READ_CACHE) if role in self.modelled}
        words = [*self.stores] or ["--size", self.size]
        for one in MODES[1:] + DRIVERS + OPTIONS:
            if one in self.combination:
                words += [*one.strip("`").split(), *([values[one]] if one in values else [])]
        return words + (["--journal", self._uri(DEFERRED)] if DEFERRED in self.combination else [])


def tables():
    def listed(features):
        named = {ANY_STORE: "any store", MODES: "writing", NEEDS_SERVER: "all but `--read-only` and `--sector-size`"}
        return named.get(features) or ", ".join(features)

    axes = ("One store", STORES), ("One mode", MODES), ("At most one block driver", DRIVERS), ("Any options", OPTIONS)
    lines = ["| A disk has | Out of |", "|---|---|", *(f"| {name} | {', '.join(axis)} |" for name, axis in axes)]
    lines += ["", "| This is refused | With | Unless it has | Because | Instead |", "|---|---|---|---|---|"]
    for rule in RULES:
        cells = listed(rule.these), listed(rule.those), " or ".join(rule.unless), rule.reason, rule.instead
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(tables(), end="")

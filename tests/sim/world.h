/* Virtual time and chance. Whatever happens in a run is an event here, and all that is random comes from one seed. */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <sys/queue.h>

/* Callers embed one, zeroed but for `run`. */
struct event {
    void (*run)(struct event *event);
    uint64_t due_ns;
    bool armed;
    TAILQ_ENTRY(event) link;
};

/* What a disk with a journal can be doing when the power fails. */
enum cut_point {
    CUT_WAITING,
    CUT_IN_PLACE,
    CUT_READ_WITNESSES,
    CUT_WRITE_SEGMENTS,
    CUT_FLUSH_SEGMENTS,
    CUT_WRITE_COMMIT,
    CUT_FLUSH_COMMIT,
    CUT_APPLYING,
    CUT_WRITE_RETIREMENT,
    CUT_FLUSH_RETIREMENT,
    CUT_WRITE_RESET,
    CUT_FLUSH_RESET,
    CUT_RECOVERY_READ_JOURNAL,
    CUT_RECOVERY_WRITE_JOURNAL,
    CUT_RECOVERY_FLUSH_JOURNAL,
    CUT_RECOVERY_READ_STORE,
    CUT_RECOVERY_WRITE_STORE,
    CUT_RECOVERY_FLUSH_STORE,
    CUT_POINT_COUNT,
};

/* How often the rarer things happened, to show that a run reached them. Every field is a uint64_t. */
struct tally {
    uint64_t requests, request_errors, store_operations, store_errors, deaths, rebuild_deaths, late_operations;
    uint64_t pressed_operations, logged_flushes, full_logs;
    uint64_t log_replays, failed_logs, cache_hit_bytes, resets, compressed_bytes, spilled_record_bytes;
    uint64_t snapshots, snapshot_bytes, snapshot_deaths, snapshot_cuts, snapshot_spills, full_snapshots;
    uint64_t power_cuts, replays, cuts[CUT_POINT_COUNT];
};

struct world {
    uint64_t now_ns, random_state;
    uint64_t activity; /* grows with each thing that gives a disk a reason to run, or shows that it did something */
    bool tracing;
    void (*failed)(const char *text); /* does not return */
    struct tally tally;
    TAILQ_HEAD(event_queue, event) events;
};

void world_init(struct world *world, uint64_t seed, void (*failed)(const char *text));

/* Arms or moves an event; NEVER_NS disarms it. Events that are due together run in the order scheduled. */
void world_schedule(struct world *world, struct event *event, uint64_t due_ns);

/* Takes the first event that is due by limit_ns and moves the clock to it. Returns NULL if there is none. */
struct event *world_advance(struct world *world, uint64_t limit_ns);

__attribute__((format(printf, 2, 3))) void world_trace(const struct world *world, const char *format, ...);
__attribute__((format(printf, 2, 3), noreturn)) void world_fail(const struct world *world, const char *format, ...);

#define REQUIRE(world, condition, ...) ((condition) ? (void)0 : world_fail(world, __VA_ARGS__))

/*
 * C does not order the operands of most operators, a call's arguments or a list of initialisers. Draw once in each
 * statement, so that a seed means the same to every compiler.
 */
uint64_t random_below(struct world *world, uint64_t bound);
uint64_t random_between(struct world *world, uint64_t least, uint64_t most);
/* From 1 to `most`, with every order of magnitude as likely as any other. */
uint64_t random_scale(struct world *world, uint64_t most);
bool random_chance(struct world *world, unsigned percent);
void random_fill(struct world *world, uint8_t *bytes, size_t length);

#define RANDOM_PICK(world, ...) \
    ((const uint64_t[]){__VA_ARGS__}[random_below(world, COUNT_OF(((const uint64_t[]){__VA_ARGS__})))])

/* These abort when memory runs out. `allocate` zeroes. */
void *allocate(size_t bytes);
void *duplicate(const void *bytes, size_t length);

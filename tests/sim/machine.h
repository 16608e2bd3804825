/* The disks of one server on one budget, with a worker that can die and power that can fail. */
#pragma once

#include "client.h"

struct machine {
    struct world *world;
    struct settings settings;
    struct worker worker;
    struct budget *budget;
    uint64_t budget_bytes;  /* now; the one in the settings is the most */
    uint64_t excused_bytes; /* an earlier, larger budget, until the disks have given the difference back */
    struct host hosts[SIM_MAX_DISKS];

    /* The caller may set these at any time. */
    uint64_t fence_ns;              /* the longest that a dead worker's I/O outlives it */
    unsigned rebuild_death_percent; /* the chance that a new worker is set to die at once */
    unsigned check_percent;         /* the chance that machine_check follows an event */
};

void machine_init(struct machine *machine, struct world *world, const struct settings *settings);
void machine_destroy(struct machine *machine);

/*
 * Runs the next event, or returns false and moves the clock to limit_ns. A worker that is set to die may be called
 * only from an event; when it dies, its successor is started before this returns.
 */
bool machine_step(struct machine *machine, uint64_t limit_ns);
void machine_run_for(struct machine *machine, uint64_t duration_ns);

/* Submits a request, runs until it ends, and returns its outcome. */
int machine_perform(struct machine *machine, struct host *host, struct order order);

/* Runs until no request or pin is left. */
void machine_drain(struct machine *machine);

/* Call these between steps. */
void machine_kill_worker(struct machine *machine);
void machine_cut_power(struct machine *machine);
/* The keeper dies too, so the arenas are lost, but the stores keep their unflushed writes. Every disk has a journal. */
void machine_kill_server(struct machine *machine);

/* The invariants that hold between any two events. */
void machine_check(struct machine *machine);

/*
 * For a healthy machine whose requests have ended. Makes everything durable, by a sync or else by waiting for the
 * delay, and checks that the stores, the disks and the oracles agree and that nothing is left pinned.
 */
void machine_settle(struct machine *machine, bool sync);

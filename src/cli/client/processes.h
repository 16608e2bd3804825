/*
 * The processes of a server that does not answer. They are found in /proc, as those that hold the lock on the disk's
 * name, and are kept as pidfds, so that a signal can reach no other process that later gets the same id.
 */
#pragma once

#include "cli/client/client_inner.h"

/* A keeper, a worker and an errand, with room for dead workers that have not gone yet. */
enum { PROCESSES_MAX = 16 };

struct processes {
    int pidfds[PROCESSES_MAX];
    unsigned count;
    int keeper_pidfd;    /* one of those; -1 if the keeper is lost, or does not listen yet */
    unsigned disk_count; /* how many disks the server has */
};

/* End with processes_close. */
void processes_find(struct processes *processes, const struct client *client);
void processes_close(struct processes *processes);

/* With a keeper: kills the others, and lets the keeper run if it was stopped, so that it starts a new worker. */
void processes_replace_worker(const struct processes *processes);

/* Kills them all, and waits for them to end, at most until the deadline. */
void processes_kill(const struct processes *processes, uint64_t deadline_ns);

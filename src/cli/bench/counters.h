/* What the kernel has counted of this process, of its server and of the machine. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#define COUNT_UNKNOWN UINT64_MAX

/* Of all of a process's threads. */
struct process_counts {
    uint64_t cpu_ns, switches, faults;
};

struct counters {
    uint64_t elapsed_ns;
    struct process_counts client, server;
    uint64_t machine_switches, machine_shootdowns;
};

/* A server_pid of 0 leaves the server's counts unknown. The client is not charged for reading the others. */
void counters_start(struct counters *counters, pid_t server_pid);

/* Turns them into what was counted since the start. */
void counters_stop(struct counters *counters, pid_t server_pid);

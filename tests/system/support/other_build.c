/* Makes a build of Weir go wrong at one step of an upgrade, if a file in the run folder has the name of that fault. */
#include "base/base.h"
#include "config/private.h"
#include "server/frontend/frontend.h"
#include "server/worker/worker.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names */
typeof(handover_bytes) __real_handover_bytes, __wrap_handover_bytes;
typeof(handover_finish) __real_handover_finish, __wrap_handover_finish;
typeof(frontends_take_leases) __real_frontends_take_leases, __wrap_frontends_take_leases;
typeof(promise_make) __real_promise_make, __wrap_promise_make;
typeof(worker_run) __real_worker_run, __wrap_worker_run;

static bool has_fault(const char *name)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", secure_getenv("WEIR_RUN_DIR"), name);
    return access(path, F_OK) == 0;
}

void __wrap_handover_bytes(struct handover *handover, const char *key, void *value, size_t bytes)
{
    if (strcmp(key, "state format") == 0 && has_fault("other-format"))
        return;
    if (strcmp(key, "delay") == 0 && has_fault("unknown-key"))
        return;
    __real_handover_bytes(handover, key, value, bytes);
}

int __wrap_handover_finish(const struct handover *handover, struct failure *failure)
{
    if (has_fault("dies-in-rehearsal"))
        (void)raise(SIGKILL);
    while (has_fault("waits-in-rehearsal"))
        usleep(1000);
    return __real_handover_finish(handover, failure);
}

int __wrap_frontends_take_leases(struct frontends *frontends, struct failure *failure)
{
    if (has_fault("dies-as-keeper"))
        (void)raise(SIGKILL);
    return __real_frontends_take_leases(frontends, failure);
}

int __wrap_promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure)
{
    if (has_fault("dies-in-its-turn"))
        (void)raise(SIGKILL);
    return __real_promise_make(promise, cgroup_bytes, ram_bytes, failure);
}

bool __wrap_worker_run(const struct worker_options *options)
{
    if (has_fault("dies-as-worker"))
        (void)raise(SIGKILL);
    return __real_worker_run(options);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

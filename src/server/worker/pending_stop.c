#include "server/worker/pending_stop.h"

#include "base/base.h"
#include "server/control/control.h"
#include "server/worker/trouble.h"
#include "server/worker/worker.h"

#include <string.h>
#include <systemd/sd-daemon.h>

/* The users of a mount often get the same signal and are gone at once. Later tries are rarer, since each one forks. */
#define FIRST_PAUSE_NS (50 * MILLISECOND_NS)
#define LONGEST_PAUSE_NS SECOND_NS

static void note_obstacle(struct pending_stop *pending, const struct failure *obstacle, bool store_has_failed)
{
    if (!pending->is_postponed || pending->store_has_failed != store_has_failed) {
        log_line("%s", obstacle->text);
        log_line("the stop stays pending, and finishes as soon as it can");
        (void)sd_notify(false, "STATUS=A stop is pending; see the log");
    }
    pending->is_postponed = true;
    pending->store_has_failed = store_has_failed;
    pending->obstacle = *obstacle;
}

static void start_pause(struct worker *worker)
{
    struct pending_stop *pending = &worker->pending;
    pending->pause_ns = clamp(2 * pending->pause_ns, FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    loop_set_timer(worker->loop, &pending->timer, clock_now_ns() + pending->pause_ns);
}

static void disk_synced(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, pending_sync);
    struct worker *worker = served->worker;
    struct pending_stop *pending = &worker->pending;
    /* A disk that has been stopped by force meanwhile is no obstacle. */
    if (error && worker_serves(worker, served_index(served))) {
        struct failure obstacle = trouble_explain_stop(served->disk_thread, error);
        note_obstacle(pending, &obstacle, true);
        pending->sync_has_failed = true;
    }
    if (--pending->syncing_count > 0)
        return;
    if (pending->sync_has_failed)
        start_pause(worker);
    else
        pending->try_again(worker);
}

static void sync_disks(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, pending.timer);
    struct pending_stop *pending = &worker->pending;
    if (pending->syncing_count > 0)
        return;
    pending->sync_has_failed = false;
    for (unsigned i = 0; i < worker->disk_count; i++) {
        if (!worker_serves(worker, i))
            continue;
        pending->syncing_count++;
        worker->disks[i].pending_sync.done = disk_synced;
        syncer_wait(&worker->disks[i].syncer, &worker->disks[i].pending_sync);
    }
}

void pending_stop_postpone(struct worker *worker, const struct failure *obstacle, bool store_has_failed)
{
    note_obstacle(&worker->pending, obstacle, store_has_failed);
    worker->pending.timer.expired = sync_disks;
    start_pause(worker);
}

void pending_stop_describe(const struct worker *worker, json_t *status)
{
    const struct pending_stop *pending = &worker->pending;
    json_object_set_new(status, "stop_pending", json_boolean(worker->lifeline->ledger->stop_is_pending));
    json_object_set_new(status, "stop_obstacle",
                        pending->is_postponed ? json_text(pending->obstacle.text) : json_null());
    /* Otherwise the state would change with every try. */
    const char *state = json_string_value(json_object_get(status, "state"));
    if (pending->is_postponed && state && strcmp(state, "serving") == 0)
        json_object_set_new(status, "state", json_string("stopping"));
}

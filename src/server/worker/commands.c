#include "server/worker/commands.h"

#include "base/base.h"
#include "server/worker/removal.h"
#include "server/worker/status.h"
#include "server/worker/stop.h"
#include "server/worker/trouble.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How long a planned restart waits for requests in flight. */
#define QUIESCE_TIMEOUT_NS (5 * SECOND_NS)

static struct served_disk *disk_of(struct control_client *client)
{
    return CONTAINER_OF(client->control, struct served_disk, control);
}

static void handle_status(struct control_client *client, json_t *request)
{
    (void)request;
    const struct served_disk *served = disk_of(client);
    json_t *status = status_describe(served);
    trouble_describe(served->disk_thread, status);
    pending_stop_describe(served->worker, status);
    control_reply(client, status);
}

static void sync_done(struct sync_waiter *waiter, int error)
{
    struct control_client *client = CONTAINER_OF(waiter, struct control_client, sync);
    if (!error) {
        control_reply(client, json_object());
        return;
    }
    const struct disk_thread *disk_thread = disk_of(client)->disk_thread;
    struct failure failure;
    fail(&failure, -error, "cannot sync \"%s\": %s; the data stays in memory, so mend the store and try again",
         disk_thread->name, trouble_explain_sync(disk_thread, error).text);
    control_refuse(client, failure.text);
}

static void handle_sync(struct control_client *client, json_t *request)
{
    (void)request;
    if (control_park(client, CONTROL_AWAITING_SYNC)) {
        client->sync.done = sync_done;
        syncer_wait(&disk_of(client)->syncer, &client->sync);
    }
}

/* The reply goes before the deed: see control.h. Writes are held meanwhile, so that the count stays true. */
static void handle_forced_stop(struct control_client *client)
{
    struct served_disk *served = disk_of(client);
    disk_hold_writes(served->disk_thread->disk, true);
    struct backlog backlog = status_backlog(served->disk_thread);
    uint64_t lost_bytes = backlog.data_bytes + backlog.zeroing_bytes;
    if (!control_reply(client, json_pack("{sI}", "discarded_bytes", (json_int_t)lost_bytes)))
        disk_hold_writes(served->disk_thread->disk, stop_holds_writes(served));
    else if (departure_is_last(served))
        stop_by_force(served->worker, lost_bytes);
    else
        departure_by_force(served, lost_bytes);
}

static void handle_stop(struct control_client *client, json_t *request)
{
    struct served_disk *served = disk_of(client);
    struct worker *worker = served->worker;
    if (json_is_true(json_object_get(request, "force"))) {
        handle_forced_stop(client);
    } else if (control_park(client, CONTROL_AWAITING_STOP)) {
        if (departure_is_last(served) || worker->state != WORKER_SERVING)
            stop_when_durable(worker);
        else
            departure_when_durable(served);
    }
}

/* There is no orderly way out of a worker but a stop, so a restart tests the very path that a crash takes. */
static _Noreturn void make_way(struct worker *worker)
{
    progress_erase(&worker->progress);
    frontends_quiesce(worker->ways, clock_now_ns() + QUIESCE_TIMEOUT_NS);
    worker->lifeline->ledger->end = END_RESTART;
    _exit(EXIT_SUCCESS);
}

static void handle_restart(struct control_client *client, json_t *request)
{
    (void)request;
    struct worker *worker = disk_of(client)->worker;
    if (worker->lifeline->fd < 0)
        control_refuse(client, "the disk has lost its keeper, so no worker would follow; stop it and start it again");
    else if (worker->lifeline->ledger->end == END_STOP)
        control_refuse(client, "the disk has stopped");
    else if (control_park(client, CONTROL_AWAITING_RESTART))
        make_way(worker);
}

void commands_handle(struct control_client *client, json_t *request)
{
    static const struct {
        const char *name;
        void (*handle)(struct control_client *client, json_t *request);
    } commands[] = {
        {"status", handle_status}, {"sync", handle_sync}, {"stop", handle_stop}, {"restart", handle_restart}};

    const char *name = json_string_value(json_object_get(request, "command"));
    const struct served_disk *served = disk_of(client);
    if (!worker_serves(served->worker, served_index(served))) {
        control_refuse(client, "the disk has stopped");
        return;
    }
    for (size_t i = 0; name && i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            commands[i].handle(client, request);
            return;
        }
    }
    control_refuse(client, "the server does not know this command; it may be an older version");
}

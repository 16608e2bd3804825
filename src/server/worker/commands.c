/* The commands that a worker answers on a disk's control socket. */
#include "server/worker/state.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How long a planned restart waits for requests in flight. */
#define QUIESCE_TIMEOUT_NS (5 * SECOND_NS)

static void handle_status(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    control_reply(client, status_describe(served));
}

/* A client's `sync`. It is freed when the client stops waiting, which a reply also causes. */
struct client_sync {
    struct sync_waiter waiter;
    const struct served_disk *served;
    struct control_client *client;
};

static void free_client_sync(void *context)
{
    struct client_sync *sync = context;
    syncer_cancel(&sync->waiter);
    free(sync);
}

static void sync_done(struct sync_waiter *waiter, int error)
{
    const struct client_sync *sync = CONTAINER_OF(waiter, struct client_sync, waiter);
    if (!error) {
        control_reply(sync->client, json_object());
        return;
    }
    struct failure failure;
    fail(&failure, -error, "cannot sync \"%s\": %s; the data stays in memory, so mend the store and try again",
         disk_entry_name(sync->served->entry), status_explain_sync(sync->served->thread, error).text);
    control_refuse(sync->client, failure.text);
}

static void handle_sync(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    if (!control_park(client, CONTROL_AWAITING_SYNC))
        return;
    struct client_sync *sync = malloc(sizeof *sync);
    if (!sync) {
        control_refuse(client, "the server is out of memory; try again");
        return;
    }
    *sync = (struct client_sync){.served = served, .client = client};
    syncer_wait(&served->syncer, &sync->waiter, sync_done);
    control_on_wait_end(client, free_client_sync, sync);
}

/*
 * Data is discarded only if the client was still there to get the reply; control.h says why. Writes are held first, so
 * that the count in that reply stays true.
 */
static void handle_forced_stop(struct served_disk *served, struct control_client *client)
{
    struct disk *disk = disk_thread_disk(served->thread);
    disk_hold_writes(disk, true);
    struct progress_left backlog = status_backlog(served->thread);
    uint64_t lost_bytes = backlog.data_bytes + backlog.zeroing_bytes;
    if (!control_reply(client, json_pack("{sI}", "discarded_bytes", (json_int_t)lost_bytes)))
        disk_hold_writes(disk, stop_holds_writes(served));
    else if (served_disk_is_last(served))
        stop_by_force(served->worker, lost_bytes);
    else
        served_disk_remove_by_force(served, lost_bytes);
}

static void handle_stop(struct served_disk *served, struct control_client *client, json_t *request)
{
    if (json_is_true(json_object_get(request, "force"))) {
        handle_forced_stop(served, client);
    } else if (control_park(client, CONTROL_AWAITING_STOP)) {
        if (served_disk_is_last(served) || served->worker->state != WORKER_SERVING)
            stop_when_durable(served->worker);
        else
            served_disk_remove_when_durable(served);
    }
}

/* The worker closes nothing and just exits, so every planned restart tests the path that a crash takes. */
static _Noreturn void exit_for_restart(struct worker *worker)
{
    progress_erase(&worker->stop.progress);
    frontends_quiesce(worker->frontends, clock_now_ns() + QUIESCE_TIMEOUT_NS);
    worker->shared->end = END_RESTART;
    _exit(EXIT_SUCCESS);
}

static void handle_restart(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    struct worker *worker = served->worker;
    if (!channel_is_connected(worker->channel))
        control_refuse(client, "the disk has lost its keeper, so no worker would follow; stop it and start it again");
    else if (worker->shared->end == END_STOP)
        control_refuse(client, "the disk has stopped");
    else if (control_park(client, CONTROL_AWAITING_RESTART))
        exit_for_restart(worker);
}

void commands_handle(void *context, struct control_client *client, json_t *request)
{
    static const struct {
        const char *name;
        void (*handle)(struct served_disk *served, struct control_client *client, json_t *request);
    } commands[] = {
        {"status", handle_status}, {"sync", handle_sync}, {"stop", handle_stop}, {"restart", handle_restart}};

    struct served_disk *served = context;
    if (served->is_removed) {
        control_refuse(client, "the disk has stopped");
        return;
    }
    const char *name = json_string_value(json_object_get(request, "command"));
    for (size_t i = 0; name && i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            commands[i].handle(served, client, request);
            return;
        }
    }
    control_refuse(client, "the server does not know this command; it may be an older version");
}

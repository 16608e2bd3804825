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

/* A client's `sync` or `reset`. It is freed when the client stops waiting, which a reply also causes. */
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

/* The client has been parked. */
static void await_syncer(struct served_disk *served, struct control_client *client, struct syncer *syncer,
                         void (*done)(struct sync_waiter *waiter, int error))
{
    struct client_sync *sync = malloc(sizeof *sync);
    if (!sync) {
        control_refuse(client, "the server is out of memory; try again");
        return;
    }
    *sync = (struct client_sync){.served = served, .client = client};
    syncer_wait(syncer, &sync->waiter, done);
    control_on_wait_end(client, free_client_sync, sync);
}

static void handle_sync(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    if (control_park(client, CONTROL_AWAITING_SYNC))
        await_syncer(served, client, &served->syncer, sync_done);
}

static bool has_guest(const struct served_disk *served)
{
    json_t *status = json_object();
    frontends_describe(served->worker->frontends, disk_entry_id(served->entry), status);
    bool is_connected = json_is_true(json_object_get(json_object_get(status, "vhost_user"), "connected"));
    json_decref(status);
    return is_connected;
}

/* Why the disk cannot be reset now, or NULL if it can. Whoever asks for a reset has dealt with any block device. */
static const char *find_obstacle_to_reset(const struct served_disk *served)
{
    if (!disk_thread_settings(served->thread)->overlay)
        return "it is neither an overlay nor a clone, so it has no earlier state to go back to";
    if (has_guest(served))
        return "a virtual machine is connected, and would go on with what it has cached; shut that down first";
    if (served->worker->state != WORKER_SERVING || served->is_draining)
        return "it is stopping";
    return NULL;
}

/* Returns whether it has refused. */
static bool refuse_reset(const struct served_disk *served, struct control_client *client)
{
    const char *obstacle = find_obstacle_to_reset(served);
    struct failure failure;
    if (obstacle)
        fail(&failure, EBUSY, "cannot reset \"%s\": %s", disk_entry_name(served->entry), obstacle);
    else if (dependants_check_none(served->dependants, "reset", &failure) == 0)
        return false;
    control_refuse(client, failure.text);
    return true;
}

static void handle_check_reset(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    if (!refuse_reset(served, client))
        control_reply(client, json_object());
}

static void reset_done(struct sync_waiter *waiter, int error)
{
    const struct client_sync *sync = CONTAINER_OF(waiter, struct client_sync, waiter);
    const char *name = disk_entry_name(sync->served->entry);
    if (!error) {
        log_event(name, "reset on command");
        control_reply(sync->client, json_object());
        return;
    }
    struct store_trouble trouble = disk_thread_trouble(sync->served->thread);
    struct failure failure;
    fail(&failure, -error,
         "the reset of \"%s\" has begun, but cannot end until its store or spill file answers: %.700s", name,
         trouble.error ? trouble.failure.text : store_error_text(error));
    control_refuse(sync->client, failure.text);
}

static void handle_reset(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    if (!refuse_reset(served, client) && control_park(client, CONTROL_AWAITING_RESET))
        await_syncer(served, client, &served->resetter, reset_done);
}

/*
 * Data is discarded only if the client was still there to get the reply; control.h says why. Writes are held first, so
 * that the count in that reply stays true.
 */
static void handle_forced_stop(struct served_disk *served, struct control_client *client)
{
    struct disk *disk = disk_thread_disk(served->thread);
    disk_hold_writes(disk, true);
    struct disk_stats stats;
    uint64_t logged_bytes = disk_thread_get_stats(served->thread, &stats);
    uint64_t lost_bytes = stats.dirty_bytes + stats.zeroing_bytes;
    json_t *logged = logged_bytes ? json_integer((json_int_t)logged_bytes) : NULL;
    if (!control_reply(client,
                       json_pack("{sI so*}", "discarded_bytes", (json_int_t)lost_bytes, "undrained_bytes", logged))) {
        disk_hold_writes(disk, stop_holds_writes(served));
        return;
    }
    if (logged_bytes > 0)
        log_warning(disk_thread_name(served->thread), "%s stays in the write log, which the store needs until a replay",
                    units_format_size(logged_bytes).text);
    if (served_disk_is_last(served))
        stop_by_force(served->worker, lost_bytes);
    else
        served_disk_remove_by_force(served, lost_bytes);
}

static void handle_stop(struct served_disk *served, struct control_client *client, json_t *request)
{
    struct failure failure;
    bool has_begun = served->worker->state != WORKER_SERVING || served->worker->shared->stop_is_pending;
    if (json_is_true(json_object_get(request, "force"))) {
        handle_forced_stop(served, client);
    } else if (!has_begun && dependants_check_none(served->dependants, "stop", &failure) < 0) {
        control_refuse(client, failure.text);
    } else if (control_park(client, CONTROL_AWAITING_STOP)) {
        if (served_disk_is_last(served) || served->worker->state != WORKER_SERVING)
            stop_when_durable(served->worker);
        else
            served_disk_remove_when_durable(served);
    }
}

_Noreturn void worker_exit_for_restart(struct worker *worker)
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
        worker_exit_for_restart(worker);
}

static void handle_set(struct served_disk *served, struct control_client *client, json_t *request)
{
    changes_ask(served, CHANGE_SET, client, request);
}

static void handle_reload(struct served_disk *served, struct control_client *client, json_t *request)
{
    changes_ask(served, CHANGE_RELOAD, client, request);
}

static void handle_upgrade(struct served_disk *served, struct control_client *client, json_t *request)
{
    changes_ask(served, CHANGE_UPGRADE, client, request);
}

/* The snapshot itself is granted over the link that comes with the request. */
static void handle_link(struct served_disk *served, struct control_client *client, json_t *request)
{
    (void)request;
    struct failure failure;
    if (dependants_admit(served->dependants, control_take_descriptor(client), &failure) < 0)
        control_refuse(client, failure.text);
    else
        control_reply(client, json_object());
}

void commands_handle(void *context, struct control_client *client, json_t *request)
{
    static const struct {
        const char *name;
        void (*handle)(struct served_disk *served, struct control_client *client, json_t *request);
    } commands[] = {{"status", handle_status},           {"sync", handle_sync}, {"reset", handle_reset},
                    {"check-reset", handle_check_reset}, {"link", handle_link}, {"stop", handle_stop},
                    {"restart", handle_restart},         {"set", handle_set},   {"reload", handle_reload},
                    {"upgrade", handle_upgrade}};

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

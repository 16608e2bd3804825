#include "cli/client/force.h"

#include "base/base.h"
#include "cli/client/attached.h"
#include "cli/client/processes.h"
#include "cli/client/report.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <unistd.h>

/* For each answer, and for the end. A keeper needs over two seconds to answer for a worker that is stuck. */
#define TIMEOUT_NS (4 * SECOND_NS)
#define DEATH_TIMEOUT_NS SECOND_NS
enum { RELEASE_PERIOD_US = 2000 };

struct forcing {
    struct client client;
    bool is_accepted;   /* the server has replied, so it will stop if it ever can */
    bool may_be_queued; /* a server that cannot tell a withdrawn request from a live one has not replied */
};

static bool ends_in_time(const struct client *client)
{
    uint64_t deadline_ns = clock_now_ns() + TIMEOUT_NS;
    while (!name_is_released(client->watch_fd) && clock_now_ns() < deadline_ns)
        usleep(RELEASE_PERIOD_US);
    return name_is_released(client->watch_fd);
}

static void report_loss(const struct client *client, const json_t *reply)
{
    if (report_count(reply, "discarded_bytes") > 0)
        log_line("discarded %s of unwritten changes to \"%s\"", report_size(reply, "discarded_bytes").text,
                 client->name.text);
    if (json_is_null(json_object_get(reply, "discarded_bytes")))
        log_line("discarded whatever changes to \"%s\" were unwritten", client->name.text);
}

/*
 * Weir 0.1.0 acts on a request however long ago its client gave up. So the request is sent only to a server that has
 * just answered a harmless one. That version's status lacks the key `stop_pending`.
 */
static int ask(struct forcing *forcing, struct failure *failure)
{
    const struct client *client = &forcing->client;
    json_t *reply;
    int error = client_status(client, &reply, failure);
    if (error)
        return error;
    bool heeds_withdrawal = json_object_get(reply, "stop_pending");
    json_decref(reply);

    error = client_ask(client, json_pack("{ss sb}", "command", "stop", "force", true), &reply, failure);
    if (!error)
        report_loss(client, reply);
    json_decref(reply);
    forcing->is_accepted |= !error;
    forcing->may_be_queued |= error == -ETIMEDOUT && !heeds_withdrawal;
    return error;
}

static bool ends_when_asked(struct forcing *forcing)
{
    const struct client *client = &forcing->client;
    struct failure ignored;
    /* Once the name is free, the control socket may be a new disk's. */
    if (name_is_released(client->watch_fd))
        return true;
    return ask(forcing, &ignored) == -ETIMEDOUT ? name_is_released(client->watch_fd) : ends_in_time(client);
}

static void cut_device_off(const struct client *client)
{
    struct attached found;
    if (attached_find_device_of(&client->folder, client->name.text, &found))
        driver_cut_off(&found.record);
}

/* A process that has been killed never runs its own code again, so the disk has ended even if the process is stuck. */
static int kill_server(const struct client *client, struct failure *failure)
{
    const char *name = client->name.text;
    log_line("\"%s\" does not stop, so its server is being killed", name);
    /* The keeper may fork between the first search and its death. */
    for (int search = 0; search < 2; search++) {
        struct processes processes;
        processes_find(&processes, client);
        processes_kill(&processes, clock_now_ns() + DEATH_TIMEOUT_NS);
        processes_close(&processes);
    }
    if (name_is_released(client->watch_fd))
        return 0;
    log_line("the server of \"%s\" is stuck in the kernel, and keeps its memory and its stores until that ends; it may "
             "be waiting for another disk in its cgroup",
             name);
    return attached_evict(&client->folder, name, failure);
}

static int give_up(const struct forcing *forcing, const char *cause, struct failure *failure)
{
    bool may_yet_stop = forcing->is_accepted || forcing->may_be_queued;
    return fail(failure, ETIMEDOUT, "\"%s\" does not stop, and %s; %s", forcing->client.name.text, cause,
                may_yet_stop ? "it has the request, and will discard its data when it runs again"
                             : "nothing was discarded, so try again when \"weir status\" gets an answer");
}

static int end_wedged_server(struct forcing *forcing, struct failure *failure)
{
    const struct client *client = &forcing->client;
    struct processes processes;
    processes_find(&processes, client);
    bool has_keeper = processes.keeper_pidfd >= 0;
    unsigned disk_count = processes.disk_count;
    if (disk_count == 1)
        cut_device_off(client);
    if (has_keeper) {
        log_line("\"%s\" does not stop, so its worker is being killed", client->name.text);
        processes_replace_worker(&processes);
    }
    processes_close(&processes);

    if (has_keeper ? ends_when_asked(forcing) : name_is_released(client->watch_fd))
        return 0;
    if (disk_count == 0)
        return give_up(forcing, "/proc shows no process of its server that could be killed", failure);
    if (disk_count > 1)
        return give_up(forcing, "killing its server would lose the data of its other disks", failure);
    return kill_server(client, failure);
}

int force_stop(const struct client *client, struct failure *failure)
{
    struct forcing forcing = {.client = *client};
    forcing.client.timeout_ms = TIMEOUT_NS / MILLISECOND_NS;
    int error = ends_when_asked(&forcing) ? 0 : end_wedged_server(&forcing, failure);
    if (!error && name_is_abandoned(&client->folder, client->name.text))
        error = attached_clear_up(&client->folder, client->name.text, true, failure);
    return error;
}

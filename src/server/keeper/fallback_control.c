/* The commands that the keeper answers while there is no worker. */
#include "server/keeper/fallback_control.h"

#include "base/base.h"
#include "server/control/control.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct endpoint {
    struct fallback_control *fallback;
    struct disk_entry *entry;
    struct control *control;
    SLIST_ENTRY(endpoint) link;
};

static json_t *describe(const struct endpoint *endpoint)
{
    const struct fallback_control *fallback = endpoint->fallback;
    json_t *status = json_pack("{ss ss si si so sb}", "name", disk_entry_name(endpoint->entry), "state", "restarting",
                               "keeper_pid", (int)getpid(), "restarts", (int)*fallback->restart_count, "trouble",
                               fallback->trouble ? json_text(fallback->trouble) : json_null(), "stop_pending",
                               (int)fallback->shared->stop_is_pending);
    json_object_update_new(status, upgrade_describe(fallback->upgrades));
    return status;
}

static void refuse(const struct endpoint *endpoint, struct control_client *client)
{
    const char *name = disk_entry_name(endpoint->entry);
    struct failure failure;
    fail(&failure, EIO,
         "\"%s\" has no worker: %.700s; it keeps its data and tries again, so mend the cause, or discard the data with "
         "\"weir stop --force %s\"",
         name, endpoint->fallback->trouble, name);
    control_refuse(client, failure.text);
}

static void handle(void *context, struct control_client *client, json_t *request)
{
    const struct endpoint *endpoint = context;
    struct fallback_control *fallback = endpoint->fallback;
    const char *command = json_string_value(json_object_get(request, "command"));
    if (!command)
        command = "";

    if (strcmp(command, "status") == 0) {
        control_reply(client, describe(endpoint));
    } else if (strcmp(command, "stop") == 0 && json_is_true(json_object_get(request, "force"))) {
        /* Data is discarded only if the client was still there to get the reply. control.h says why. */
        if (control_reply(client, json_pack("{sn}", "discarded_bytes")))
            fallback->force_stop(fallback, endpoint->entry);
    } else if (strcmp(command, "restart") == 0) {
        if (control_park(client, CONTROL_AWAITING_RESTART))
            fallback->restart(fallback);
    } else if (strcmp(command, "upgrade") == 0 && upgrade_is_requested(fallback->upgrades, request)) {
        struct failure failure;
        fallback->upgrade(fallback, &failure);
        control_refuse(client, failure.text);
    } else if (fallback->trouble) {
        refuse(endpoint, client);
    } else {
        control_park(client, CONTROL_AWAITING_STOP);
    }
}

/* If this fails, the disk's clients stay in the socket's queue until a worker serves. */
static void open_endpoint(struct fallback_control *fallback, struct disk_entry *entry)
{
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return;
    *endpoint = (struct endpoint){.fallback = fallback, .entry = entry};
    const struct control_options options = {
        .loop = fallback->loop,
        .listening_fd = disk_entry_control_fd(entry),
        .disk = disk_entry_id(entry),
        .handle = handle,
        .context = endpoint,
    };
    if (control_open(&options, &endpoint->control) < 0) {
        free(endpoint);
        return;
    }
    SLIST_INSERT_HEAD(&fallback->endpoints, endpoint, link);
    if (fallback->trouble)
        control_inherit(endpoint->control, fallback->descriptors);
}

void fallback_control_open(struct fallback_control *fallback, const char *trouble)
{
    ASSERT(SLIST_EMPTY(&fallback->endpoints));
    fallback->trouble = trouble;
    DISK_TABLE_FOREACH (entry, fallback->table)
        if (disk_entry_state(entry) == DISK_SERVING)
            open_endpoint(fallback, entry);
}

void fallback_control_close(struct fallback_control *fallback)
{
    for (struct endpoint *endpoint; (endpoint = SLIST_FIRST(&fallback->endpoints));) {
        SLIST_REMOVE_HEAD(&fallback->endpoints, link);
        control_close(endpoint->control);
        free(endpoint);
    }
}

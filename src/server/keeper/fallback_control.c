#include "server/keeper/fallback_control.h"

#include "base/base.h"
#include "server/control/control.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct desk {
    struct control control;
    struct stand_in *stand_in;
    const char *name;
    unsigned disk_index;
};

static json_t *describe(const struct desk *desk)
{
    const struct stand_in *stand_in = desk->stand_in;
    return json_pack("{ss ss si si so sb}", "name", desk->name, "state", "restarting", "keeper_pid",
                     (int)stand_in->ledger->keeper_pid, "restarts", (int)stand_in->ledger->restart_count, "trouble",
                     stand_in->trouble ? json_text(stand_in->trouble) : json_null(), "stop_pending",
                     (int)stand_in->ledger->stop_is_pending);
}

static void refuse(const struct desk *desk, struct control_client *client)
{
    struct failure failure;
    fail(&failure, EIO,
         "\"%s\" has no worker: %.700s; it keeps its data and tries again, so mend the cause, or discard the data with "
         "\"weir stop --force %s\"",
         desk->name, desk->stand_in->trouble, desk->name);
    control_refuse(client, failure.text);
}

static void handle(struct control_client *client, json_t *request)
{
    struct desk *desk = CONTAINER_OF(client->control, struct desk, control);
    struct stand_in *stand_in = desk->stand_in;
    const char *command = json_string_value(json_object_get(request, "command"));
    if (!command)
        command = "";

    if (strcmp(command, "status") == 0) {
        control_reply(client, describe(desk));
    } else if (strcmp(command, "stop") == 0 && json_is_true(json_object_get(request, "force"))) {
        /* The reply goes before the deed: see control.h. */
        if (control_reply(client, json_pack("{sn}", "discarded_bytes")))
            stand_in->force_stop(stand_in, desk->disk_index);
    } else if (strcmp(command, "restart") == 0) {
        if (control_park(client, CONTROL_AWAITING_RESTART))
            stand_in->restart(stand_in);
    } else if (stand_in->trouble) {
        refuse(desk, client);
    } else {
        control_park(client, CONTROL_AWAITING_STOP);
    }
}

void stand_in_open(struct stand_in *stand_in, const char *trouble)
{
    const struct disk_table *disk_table = stand_in->disk_table;
    stand_in->trouble = trouble;
    stand_in->desks = calloc(disk_table->disk_count, sizeof *stand_in->desks);
    for (unsigned i = 0; stand_in->desks && i < disk_table->disk_count; i++) {
        if (stand_in->ledger->fates[i] != FATE_STAYING)
            continue;
        const struct disk_entry *disk = &disk_table->disks[i];
        struct desk *desk = &stand_in->desks[stand_in->desk_count];
        desk->stand_in = stand_in;
        desk->disk_index = i;
        desk->name = disk->claim.name.text;
        desk->control.loop = stand_in->loop;
        desk->control.handle = handle;
        if (control_open(&desk->control, disk->control.fd) < 0)
            return;
        stand_in->desk_count++;
        if (trouble)
            control_inherit(&desk->control, stand_in->deposits);
    }
}

void stand_in_close(struct stand_in *stand_in)
{
    while (stand_in->desk_count > 0)
        control_close(&stand_in->desks[--stand_in->desk_count].control);
    free(stand_in->desks);
    stand_in->desks = NULL;
}

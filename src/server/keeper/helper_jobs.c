/* Runs the helper processes that a worker asks for: those that grow and detach the block device. */
#include "server/keeper/state.h"

#include "server/worker/worker.h"

#include <unistd.h>

void keeper_leave(struct keeper *keeper)
{
    if (keeper->process->report_fd >= 0)
        close(keeper->process->report_fd);
    loop_destroy(keeper->loop);
}

void keeper_prepare_helper(struct helper *helper)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    channel_disconnect(keeper->channel);
    keeper_leave(keeper);
}

static void detached(struct helper *helper, const struct outcome *outcome)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    if (keeper->worker.awaits_detach)
        channel_send(keeper->channel, &(struct message){.type = MESSAGE_DETACHED, .outcome = *outcome});
    keeper->worker.awaits_detach = false;
    keeper_start_next_helper(keeper);
}

static void grown(struct helper *helper, const struct outcome *outcome)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    if (outcome->error)
        log_warning(disk_table_server_name(keeper->table), "%s", outcome->failure.text);
    /* If the device must grow again, this helper process was started for an earlier worker. */
    if (keeper->worker.awaits_growth && !keeper->device_must_grow) {
        keeper->worker.awaits_growth = false;
        channel_send(keeper->channel, &(struct message){.type = MESSAGE_CHANGED, .outcome = *outcome});
    }
    keeper_start_next_helper(keeper);
}

void keeper_start_next_helper(struct keeper *keeper)
{
    if (helper_is_running(&keeper->helper))
        return;
    if (keeper->device_must_grow) {
        keeper->device_must_grow = false;
        helper_start(&keeper->helper, frontends_grow, grown);
    } else if (keeper->worker.awaits_detach) {
        helper_start(&keeper->helper, worker_detach_job(keeper->shared), detached);
    }
}

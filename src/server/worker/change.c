/*
 * Changes to a running server: `set`, `reload` and `upgrade`. They take turns, in the order in which they were asked.
 *
 *   worker   work out the settings, check that the data fits ---+                     +--> apply them, open new disks
 *   keeper                                                      +--> add new disks, --+
 *                                                                    and commit
 *
 * The keeper's copy of the settings is the one that the next worker starts with. So the worker changes nothing that it
 * would have to take back until the keeper has committed, and if it dies after that, its successor has the change. The
 * client then asks again, and each request does no harm if it is repeated.
 *
 * A larger size adds two waits. The store grows before the commit, and the block device after it, in a helper process.
 * A store's growth cannot be taken back, so a reload that also adds disks first has the keeper try those.
 */
#include "server/worker/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How often the worker looks at a store that is growing, and the least time that it gives the store. */
#define GROWTH_PERIOD_NS (2 * MILLISECOND_NS)
#define LEAST_GROWTH_TIMEOUT_NS (15 * SECOND_NS)

struct change {
    struct worker *worker;
    enum change_kind kind;
    disk_id disk;                  /* whose socket the request came through */
    struct control_client *client; /* NULL once it has gone */
    json_t *request;
    TAILQ_ENTRY(change) link;

    struct settings_change settings;
    disk_id ids[SETTINGS_MAX_DISKS]; /* of the running disks among those settings */
    bool grows[SETTINGS_MAX_DISKS];  /* which of them are given a size */

    enum { TRIAL_NONE, TRIAL_ASKED, TRIAL_PASSED } trial; /* of the new disks, before a store grows */
    disk_id growing_disk;                                 /* whose store the change is waiting for, or 0 */
    uint64_t growth_deadline_ns;
    json_t *reply; /* once the change is committed, while it waits for the block device */
};

static struct served_disk *find_serving(const struct worker *worker, disk_id id)
{
    SERVING_FOREACH (served, worker)
        if (disk_entry_id(served->entry) == id)
            return served;
    return NULL;
}

/* Takes the reference to the reply. */
static void end_change(struct change *change, json_t *reply)
{
    struct worker *worker = change->worker;
    if (change->client)
        control_reply(change->client, reply);
    else
        json_decref(reply);
    settings_change_end(&change->settings, disk_table_settings(worker->table));
    TAILQ_REMOVE(&worker->changes.queue, change, link);
    json_decref(change->request);
    json_decref(change->reply);
    free(change);
    worker->changes.awaits_keeper = false;
    loop_set_timer(worker->loop, &worker->changes.next_timer, clock_now_ns());
}

/* ---- Checking ---- */

static int take_options(struct change *change, struct failure *failure)
{
    unsigned index = 0;
    while (change->ids[index] != change->disk)
        index++;
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(change->request, "options"), key, value)
    {
        int error = json_is_string(value)
                        ? settings_change_set(&change->settings, index, key, json_string_value(value), failure)
                        : fail(failure, EINVAL, "the value of \"%.200s\" is not a string", key);
        if (error)
            return error;
    }
    return 0;
}

/* A `set` of the size that the disk already has counts too, so that it can finish what an earlier one left undone. */
static bool is_given_size(const struct change *change, const struct served_disk *served,
                          const struct disk_settings *wanted)
{
    if (change->kind == CHANGE_SET)
        return disk_entry_id(served->entry) == change->disk &&
               json_object_get(json_object_get(change->request, "options"), "size");
    uint64_t size_bytes = disk_entry_size_bytes(served->entry);
    return wanted->store_count == 1 ? wanted->size_bytes > size_bytes : wanted->size_bytes != size_bytes;
}

static int check_disk(struct change *change, unsigned index, struct failure *failure)
{
    const struct served_disk *served = find_serving(change->worker, change->ids[index]);
    const struct disk_settings *wanted = &change->settings.wanted.disks[index];
    change->grows[index] = is_given_size(change, served, wanted);
    int error = change->grows[index] ? disk_thread_check_growth(served->thread, wanted->size_bytes, failure) : 0;
    if (!error && change->grows[index])
        error = frontends_check_growth(change->worker->frontends, failure);
    return error ? error : disk_thread_check_settings(served->thread, wanted, failure);
}

/* Memory disks that share a pool must also fit in it together. */
static int check_pool(const struct change *change, struct failure *failure)
{
    uint64_t held_bytes = 0, pool_bytes = UINT64_MAX;
    for (unsigned i = 0; i < change->settings.running_count; i++) {
        const struct memory_share *share = &change->settings.wanted.disks[i].share;
        if (share->pool != POOL_OF_MEMORY_DISKS)
            continue;
        struct disk_stats stats;
        disk_get_stats(disk_thread_disk(find_serving(change->worker, change->ids[i])->thread), &stats);
        held_bytes += stats.resident_bytes;
        pool_bytes = share->pool_bytes;
    }
    if (!change->settings.needs_plan || held_bytes <= pool_bytes)
        return 0;
    return fail(failure, ENOSPC, "the server's memory disks hold %s, and would get only %s; give more --memory",
                units_format_size(held_bytes).text, units_format_size(pool_bytes).text);
}

static int work_out_settings(struct change *change, struct failure *failure)
{
    const struct disk_table *table = change->worker->table;
    const struct settings *current = disk_table_settings(table);
    unsigned count = 0;
    SERVING_FOREACH (served, change->worker)
        change->ids[count++] = disk_entry_id(served->entry);
    ASSERT(count == current->disk_count);

    int error = settings_change_begin(&change->settings, current, failure);
    if (!error)
        error = change->kind == CHANGE_SET ? take_options(change, failure)
                                           : settings_change_reload(&change->settings, failure);
    if (!error)
        error = settings_change_plan(&change->settings, current, disk_table_folder(table)->path, failure);
    for (unsigned i = 0; i < count && !error; i++) {
        const struct disk_settings *wanted = &change->settings.wanted.disks[i];
        error = check_disk(change, i, failure);
        if (error && count > 1)
            config_blame_disk(current, wanted, error, failure);
    }
    return error ? error : check_pool(change, failure);
}

/* Locking more memory is the one step of a change that can fail in the worker, so it comes before the commit. */
static int reserve_wired(const struct change *change, struct failure *failure)
{
    int error = 0;
    for (unsigned i = 0; i < change->settings.running_count && !error; i++)
        error = disk_thread_reserve(find_serving(change->worker, change->ids[i])->thread,
                                    &change->settings.wanted.disks[i], failure);
    return error;
}

/* Gives every disk the settings that the table has for it. */
static void apply_settings(struct worker *worker)
{
    SERVING_FOREACH (served, worker)
        engine_apply_settings(worker->engine, served->thread);
}

static void refuse(struct change *change, const struct failure *cause)
{
    static const char *const verbs[] = {
        [CHANGE_SET] = "change", [CHANGE_RELOAD] = "reload", [CHANGE_UPGRADE] = "upgrade"};
    const struct served_disk *served = find_serving(change->worker, change->disk);
    struct failure failure;
    fail(&failure, EINVAL, "cannot %s \"%s\": %s", verbs[change->kind],
         served ? disk_entry_name(served->entry) : "the disk", cause->text);
    apply_settings(change->worker);
    end_change(change, control_error(failure.text));
}

/* ---- Growing the stores ---- */

/*
 * Begins to grow the first store that is too small, and returns whether there is one. Disks may stop while it grows, so
 * the settings are dropped, and worked out again afterwards.
 */
static bool begin_growth(struct change *change)
{
    for (unsigned i = 0; i < change->settings.running_count; i++) {
        const struct disk_settings *wanted = &change->settings.wanted.disks[i];
        if (!change->grows[i] ||
            !disk_thread_begin_growth(find_serving(change->worker, change->ids[i])->thread, wanted->size_bytes))
            continue;
        change->growing_disk = change->ids[i];
        change->growth_deadline_ns = clock_now_ns() + MAX(wanted->store_timeout_ns, LEAST_GROWTH_TIMEOUT_NS);
        settings_change_end(&change->settings, disk_table_settings(change->worker->table));
        return true;
    }
    return false;
}

/* Returns -EAGAIN while the store is growing. */
static int follow_growth(struct change *change, struct failure *failure)
{
    const struct served_disk *served = find_serving(change->worker, change->growing_disk);
    int result = served ? disk_thread_growth_result(served->thread) : 0;
    if (result == -EAGAIN && clock_now_ns() < change->growth_deadline_ns)
        return result;
    change->growing_disk = 0;
    if (result == 0)
        return 0;
    const struct disk_settings *settings = disk_entry_settings(served->entry);
    return fail(failure, EIO, "cannot grow %.500s: %s", settings->store_count ? settings->stores[0] : "its spill file",
                result == -EAGAIN ? "It has not answered in time, and may yet grow; try again"
                                  : store_error_text(result));
}

/* ---- Asking the keeper ---- */

static int propose(struct change *change, enum message_type type, struct failure *failure)
{
    struct handover *handover = handover_create();
    if (!handover)
        return fail_out_of_memory(failure);
    disk_table_hand_over_change(handover, &change->settings.wanted, change->ids);
    int fd = handover_send(handover, failure);
    handover_free(handover);
    if (fd < 0)
        return fd;
    channel_send(change->worker->channel, &(struct message){.type = type, .fds = {.all = {fd}, .count = 1}});
    close(fd);
    return 0;
}

static bool needs_trial(const struct change *change)
{
    const struct settings *wanted = &change->settings.wanted;
    bool store_grows = false;
    for (unsigned i = 0; i < change->settings.running_count; i++)
        store_grows |= change->grows[i] && wanted->disks[i].store_count > 0;
    return store_grows && change->trial == TRIAL_NONE && wanted->disk_count > change->settings.running_count;
}

static void begin_again_after_trial(struct change *change)
{
    struct worker *worker = change->worker;
    change->trial = TRIAL_PASSED;
    settings_change_end(&change->settings, disk_table_settings(worker->table));
    worker->changes.awaits_keeper = false;
    loop_set_timer(worker->loop, &worker->changes.next_timer, clock_now_ns());
}

static int begin(struct change *change, struct failure *failure)
{
    struct worker *worker = change->worker;
    if (!channel_is_connected(worker->channel))
        return fail(failure, EIO, "it has lost its keeper; stop it and start it again");
    if (worker->state != WORKER_SERVING || worker->shared->stop_is_pending || !find_serving(worker, change->disk))
        return fail(failure, EBUSY, "it is stopping");
    if (change->kind == CHANGE_UPGRADE) {
        channel_send(worker->channel, &(struct message){.type = MESSAGE_UPGRADE});
        return 0;
    }
    int error = work_out_settings(change, failure);
    if (!error)
        error = reserve_wired(change, failure);
    if (error)
        return error;
    if (needs_trial(change)) {
        change->trial = TRIAL_ASKED;
        return propose(change, MESSAGE_TRY_RELOAD, failure);
    }
    if (begin_growth(change))
        return 0;
    return propose(change, change->kind == CHANGE_SET ? MESSAGE_SET : MESSAGE_RELOAD, failure);
}

static void advance(struct change *change)
{
    struct changes *changes = &change->worker->changes;
    struct failure failure;
    int error = change->growing_disk ? follow_growth(change, &failure) : 0;
    if (!error)
        error = begin(change, &failure);
    if (change->growing_disk)
        loop_set_timer(change->worker->loop, &changes->next_timer, clock_now_ns() + GROWTH_PERIOD_NS);
    else if (error)
        refuse(change, &failure);
    else
        changes->awaits_keeper = true;
}

static void begin_next(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, changes.next_timer);
    struct change *change = TAILQ_FIRST(&worker->changes.queue);
    if (!change || worker->changes.awaits_keeper)
        return;
    if (!change->client && !change->growing_disk)
        end_change(change, NULL);
    else if (change->kind == CHANGE_UPGRADE && !upgrade_is_requested(&worker->upgrades, change->request))
        end_change(change, upgrade_describe(&worker->upgrades));
    else
        advance(change);
}

static void forget_client(void *change)
{
    ((struct change *)change)->client = NULL;
}

void changes_ask(struct served_disk *served, enum change_kind kind, struct control_client *client, json_t *request)
{
    struct worker *worker = served->worker;
    if (!control_park(client, CONTROL_AWAITING_CHANGE))
        return;
    struct change *change = calloc(1, sizeof *change);
    if (!change) {
        control_refuse(client, "the server is out of memory; try again");
        return;
    }
    change->worker = worker;
    change->kind = kind;
    change->disk = disk_entry_id(served->entry);
    change->client = client;
    change->request = json_incref(request);
    control_on_wait_end(client, forget_client, change);
    TAILQ_INSERT_TAIL(&worker->changes.queue, change, link);
    worker->changes.next_timer.expired = begin_next;
    loop_set_timer(worker->loop, &worker->changes.next_timer, clock_now_ns());
}

/* ---- After the keeper's commit ---- */

/* Opens the disks that the keeper has added, and lists those that now serve. It reports the last that did not open. */
static int open_new_disks(struct worker *worker, disk_id last_known_id, json_t *started, struct failure *failure)
{
    int error = 0;
    for (struct disk_entry *entry = disk_table_first(worker->table), *next; entry; entry = next) {
        next = disk_table_next(entry);
        if (disk_entry_id(entry) <= last_known_id)
            continue;
        json_t *name = json_string(disk_entry_name(entry));
        struct failure cause;
        if (served_disk_add(worker, entry, &cause) == 0) {
            disk_entry_log_start(entry, "by a reload");
            json_array_append(started, name);
        } else if (served_disk_drop_unopened(worker, entry, &cause)) {
            error = fail(failure, EIO, "the rest of the file is in force, but \"%s\" did not start: %s",
                         json_string_value(name), cause.text);
        } else {
            worker_exit_for_restart(worker);
        }
        json_decref(name);
    }
    if (json_array_size(started) > 0)
        stop_drain_afresh(worker);
    return error;
}

/* The disks that have left the file: those that can be stopped with no loss, or the others. */
static json_t *list_leavers(const struct change *change, bool hold_data)
{
    json_t *names = json_array();
    for (unsigned i = 0; i < change->settings.running_count; i++) {
        const struct disk_settings *disk = &change->settings.wanted.disks[i];
        const struct served_disk *served = find_serving(change->worker, change->ids[i]);
        if (served && change->settings.has_left[i] && hold_data == (disk->store_count == 0 || disk->overlay))
            json_array_append_new(names, json_string(disk_entry_name(served->entry)));
    }
    return names;
}

/* The keeper has the change already, so if this worker cannot follow, it makes way for one that starts with it. */
static void receive_new_disks(struct worker *worker, int socket_fd)
{
    struct handover *handover;
    struct failure failure;
    int error = handover_receive(socket_fd, &handover, &failure);
    if (!error) {
        frontends_hand_over_disks(handover, worker->frontends, worker->table, disk_table_last_id(worker->table));
        error = handover_finish(handover, &failure);
    }
    handover_free(handover);
    if (error) {
        log_warning(disk_table_server_name(worker->table), "cannot take the new disks from the keeper: %s",
                    failure.text);
        worker_exit_for_restart(worker);
    }
}

/* Returns whether any disk was given a size. If one cannot grow, this worker makes way for one that starts with it. */
static bool grow_disks(const struct change *change)
{
    struct worker *worker = change->worker;
    bool has_grown = false;
    for (unsigned i = 0; i < change->settings.running_count; i++) {
        const struct served_disk *served = find_serving(worker, change->ids[i]);
        if (!served || !change->grows[i])
            continue;
        struct failure failure;
        if (disk_thread_follow_size(served->thread, &failure) < 0) {
            log_warning(disk_entry_name(served->entry), "cannot take its new size: %s", failure.text);
            worker_exit_for_restart(worker);
        }
        frontends_announce_size(worker->frontends, change->ids[i]);
        has_grown = true;
    }
    return has_grown;
}

static void end_after_device(struct change *change, const struct outcome *outcome)
{
    if (outcome->error)
        json_object_set_new(change->reply, "trouble", json_text(outcome->failure.text));
    end_change(change, json_incref(change->reply));
}

static void follow_commit(struct change *change, struct passed_fds *fds)
{
    struct worker *worker = change->worker;
    struct settings *wanted = &change->settings.wanted;
    disk_id last_known_id = disk_table_last_id(worker->table);
    disk_table_commit(worker->table, wanted, change->ids);
    bool has_grown = grow_disks(change);
    apply_settings(worker);
    if (wanted->disk_count > change->settings.running_count)
        receive_new_disks(worker, fds->count > 0 ? passing_take(fds, 0) : -1);

    json_t *started = json_array();
    json_t *reply = json_pack("{so so so}", "started", json_incref(started), "leaving", list_leavers(change, false),
                              "left_running", list_leavers(change, true));
    struct failure failure;
    if (open_new_disks(worker, last_known_id, started, &failure) < 0)
        json_object_set_new(reply, "trouble", json_text(failure.text));
    json_decref(started);
    if (reply && has_grown && frontends_need_helper(worker->frontends)) {
        change->reply = reply;
        channel_send(worker->channel, &(struct message){.type = MESSAGE_GROW});
    } else {
        end_change(change, reply);
    }
}

void changes_after_keeper(struct worker *worker, struct message *answer)
{
    struct change *change = TAILQ_FIRST(&worker->changes.queue);
    if (!worker->changes.awaits_keeper)
        return;
    if (change->reply)
        end_after_device(change, &answer->outcome);
    else if (answer->outcome.error)
        refuse(change, &answer->outcome.failure);
    else if (change->trial == TRIAL_ASKED)
        begin_again_after_trial(change);
    else
        follow_commit(change, &answer->fds);
}

bool changes_after_keepers_death(struct worker *worker)
{
    if (!worker->changes.awaits_keeper)
        return false;
    struct change *change = TAILQ_FIRST(&worker->changes.queue);
    struct failure failure;
    if (change->kind != CHANGE_UPGRADE) {
        fail(&failure, EIO, "its keeper has died");
        refuse(change, &failure);
        return false;
    }
    (void)frontends_take_leases(worker->frontends, &failure);
    fail(&failure, EIO,
         "the new program died while it took over; the old worker serves on, but has no keeper to replace it, so stop "
         "the server and start it again soon");
    log_warning(disk_table_server_name(worker->table), "%s", failure.text);
    refuse(change, &failure);
    return true;
}

void changes_close(struct worker *worker)
{
    for (struct change *change = TAILQ_FIRST(&worker->changes.queue), *next; change; change = next) {
        next = TAILQ_NEXT(change, link);
        end_change(change, NULL);
    }
    if (worker->loop)
        loop_set_timer(worker->loop, &worker->changes.next_timer, NEVER_NS);
}

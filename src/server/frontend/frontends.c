/* The set of a server's frontends. It passes each call on to all of them, and keeps their state for each disk. */
#include "server/frontend/ops.h"

#include <stdlib.h>

/* The block device is last: it is set up when all else stands, and taken down first. */
static const struct frontend_ops *const known_frontends[] = {
    &frontend_nbd,
    &frontend_vhost,
    &frontend_direct,
    &frontend_block_device,
};

enum { FRONTENDS_MAX = COUNT_OF(known_frontends) };

/* How often a withdrawn disk's task goes round the loops: once for the tasks that are posted, and once for theirs. */
enum { ROUND_COUNT = 2 };

enum disk_stage {
    STAGE_TAKEN, /* the only one in the keeper */
    STAGE_SERVING,
    STAGE_WITHDRAWN,   /* its clients, its requests or its thread have yet to end */
    STAGE_GOING_ROUND, /* they have ended, and the `round` task has been posted */
};

struct disk_record {
    TAILQ_ENTRY(disk_record) link;
    disk_id id;
    enum disk_stage stage;
    struct frontend_disk in[FRONTENDS_MAX]; /* in the order of the frontends */

    struct disk_thread *thread;
    struct loop *const *loops;
    unsigned loop_count;
    struct loop_task round;
    atomic_uint visit_count;
};

struct frontends {
    struct frontend all[FRONTENDS_MAX];
    unsigned count;
    unsigned open_count;        /* how many `open` has been called for in this process */
    struct frontend *attaching; /* the one that needs a helper process, or NULL */
    struct engine *engine;
    TAILQ_HEAD(, disk_record) disks;
};

static struct disk_record *look_for_record(const struct frontends *frontends, disk_id id)
{
    struct disk_record *record;
    TAILQ_FOREACH (record, &frontends->disks, link)
        if (record->id == id)
            break;
    return record;
}

static struct disk_record *find_record(const struct frontends *frontends, disk_id id)
{
    struct disk_record *record = look_for_record(frontends, id);
    ASSERT(record);
    return record;
}

/* ---- In the keeper ---- */

static bool is_wanted(const struct frontend_ops *ops, const struct settings *settings)
{
    if (settings->device && settings->device->alone)
        return ops == &frontend_block_device;
    return !ops->is_wanted || ops->is_wanted(settings);
}

/* Lists the frontends that the settings ask for, and takes nothing yet. Returns NULL when out of memory. */
static struct frontends *list_frontends(const struct disk_table *table)
{
    struct frontends *frontends = calloc(1, sizeof *frontends);
    if (!frontends)
        return NULL;
    TAILQ_INIT(&frontends->disks);
    for (size_t i = 0; i < FRONTENDS_MAX; i++) {
        if (!is_wanted(known_frontends[i], disk_table_settings(table)))
            continue;
        struct frontend *frontend = &frontends->all[frontends->count++];
        *frontend = (struct frontend){.ops = known_frontends[i], .table = table};
        if (frontend->ops->attach) {
            ASSERT(!frontends->attaching);
            frontends->attaching = frontend;
        }
    }
    return frontends;
}

/* Returns NULL when out of memory. */
static struct disk_record *add_record(struct frontends *frontends, const struct disk_entry *entry)
{
    struct disk_record *record = calloc(1, sizeof *record);
    if (!record)
        return NULL;
    record->id = disk_entry_id(entry);
    for (unsigned i = 0; i < frontends->count; i++)
        record->in[i].entry = entry;
    TAILQ_INSERT_TAIL(&frontends->disks, record, link);
    return record;
}

int frontends_take_disk(struct frontends *frontends, const struct disk_entry *entry, struct failure *failure)
{
    struct disk_record *record = add_record(frontends, entry);
    if (!record)
        return fail_out_of_memory(failure);
    int error = 0;
    for (unsigned i = 0; i < frontends->count && !error; i++)
        if (frontends->all[i].ops->take_disk)
            error = frontends->all[i].ops->take_disk(&frontends->all[i], &record->in[i], failure);
    return error;
}

int frontends_take(const struct disk_table *table, struct frontends **result, struct failure *failure)
{
    struct frontends *frontends = *result = list_frontends(table);
    if (!frontends)
        return fail_out_of_memory(failure);
    int error = 0;
    for (unsigned i = 0; i < frontends->count && !error; i++)
        if (frontends->all[i].ops->take)
            error = frontends->all[i].ops->take(&frontends->all[i], failure);
    DISK_TABLE_FOREACH (entry, table)
        if (!error)
            error = frontends_take_disk(frontends, entry, failure);
    return error;
}

void frontends_hand_over(struct handover *handover, struct frontends **result, const struct disk_table *table)
{
    if (handover_is_reading(handover) && !(*result = list_frontends(table))) {
        handover_fail(handover, "out of memory");
        return;
    }
    for (struct frontend *frontend = (*result)->all; frontend < (*result)->all + (*result)->count; frontend++) {
        handover_enter(handover, "%s", frontend->ops->name);
        if (frontend->ops->hand_over)
            frontend->ops->hand_over(handover, frontend);
        handover_leave(handover);
    }
}

static void hand_over_record(struct handover *handover, const struct frontends *frontends, struct disk_record *record)
{
    for (unsigned i = 0; i < frontends->count; i++) {
        const struct frontend_ops *ops = frontends->all[i].ops;
        bool is_held = record->in[i].held;
        handover_enter(handover, "%s of %u", ops->name, record->id);
        HANDOVER_VALUE(handover, "is held", is_held);
        if (is_held)
            ops->hand_over_disk(handover, &record->in[i]);
        handover_leave(handover);
    }
}

void frontends_hand_over_disks(struct handover *handover, struct frontends *frontends, struct disk_table *table,
                               disk_id last_known_id)
{
    disk_table_hand_over_entries(handover, table, last_known_id);
    DISK_TABLE_FOREACH (entry, table) {
        if (disk_entry_id(entry) <= last_known_id || handover_has_failed(handover))
            continue;
        struct disk_record *record =
            handover_is_reading(handover) ? add_record(frontends, entry) : find_record(frontends, disk_entry_id(entry));
        if (record)
            hand_over_record(handover, frontends, record);
        else
            handover_fail(handover, "out of memory");
    }
}

int frontends_take_leases(struct frontends *frontends, struct failure *failure)
{
    int error = 0;
    struct disk_record *record;
    TAILQ_FOREACH (record, &frontends->disks, link)
        for (unsigned i = 0; i < frontends->count && !error; i++)
            if (frontends->all[i].ops->take_lease)
                error = frontends->all[i].ops->take_lease(&record->in[i], failure);
    return error;
}

void frontends_announce(const struct frontends *frontends, FILE *out)
{
    for (const struct frontend *frontend = frontends->all; frontend < frontends->all + frontends->count; frontend++)
        if (frontend->ops->announce && (!frontends->attaching || frontend == frontends->attaching))
            frontend->ops->announce(frontend, out);
}

static void release_record(struct frontends *frontends, struct disk_record *record)
{
    for (unsigned i = frontends->count; i-- > 0;)
        if (record->in[i].held)
            frontends->all[i].ops->release_disk(&record->in[i]);
    TAILQ_REMOVE(&frontends->disks, record, link);
    free(record);
}

void frontends_release_disk(struct frontends *frontends, disk_id id)
{
    struct disk_record *record = look_for_record(frontends, id);
    if (!record)
        return;
    ASSERT(record->stage == STAGE_TAKEN);
    release_record(frontends, record);
}

void frontends_release(struct frontends *frontends)
{
    if (!frontends)
        return;
    for (unsigned i = frontends->count; i-- > 0;)
        if (frontends->all[i].ops->release)
            frontends->all[i].ops->release(&frontends->all[i]);
    for (struct disk_record *record = TAILQ_FIRST(&frontends->disks), *next; record; record = next) {
        next = TAILQ_NEXT(record, link);
        release_record(frontends, record);
    }
    free(frontends);
}

/* ---- In a worker ---- */

int frontends_open(struct frontends *frontends, struct engine *engine, bool is_successor, struct failure *failure)
{
    ASSERT(frontends->open_count == 0);
    frontends->engine = engine;
    int error = 0;
    while (!error && frontends->open_count < frontends->count) {
        struct frontend *frontend = &frontends->all[frontends->open_count++];
        frontend->engine = engine;
        frontend->is_successor = is_successor;
        if (frontend->ops->open)
            error = frontend->ops->open(frontend, failure);
    }
    return error;
}

int frontends_add_disk(struct frontends *frontends, const struct disk_entry *entry, struct disk_thread *thread,
                       struct failure *failure)
{
    struct disk_record *record = find_record(frontends, disk_entry_id(entry));
    ASSERT(frontends->open_count == frontends->count && record->stage == STAGE_TAKEN);
    record->stage = STAGE_SERVING;
    record->thread = thread;
    int error = 0;
    for (unsigned i = 0; i < frontends->count && !error; i++) {
        struct frontend *frontend = &frontends->all[i];
        record->in[i].thread = thread;
        if (frontend->ops->add_disk)
            error = frontend->ops->add_disk(frontend, &record->in[i], failure);
    }
    return error;
}

void frontends_describe(const struct frontends *frontends, disk_id id, json_t *status)
{
    const struct disk_record *record = find_record(frontends, id);
    ASSERT(record->stage != STAGE_TAKEN);
    for (unsigned i = 0; i < frontends->count; i++)
        if (frontends->all[i].ops->describe)
            frontends->all[i].ops->describe(&frontends->all[i], &record->in[i], status);
}

int frontends_check_growth(const struct frontends *frontends, struct failure *failure)
{
    int error = 0;
    for (unsigned i = 0; i < frontends->count && !error; i++)
        if (frontends->all[i].ops->check_growth)
            error = frontends->all[i].ops->check_growth(&frontends->all[i], failure);
    return error;
}

void frontends_announce_size(struct frontends *frontends, disk_id id)
{
    struct disk_record *record = find_record(frontends, id);
    for (unsigned i = 0; i < frontends->count && record->stage == STAGE_SERVING; i++)
        if (record->in[i].serving && frontends->all[i].ops->announce_size)
            frontends->all[i].ops->announce_size(&record->in[i]);
}

void frontends_withdraw_disk(struct frontends *frontends, disk_id id)
{
    struct disk_record *record = find_record(frontends, id);
    ASSERT(record->stage == STAGE_SERVING);
    ASSERT(!frontends->attaching); /* a block device's disk is the only one, so it ends with the server */
    record->stage = STAGE_WITHDRAWN;
    for (unsigned i = frontends->count; i-- > 0;)
        if (record->in[i].serving)
            frontends->all[i].ops->withdraw_disk(&record->in[i]);
}

/* A loop runs tasks in the order posted, so each visit shows that the loop has finished all that it had before. */
static void visit_loop(struct loop_task *task)
{
    struct disk_record *record = CONTAINER_OF(task, struct disk_record, round);
    unsigned loop_count = record->loop_count;
    unsigned visit_count = ++record->visit_count; /* after the last visit's, the record may be freed at once */
    if (visit_count < ROUND_COUNT * loop_count)
        loop_post(record->loops[visit_count % loop_count], task);
}

static bool has_gone_round(const struct disk_record *record)
{
    return record->visit_count == ROUND_COUNT * record->loop_count;
}

static bool has_users(const struct frontends *frontends, const struct disk_record *record)
{
    for (unsigned i = 0; i < frontends->count; i++)
        if (record->in[i].serving && !frontends->all[i].ops->disk_is_idle(&record->in[i]))
            return true;
    return !disk_thread_has_ended(record->thread);
}

bool frontends_disk_is_idle(struct frontends *frontends, disk_id id)
{
    struct disk_record *record = find_record(frontends, id);
    ASSERT(record->stage >= STAGE_WITHDRAWN);
    if (record->stage == STAGE_WITHDRAWN) {
        if (has_users(frontends, record))
            return false;
        record->stage = STAGE_GOING_ROUND;
        record->loops = engine_loops(frontends->engine);
        record->loop_count = engine_loop_count(frontends->engine);
        record->round.run = visit_loop;
        loop_post(record->loops[0], &record->round);
    }
    return has_gone_round(record);
}

static void close_record(struct frontends *frontends, struct disk_record *record)
{
    if (record->stage == STAGE_GOING_ROUND && !has_gone_round(record)) /* then the loops have stopped */
        loop_cancel(record->loops[record->visit_count % record->loop_count], &record->round);
    for (unsigned i = frontends->count; i-- > 0;) {
        struct frontend_disk *disk = &record->in[i];
        if (disk->serving)
            frontends->all[i].ops->close_disk(&frontends->all[i], disk);
        disk->serving = NULL;
        disk->thread = NULL;
    }
    if (record->stage >= STAGE_WITHDRAWN)
        release_record(frontends, record);
    else
        record->stage = STAGE_TAKEN;
}

void frontends_close_disk(struct frontends *frontends, disk_id id)
{
    close_record(frontends, find_record(frontends, id));
}

void frontends_quiesce(struct frontends *frontends, uint64_t deadline_ns)
{
    for (unsigned i = frontends->open_count; i-- > 0;)
        if (frontends->all[i].ops->quiesce)
            frontends->all[i].ops->quiesce(&frontends->all[i], deadline_ns);
}

void frontends_halt(struct frontends *frontends)
{
    for (unsigned i = frontends->open_count; i-- > 0;)
        if (frontends->all[i].ops->halt)
            frontends->all[i].ops->halt(&frontends->all[i]);
}

void frontends_close(struct frontends *frontends)
{
    for (struct disk_record *record = TAILQ_FIRST(&frontends->disks), *next; record; record = next) {
        next = TAILQ_NEXT(record, link);
        close_record(frontends, record);
    }
    while (frontends->open_count > 0) {
        struct frontend *frontend = &frontends->all[--frontends->open_count];
        if (frontend->ops->close)
            frontend->ops->close(frontend);
    }
}

/* ---- In a helper process ---- */

bool frontends_need_helper(const struct frontends *frontends)
{
    return frontends->attaching != NULL;
}

int frontends_attach(struct frontends *frontends, struct failure *failure)
{
    ASSERT(frontends->attaching);
    return frontends->attaching->ops->attach(frontends->attaching, failure);
}

int frontends_detach(struct frontends *frontends, struct failure *failure)
{
    ASSERT(frontends->attaching);
    return frontends->attaching->ops->detach(frontends->attaching, false, failure);
}

int frontends_detach_for_good(struct frontends *frontends, struct failure *failure)
{
    ASSERT(frontends->attaching);
    return frontends->attaching->ops->detach(frontends->attaching, true, failure);
}

int frontends_grow(struct frontends *frontends, struct failure *failure)
{
    ASSERT(frontends->attaching);
    return frontends->attaching->ops->grow(frontends->attaching, failure);
}

#include "server/frontend/frontends.h"

#include "base/base.h"

/* The block device is last: it is set up when all else stands, and taken down first. */
static const struct way_in_ops *const table[] = {
    &way_nbd,
    &way_vhost,
    &way_direct,
    &way_device,
};

_Static_assert(COUNT_OF(table) <= WAYS_MAX, "every way in has a place");

static bool is_wanted(const struct way_in_ops *ops, const struct settings *settings)
{
    if (settings->device && settings->device->alone)
        return ops == &way_device;
    return !ops->wanted || ops->wanted(settings);
}

int ways_take(struct ways *ways, const struct disk_table *disk_table, struct failure *failure)
{
    *ways = (struct ways){0};
    int error = 0;
    for (size_t i = 0; i < COUNT_OF(table) && !error; i++) {
        const struct way_in_ops *ops = table[i];
        if (!is_wanted(ops, disk_table->settings))
            continue;
        struct way_in *way = &ways->all[ways->count++];
        *way = (struct way_in){.ops = ops, .disk_table = disk_table};
        if (ops->attach)
            ways->attaching = way;
        if (ops->take)
            error = ops->take(way, failure);
    }
    return error;
}

int ways_open(struct ways *ways, const struct way_in_worker *worker, struct failure *failure)
{
    int error = 0;
    while (!error && ways->open_count < ways->count) {
        struct way_in *way = &ways->all[ways->open_count++];
        if (way->ops->open)
            error = way->ops->open(way, worker, failure);
    }
    return error;
}

int ways_attach(struct ways *ways, struct failure *failure)
{
    return ways->attaching->ops->attach(ways->attaching, failure);
}

int ways_detach(struct ways *ways, struct failure *failure)
{
    return ways->attaching->ops->detach(ways->attaching, failure);
}

int ways_detach_for_good(struct ways *ways, struct failure *failure)
{
    const struct way_in_ops *ops = ways->attaching->ops;
    return (ops->detach_for_good ? ops->detach_for_good : ops->detach)(ways->attaching, failure);
}

void ways_announce(const struct ways *ways, FILE *out)
{
    for (const struct way_in *way = ways->all; way < ways->all + ways->count; way++)
        if (way->ops->announce && (!ways->attaching || way == ways->attaching))
            way->ops->announce(way, out);
}

void ways_describe(const struct ways *ways, unsigned disk_index, json_t *status)
{
    for (unsigned i = 0; i < ways->count; i++)
        if (ways->all[i].ops->describe)
            ways->all[i].ops->describe(&ways->all[i], disk_index, status);
}

void ways_quiesce(struct ways *ways, uint64_t deadline_ns)
{
    for (unsigned i = ways->count; i-- > 0;)
        if (ways->all[i].ops->quiesce)
            ways->all[i].ops->quiesce(&ways->all[i], deadline_ns);
}

void ways_drop_disk(struct ways *ways, unsigned disk_index)
{
    for (unsigned i = ways->count; i-- > 0;)
        if (ways->all[i].ops->drop_disk)
            ways->all[i].ops->drop_disk(&ways->all[i], disk_index);
}

void ways_release_disk(struct ways *ways, unsigned disk_index)
{
    for (unsigned i = ways->count; i-- > 0;)
        if (ways->all[i].ops->release_disk)
            ways->all[i].ops->release_disk(&ways->all[i], disk_index);
}

void ways_halt(struct ways *ways)
{
    for (unsigned i = ways->open_count; i-- > 0;)
        if (ways->all[i].ops->halt)
            ways->all[i].ops->halt(&ways->all[i]);
}

void ways_close(struct ways *ways)
{
    while (ways->open_count > 0) {
        struct way_in *way = &ways->all[--ways->open_count];
        if (way->ops->close)
            way->ops->close(way);
    }
}

void ways_release(struct ways *ways)
{
    while (ways->count > 0) {
        struct way_in *way = &ways->all[--ways->count];
        if (way->ops->release)
            way->ops->release(way);
    }
}

/* A block device, and perhaps a file system on it, as a way in. route.h has the routes to the device. */
#include "base/base.h"
#include "blockdev/blockdev.h"
#include "server/control/control.h"
#include "server/frontend/driver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define WHAT_WORKS "\"weir serve\" works without, and serves the disk over NBD"

struct device_held {
    struct attachment_file file;
    const struct route *route; /* NULL until one has been taken */
    struct way_in inner;
    bool io_flusher;
};

static bool wants_device(const struct settings *settings)
{
    return settings->device != NULL;
}

static int try_route(struct way_in *way, const struct route *route, struct failure *failure)
{
    struct device_held *held = way->held;
    struct attachment *attachment = held->file.record;
    (void)snprintf(attachment->route, sizeof attachment->route, "%s", route->name);
    held->inner = (struct way_in){.ops = &route->way, .holdings = way->holdings, .attachment = attachment};
    int error = route->way.take(&held->inner, failure);
    if (error)
        route->way.release(&held->inner);
    else
        held->route = route;
    return error;
}

static int choose_route(struct way_in *way, struct failure *failure)
{
    const char *wanted = way->holdings->settings->device->route;
    struct failure causes = {""};
    const struct route *route;
    for (size_t i = 0; (route = route_at(i)); i++) {
        if (wanted ? strcmp(wanted, route->name) != 0 : route->in_kernel)
            continue;
        struct failure cause, earlier = causes;
        if (try_route(way, route, &cause) == 0)
            return 0;
        fail(&causes, EIO, "%svia %s: %s; ", earlier.text, route->name, cause.text);
    }
    return fail(failure, EIO, "cannot make a block device %s" WHAT_WORKS, causes.text);
}

static int take_device(struct way_in *way, struct failure *failure)
{
    if (!rights_allow_devices())
        return fail(failure, EPERM, "a block device needs root, with CAP_SYS_ADMIN; try sudo, or " WHAT_WORKS);
    struct device_held *held = way->held = calloc(1, sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    const struct holdings *holdings = way->holdings;
    int error = attachment_create(&held->file, &holdings->folder, holdings->disks[0].claim.name.text, failure);
    if (error)
        return error;
    const struct device_settings *settings = holdings->settings->device;
    memcpy(held->file.record->disk_options, settings->disk_options, sizeof settings->disk_options);
    error = choose_route(way, failure);
    if (!error && !held->route->in_kernel)
        held->io_flusher = rights_shield_from_reclaim();
    return error;
}

static int open_device(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    struct device_held *held = way->held;
    return held->inner.ops->open ? held->inner.ops->open(&held->inner, worker, failure) : 0;
}

static bool is_new(const struct backing *backing)
{
    for (unsigned i = 0; i < backing->settings->store_count; i++)
        if (!backing->sources[i].created)
            return false;
    return true;
}

static int mount_device(const struct holdings *holdings, struct attachment *attachment, struct failure *failure)
{
    const struct device_settings *settings = holdings->settings->device;
    const struct backing *backing = &holdings->disks[0].backing;
    bool in_memory = backing->settings->store_count == 0;
    const struct filesystem_disk disk = {
        .description = in_memory ? "the memory disk" : backing->settings->stores[0],
        .contents = &backing->contents,
        .in_memory = in_memory,
        .read_only = backing->settings->read_only,
        .is_new = is_new(backing),
    };
    int error = filesystem_prepare(attachment, settings, &disk, failure);
    if (error)
        return error;
    (void)snprintf(attachment->directory, sizeof attachment->directory, "%s", settings->directory);

    /* A memory disk that is to be read-only needs its top folder set up first. */
    bool turns_read_only = in_memory && mounting_options_are_read_only(attachment->options);
    error = mounting_mount_with(attachment, turns_read_only ? "rw" : NULL, failure);
    if (!error)
        error = filesystem_furnish(settings, &disk, failure);
    if (!error && turns_read_only)
        error = mounting_mount_with(attachment, "remount", failure);
    return error;
}

static struct attachment *enter_errand(struct way_in *way)
{
    struct device_held *held = way->held;
    if (held->route->enter_errand)
        held->route->enter_errand(&held->inner);
    return held->file.record;
}

static int attach_device(struct way_in *way, struct failure *failure)
{
    struct device_held *held = way->held;
    struct attachment *attachment = enter_errand(way);
    int error = held->inner.ops->attach(&held->inner, failure);
    if (!error && way->holdings->settings->device->directory)
        error = mount_device(way->holdings, attachment, failure);
    else if (!error)
        partitions_add_missing(attachment->device);
    struct failure ignored; /* `release` tries again */
    if (error)
        (void)route_take_down(attachment, false, &ignored);
    return error;
}

static void announce_device(const struct way_in *way, FILE *out)
{
    const struct device_held *held = way->held;
    if (!way->holdings->settings->device->quiet)
        (void)fprintf(out, "%s\n", held->file.record->device);
}

static json_t *text_or_null(const char *text)
{
    return text[0] ? json_text(text) : json_null();
}

static void describe_device(const struct way_in *way, unsigned disk_index, json_t *status)
{
    const struct device_held *held = way->held;
    const struct attachment *attachment = held->file.record;
    json_object_set_new(status, "route", json_string(held->route->name));
    json_object_set_new(status, "device", text_or_null(attachment->device));
    json_object_set_new(status, "mount_point", text_or_null(attachment->directory));
    json_object_set_new(status, "io_flusher", json_boolean(held->io_flusher));
    if (held->inner.ops->describe)
        held->inner.ops->describe(&held->inner, disk_index, status);
}

static void quiesce_device(struct way_in *way, uint64_t deadline_ns)
{
    struct device_held *held = way->held;
    if (held->inner.ops->quiesce)
        held->inner.ops->quiesce(&held->inner, deadline_ns);
}

static int note_detached(struct attachment *attachment, int result)
{
    if (result >= 0)
        attachment->device[0] = attachment->directory[0] = '\0';
    return result;
}

static int detach_device(struct way_in *way, struct failure *failure)
{
    struct attachment *attachment = enter_errand(way);
    return note_detached(attachment, route_take_down(attachment, false, failure));
}

static int detach_device_for_good(struct way_in *way, struct failure *failure)
{
    struct attachment *attachment = enter_errand(way);
    return note_detached(attachment, route_take_down_for_good(attachment, failure));
}

static void halt_device(struct way_in *way)
{
    struct device_held *held = way->held;
    if (held->inner.ops->halt)
        held->inner.ops->halt(&held->inner);
}

static void close_device(struct way_in *way)
{
    struct device_held *held = way->held;
    if (held->inner.ops->close)
        held->inner.ops->close(&held->inner);
}

static void release_device(struct way_in *way)
{
    struct device_held *held = way->held;
    if (!held)
        return;
    /* The route goes first: its requests then fail at once, and an unmount has nothing to wait for. */
    if (held->route)
        held->inner.ops->release(&held->inner);
    const struct attachment *attachment = held->file.record;
    struct failure failure;
    if (attachment && route_take_down(attachment, true, &failure) < 0)
        log_line("%s; then run \"weir stop %s\" again", failure.text, attachment->name.text);
    else if (attachment)
        attachment_forget(attachment, &way->holdings->folder);
    attachment_close(&held->file);
    free(held);
}

const struct way_in_ops way_device = {
    .wanted = wants_device,
    .take = take_device,
    .open = open_device,
    .attach = attach_device,
    .announce = announce_device,
    .describe = describe_device,
    .quiesce = quiesce_device,
    .detach = detach_device,
    .detach_for_good = detach_device_for_good,
    .halt = halt_device,
    .close = close_device,
    .release = release_device,
};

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
    const struct driver *driver; /* NULL until one has been taken */
    struct way_in inner;
    bool io_flusher;
};

static bool wants_device(const struct settings *settings)
{
    return settings->device != NULL;
}

static int try_driver(struct way_in *way, const struct driver *driver, struct failure *failure)
{
    struct device_held *held = way->held;
    struct attachment *attachment = held->file.record;
    (void)snprintf(attachment->driver, sizeof attachment->driver, "%s", driver->name);
    held->inner = (struct way_in){.ops = &driver->way, .disk_table = way->disk_table, .attachment = attachment};
    int error = driver->way.take(&held->inner, failure);
    if (error)
        driver->way.release(&held->inner);
    else
        held->driver = driver;
    return error;
}

static int choose_driver(struct way_in *way, struct failure *failure)
{
    const char *wanted = way->disk_table->settings->device->driver;
    struct failure causes = {""};
    const struct driver *driver;
    for (size_t i = 0; (driver = driver_at(i)); i++) {
        if (wanted ? strcmp(wanted, driver->name) != 0 : driver->in_kernel)
            continue;
        struct failure cause, earlier = causes;
        if (try_driver(way, driver, &cause) == 0)
            return 0;
        fail(&causes, EIO, "%svia %s: %s; ", earlier.text, driver->name, cause.text);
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
    const struct disk_table *disk_table = way->disk_table;
    int error = attachment_create(&held->file, &disk_table->folder, disk_table->disks[0].claim.name.text, failure);
    if (error)
        return error;
    const struct device_settings *settings = disk_table->settings->device;
    memcpy(held->file.record->disk_options, settings->disk_options, sizeof settings->disk_options);
    error = choose_driver(way, failure);
    if (!error && !held->driver->in_kernel)
        held->io_flusher = rights_shield_from_reclaim();
    return error;
}

static int open_device(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    struct device_held *held = way->held;
    return held->inner.ops->open ? held->inner.ops->open(&held->inner, worker, failure) : 0;
}

static bool is_new(const struct resources *resources)
{
    for (unsigned i = 0; i < resources->settings->store_count; i++)
        if (!resources->sources[i].created)
            return false;
    return true;
}

static int mount_device(const struct disk_table *disk_table, struct attachment *attachment, struct failure *failure)
{
    const struct device_settings *settings = disk_table->settings->device;
    const struct resources *resources = &disk_table->disks[0].resources;
    bool in_memory = resources->settings->store_count == 0;
    const struct filesystem_disk disk = {
        .description = in_memory ? "the memory disk" : resources->settings->stores[0],
        .contents = &resources->contents,
        .in_memory = in_memory,
        .read_only = resources->settings->read_only,
        .is_new = is_new(resources),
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

static struct attachment *enter_helper(struct way_in *way)
{
    struct device_held *held = way->held;
    if (held->driver->enter_helper)
        held->driver->enter_helper(&held->inner);
    return held->file.record;
}

static int attach_device(struct way_in *way, struct failure *failure)
{
    struct device_held *held = way->held;
    struct attachment *attachment = enter_helper(way);
    int error = held->inner.ops->attach(&held->inner, failure);
    if (!error && way->disk_table->settings->device->directory)
        error = mount_device(way->disk_table, attachment, failure);
    else if (!error)
        partitions_add_missing(attachment->device);
    struct failure ignored; /* `release` tries again */
    if (error)
        (void)driver_take_down(attachment, false, &ignored);
    return error;
}

static void announce_device(const struct way_in *way, FILE *out)
{
    const struct device_held *held = way->held;
    if (!way->disk_table->settings->device->quiet)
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
    json_object_set_new(status, "route", json_string(held->driver->name));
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
    struct attachment *attachment = enter_helper(way);
    return note_detached(attachment, driver_take_down(attachment, false, failure));
}

static int detach_device_for_good(struct way_in *way, struct failure *failure)
{
    struct attachment *attachment = enter_helper(way);
    return note_detached(attachment, driver_take_down_for_good(attachment, failure));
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
    if (held->driver)
        held->inner.ops->release(&held->inner);
    const struct attachment *attachment = held->file.record;
    struct failure failure;
    if (attachment && driver_take_down(attachment, true, &failure) < 0)
        log_line("%s; then run \"weir stop %s\" again", failure.text, attachment->name.text);
    else if (attachment)
        attachment_forget(attachment, &way->disk_table->folder);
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

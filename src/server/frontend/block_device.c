/*
 * The frontend that makes a disk a block device, and perhaps mounts a file system on it. It chooses a block driver and
 * wraps it. Taking a device down needs only its record, so commands can do that too after a server was killed.
 */
#include "base/base.h"
#include "blockdev/blockdev.h"
#include "server/control/control.h"
#include "server/frontend/ops.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WHAT_WORKS "\"weir serve\" works without, and serves the disk over NBD"

static const struct driver *const drivers[] = {
    &driver_ublk,
    &driver_fuse,
    &driver_kernel,
};

const struct driver *driver_at(size_t index)
{
    return index < COUNT_OF(drivers) ? drivers[index] : NULL;
}

const struct driver *driver_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(drivers); i++)
        if (strcmp(name, drivers[i]->name) == 0)
            return drivers[i];
    return NULL;
}

bool driver_device_exists(const struct attachment *attachment)
{
    const struct driver *driver = driver_find(attachment->driver);
    return driver && driver->ops->exists(attachment);
}

void driver_cut_off(const struct attachment *attachment)
{
    const struct driver *driver = driver_find(attachment->driver);
    if (driver && driver->ops->cut_off)
        driver->ops->cut_off(attachment);
}

static int remove_device(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    int error = force ? 0 : mounting_check_unused(attachment, failure);
    return error ? error : driver_find(attachment->driver)->ops->remove(attachment, force, loss, failure);
}

/* The kernel reports a loss only once, so it must be passed on even beside a refusal. */
static int add_loss(int error, const struct failure *loss, struct failure *failure)
{
    if (!loss->text[0])
        return error;
    if (!error) {
        *failure = *loss;
        return DRIVER_LOST_WRITES;
    }
    struct failure refusal = *failure;
    return fail(failure, -error, "%s; also, %s", refusal.text, loss->text);
}

int driver_take_down(const struct attachment *attachment, bool force, struct failure *failure)
{
    if (!driver_device_exists(attachment))
        return 0;
    struct failure loss = {""};
    int unmounted = mounting_unmount(attachment, force, &loss, failure);
    int error = unmounted < 0 ? unmounted : remove_device(attachment, force, &loss, failure);

    /* Only the unmount can show that a device has another user. */
    struct failure second;
    if (error && unmounted > 0 && !force && mounting_mount(attachment, &second) < 0) {
        struct failure first = *failure;
        error = fail(failure, EBUSY, "%s; it is left unmounted: %s", first.text, second.text);
    }
    return add_loss(error, &loss, failure);
}

/* The same without force, for a stop that is tried until it works: an unmount is recorded, and never undone. */
static int take_down_for_good(struct attachment *attachment, struct failure *failure)
{
    if (!driver_device_exists(attachment))
        return 0;
    struct failure loss = {""};
    int error = mounting_unmount(attachment, false, &loss, failure);
    if (error >= 0) {
        attachment->directory[0] = '\0';
        error = remove_device(attachment, false, &loss, failure);
    }
    return add_loss(error, &loss, failure);
}

struct device_held {
    struct attachment_file *file; /* NULL until it has been created */
    const struct driver *driver;  /* NULL until one has been taken */
    struct frontend inner;        /* the driver's own state */
    bool io_flusher;
};

static bool wants_device(const struct settings *settings)
{
    return settings->device != NULL;
}

static int try_driver(struct frontend *frontend, const struct driver *driver, struct failure *failure)
{
    struct device_held *held = frontend->held;
    struct attachment *attachment = attachment_file_record(held->file);
    (void)snprintf(attachment->driver, sizeof attachment->driver, "%s", driver->name);
    held->inner = (struct frontend){.table = frontend->table, .attachment = attachment};
    int error = driver->ops->take(&held->inner, failure);
    if (error)
        driver->ops->release(&held->inner);
    else
        held->driver = driver;
    return error;
}

static int choose_driver(struct frontend *frontend, struct failure *failure)
{
    const char *wanted = disk_table_settings(frontend->table)->device->driver;
    struct failure causes = {""};
    const struct driver *driver;
    for (size_t i = 0; (driver = driver_at(i)); i++) {
        if (wanted ? strcmp(wanted, driver->name) != 0 : driver->in_kernel)
            continue;
        struct failure cause, earlier = causes;
        if (try_driver(frontend, driver, &cause) == 0)
            return 0;
        fail(&causes, EIO, "%svia %s: %s; ", earlier.text, driver->name, cause.text);
    }
    return fail(failure, EIO, "cannot make a block device %s" WHAT_WORKS, causes.text);
}

static int take_device(struct frontend *frontend, struct failure *failure)
{
    if (!rights_allow_devices())
        return fail(failure, EPERM, "a block device needs root, with CAP_SYS_ADMIN; try sudo, or " WHAT_WORKS);
    struct device_held *held = frontend->held = calloc(1, sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    const struct disk_table *table = frontend->table;
    ASSERT(disk_table_count(table) == 1);
    int error = attachment_file_create(disk_table_folder(table), disk_entry_name(disk_table_first(table)), &held->file,
                                       failure);
    if (error)
        return error;
    const struct device_settings *settings = disk_table_settings(table)->device;
    memcpy(attachment_file_record(held->file)->disk_options, settings->disk_options, sizeof settings->disk_options);
    error = choose_driver(frontend, failure);
    if (!error && !held->driver->in_kernel)
        held->io_flusher = rights_shield_from_reclaim();
    return error;
}

static void hand_over_device(struct handover *handover, struct frontend *frontend)
{
    struct device_held *held = frontend->held = handover_object(handover, frontend->held, sizeof *held);
    if (!held)
        return;
    HANDOVER_VALUE(handover, "io flusher", held->io_flusher);
    attachment_file_hand_over(handover, &held->file);
    if (handover_has_failed(handover))
        return;
    held->inner.table = frontend->table;
    held->inner.attachment = attachment_file_record(held->file);
    held->driver = driver_find(held->inner.attachment->driver);
    if (held->driver)
        held->driver->ops->hand_over(handover, &held->inner);
    else
        handover_fail(handover, "this version does not have the disk's block driver");
}

static int add_device_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    struct device_held *held = frontend->held;
    held->inner.engine = frontend->engine;
    held->inner.is_successor = frontend->is_successor;
    int error = held->driver->ops->open ? held->driver->ops->open(&held->inner, disk->thread, failure) : 0;
    disk->serving = held->inner.serving;
    return error;
}

static bool is_new(const struct resources *resources)
{
    for (unsigned i = 0; i < resources_settings(resources)->store_count; i++)
        if (!resources_source(resources, i)->created)
            return false;
    return true;
}

/* `description` and `contents` are those of the disk, or of the partition that is to be mounted. */
static int mount_filesystem(const struct disk_table *table, struct attachment *attachment, const char *description,
                            const struct signature *contents, struct failure *failure)
{
    const struct device_settings *settings = disk_table_settings(table)->device;
    const struct resources *resources = disk_entry_resources(disk_table_first(table));
    bool in_memory = resources_settings(resources)->store_count == 0;
    const struct filesystem_disk disk = {
        .description = description,
        .contents = contents,
        .in_memory = in_memory,
        .read_only = resources_settings(resources)->read_only,
        .is_overlay = resources_settings(resources)->overlay,
        .is_new = is_new(resources),
        .flushes_are_free = settings_policy(resources_settings(resources)).flushes_are_free,
    };
    int error = filesystem_prepare(attachment, settings, &disk, failure);
    if (error)
        return error;
    (void)snprintf(attachment->directory, sizeof attachment->directory, "%s", settings->directory);

    /* A memory disk that is to be read-only needs its top folder set up first. */
    bool turns_read_only = in_memory && mounting_options_are_read_only(attachment->options);
    error = mounting_mount_with(attachment, turns_read_only ? "rw" : NULL, failure);
    if (!error)
        error = filesystem_set_up_root(settings, &disk, failure);
    if (!error && turns_read_only)
        error = mounting_mount_with(attachment, "remount", failure);
    return error;
}

static int mount_partition(const struct disk_table *table, struct attachment *attachment, const char *store,
                           struct failure *failure)
{
    int held_fd = partitions_hold(attachment, store, failure);
    if (held_fd < 0)
        return held_fd;
    char description[600];
    (void)snprintf(description, sizeof description, "partition %u of %.500s", attachment->partition, store);
    struct signature contents;
    int error = runtime_find_contents(attachment_filesystem_device(attachment).text,
                                      disk_entry_settings(disk_table_first(table)), &contents, failure);
    if (!error)
        error = mount_filesystem(table, attachment, description, &contents, failure);
    close(held_fd);
    return error;
}

static int mount_device(const struct disk_table *table, struct attachment *attachment, struct failure *failure)
{
    const struct resources *resources = disk_entry_resources(disk_table_first(table));
    const struct disk_settings *disk = resources_settings(resources);
    const char *description = disk->store_count == 0 ? "the memory disk" : disk->stores[0];
    attachment->partition = disk_table_settings(table)->device->partition;
    return attachment->partition
               ? mount_partition(table, attachment, description, failure)
               : mount_filesystem(table, attachment, description, resources_contents(resources), failure);
}

static struct attachment *enter_helper(struct frontend *frontend)
{
    struct device_held *held = frontend->held;
    if (held->driver->ops->enter_helper)
        held->driver->ops->enter_helper(&held->inner);
    return attachment_file_record(held->file);
}

static int attach_device(struct frontend *frontend, struct failure *failure)
{
    struct device_held *held = frontend->held;
    struct attachment *attachment = enter_helper(frontend);
    int error = held->driver->ops->attach(&held->inner, disk_table_first(frontend->table), failure);
    if (!error && disk_table_settings(frontend->table)->device->directory)
        error = mount_device(frontend->table, attachment, failure);
    else if (!error)
        partitions_add_missing(attachment->device);
    struct failure ignored; /* `release` tries again */
    if (error)
        (void)driver_take_down(attachment, false, &ignored);
    return error;
}

static void announce_device(const struct frontend *frontend, FILE *out)
{
    const struct device_held *held = frontend->held;
    if (!disk_table_settings(frontend->table)->device->quiet)
        (void)fprintf(out, "%s\n", attachment_file_record(held->file)->device);
}

static json_t *text_or_null(const char *text)
{
    return text[0] ? json_text(text) : json_null();
}

static void describe_device(const struct frontend *frontend, const struct frontend_disk *disk, json_t *status)
{
    (void)disk;
    const struct device_held *held = frontend->held;
    const struct attachment *attachment = attachment_file_record(held->file);
    json_object_set_new(status, "route", json_string(held->driver->name));
    json_object_set_new(status, "device", text_or_null(attachment->device));
    json_object_set_new(status, "mount_point", text_or_null(attachment->directory));
    json_object_set_new(status, "io_flusher", json_boolean(held->io_flusher));
    if (held->driver->ops->describe)
        held->driver->ops->describe(&held->inner, status);
}

static void quiesce_device(struct frontend *frontend, uint64_t deadline_ns)
{
    struct device_held *held = frontend->held;
    if (held->inner.serving && held->driver->ops->quiesce)
        held->driver->ops->quiesce(&held->inner, deadline_ns);
}

static int detach_device(struct frontend *frontend, bool for_good, struct failure *failure)
{
    struct attachment *attachment = enter_helper(frontend);
    int result = for_good ? take_down_for_good(attachment, failure) : driver_take_down(attachment, false, failure);
    if (result >= 0)
        attachment->device[0] = attachment->directory[0] = '\0';
    return result;
}

static int check_device_growth(const struct frontend *frontend, struct failure *failure)
{
    const struct device_held *held = frontend->held;
    return held->driver->ops->check_growth ? held->driver->ops->check_growth(&held->inner, failure) : 0;
}

static int grow_device(struct frontend *frontend, struct failure *failure)
{
    struct device_held *held = frontend->held;
    const struct attachment *attachment = enter_helper(frontend);
    /* A pending stop may have taken the device or the mount away. */
    if (!attachment->device[0])
        return 0;
    const struct disk_entry *entry = disk_table_first(frontend->table);
    uint64_t size_bytes = disk_entry_settings(entry)->size_bytes;
    int error = held->driver->ops->grow(&held->inner,
                                        round_down(size_bytes, resources_sector_bytes(disk_entry_resources(entry))));
    if (error)
        return fail(failure, EIO, "the disk \"%s\" has grown to %s, but %s has not: %s; run the command again",
                    attachment->name.text, units_format_size(size_bytes).text, attachment->device, strerror(-error));
    struct failure cause;
    if (!attachment->directory[0] || filesystem_grow(attachment, &cause) == 0)
        return 0;
    return fail(failure, EIO, "the disk \"%s\" and %s have grown to %s, but the file system on %.200s has not: %.600s",
                attachment->name.text, attachment->device, units_format_size(size_bytes).text, attachment->directory,
                cause.text);
}

static void halt_device(struct frontend *frontend)
{
    struct device_held *held = frontend->held;
    if (held->inner.serving && held->driver->ops->halt)
        held->driver->ops->halt(&held->inner);
}

static void close_device_disk(struct frontend *frontend, struct frontend_disk *disk)
{
    (void)disk;
    struct device_held *held = frontend->held;
    held->driver->ops->close(&held->inner);
    held->inner.serving = NULL;
}

static void release_device(struct frontend *frontend)
{
    struct device_held *held = frontend->held;
    if (!held)
        return;
    /* The driver goes first: its requests then fail at once, and an unmount has nothing to wait for. */
    if (held->driver)
        held->driver->ops->release(&held->inner);
    const struct attachment *attachment = held->file ? attachment_file_record(held->file) : NULL;
    struct failure failure;
    if (attachment && driver_take_down(attachment, true, &failure) < 0)
        log_warning(attachment->name.text, "%s; then run \"weir stop %s\" again", failure.text, attachment->name.text);
    else if (attachment)
        attachment_forget(attachment, disk_table_folder(frontend->table));
    attachment_file_close(held->file);
    free(held);
}

const struct frontend_ops frontend_block_device = {
    .name = "block device",
    .is_wanted = wants_device,
    .take = take_device,
    .hand_over = hand_over_device,
    .add_disk = add_device_disk,
    .attach = attach_device,
    .announce = announce_device,
    .describe = describe_device,
    .quiesce = quiesce_device,
    .detach = detach_device,
    .check_growth = check_device_growth,
    .grow = grow_device,
    .halt = halt_device,
    .close_disk = close_device_disk,
    .release = release_device,
};

/* The rules that a block device adds to those of a server. */
#include "cli/attach/attach.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/client/client.h"
#include "server/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

int attach_request_init(struct attach_request *request, struct failure *failure)
{
    request->device =
        (struct device_settings){.owner = KEEP_OWNER, .group = KEEP_GROUP, .mode = KEEP_MODE, .disk_options = "\n"};
    request->settings.device = &request->device;
    return settings_add_disk(&request->settings, failure);
}

int attach_request_set_directory(struct attach_request *request, const char *path, struct failure *failure)
{
    struct stat entry;
    if (!realpath(path, request->directory))
        return fail(failure, ENOENT, "cannot mount on %.500s: %s; make the folder first", path, strerror(errno));
    if (stat(request->directory, &entry) == 0 && !S_ISDIR(entry.st_mode))
        return fail(failure, ENOTDIR, "cannot mount on %.500s: it is not a folder; the last argument must be one",
                    path);
    request->device.directory = request->directory;
    return 0;
}

static bool is_within(const char *path, const char *directory)
{
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 && (length == 1 || path[length] == '/' || !path[length]);
}

static int check_directory(const char *directory, struct failure *failure)
{
    struct run_folder folder;
    int error = run_folder_find(&folder, true, failure);
    if (error)
        return error;
    char real_folder[PATH_MAX];
    if (realpath(folder.path, real_folder) && is_within(real_folder, directory))
        return fail(failure, EBUSY,
                    "cannot mount on %s: that would hide the run folder %s; choose another, or set WEIR_RUN_DIR",
                    directory, folder.path);
    struct attached found;
    if (attached_find_mounted(&folder, directory, &found))
        return fail(failure, EBUSY, "cannot mount on %s: the disk \"%s\"%s is mounted there; \"weir stop\" it first",
                    directory, found.record.name.text, found.abandoned ? ", whose server was killed," : "");
    return 0;
}

static int check_inodes(const struct device_settings *device, const struct disk_settings *disk, struct failure *failure)
{
    enum { INODE_BYTES = 256 };
    uint64_t most = disk->size_bytes / 2 / INODE_BYTES;
    if (device->inode_count && device->filesystem && strcmp(device->filesystem, "ext4") != 0)
        return fail(failure, ENOTSUP, "nr_inodes cannot be honoured: %s makes inodes as it needs them; leave it out",
                    device->filesystem);
    if (device->inode_count > most)
        return fail(
            failure, ENOTSUP,
            "nr_inodes cannot be honoured: %ju inodes would take over half of %s; give at most %ju, or a larger "
            "size",
            (uintmax_t)device->inode_count, units_format_size(disk->size_bytes).text, (uintmax_t)most);
    return 0;
}

static int check_mounting(const struct device_settings *device, const struct disk_settings *disk,
                          struct failure *failure)
{
    if (device->force && !device->mkfs)
        return fail(failure, EINVAL, "--force only lets --mkfs erase what is there; add --mkfs, or leave --force out");
    if (disk->read_only && (disk->store_count == 0 || device->mkfs))
        return fail(failure, EINVAL, "--read-only leaves no way to make a file system; name a store that has one");
    if (disk->read_only && (device->owner != KEEP_OWNER || device->group != KEEP_GROUP || device->mode != KEEP_MODE))
        return fail(failure, EINVAL, "--owner and --mode change the file system; leave them out with --read-only");
    int error = check_inodes(device, disk, failure);
    return error ? error : check_directory(device->directory, failure);
}

static int check_alone(const struct settings *settings, struct failure *failure)
{
    static const char *const harmless[] = {"name", "size", "memory", "read-only", "force", "config", "sector-size"};
    const char *driver = settings->device->driver;
    const struct disk_settings *disk = &settings->disks[0];
    if (disk->store_count > 0)
        return fail(failure, EINVAL, "--via %s is for a plain memory disk; leave --via out to cache a store", driver);
    uint64_t given = settings->given;
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        given &= ~setting_bit(settings_find(harmless[i]));
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (given & setting_bit(setting))
            return fail(failure, EINVAL, "--%s needs the server in the data path, and --via %s has none; leave one out",
                        setting->name, driver);
    return 0;
}

static int check_budget(const struct disk_settings *disk, struct failure *failure)
{
    if (disk->store_count > 0 || disk->spill_path || disk->size_bytes <= disk->share.most_bytes)
        return 0;
    return fail(failure, EINVAL,
                "a memory disk of %s does not fit its budget of %s, and a file system loses data when its device runs "
                "out of room; lower --size, raise --memory, or add --spill DIR",
                units_format_size(disk->size_bytes).text, units_format_size(disk->share.most_bytes).text);
}

int attach_request_check(struct attach_request *request, struct failure *failure)
{
    struct settings *settings = &request->settings;
    int error = settings_finish(settings, failure);
    if (!error && settings->disk_count > 1)
        return fail(failure, EINVAL, "%s has %u disks, and a block device takes one; give each a file of its own",
                    settings->config_path, settings->disk_count);
    if (!error && request->device.alone)
        error = check_alone(settings, failure);
    if (!error)
        error = check_budget(&settings->disks[0], failure);
    if (!error && request->device.directory)
        error = check_mounting(&request->device, &settings->disks[0], failure);
    return error;
}

int attach_request_start(struct attach_request *request, struct failure *failure)
{
    struct settings *settings = &request->settings;
    int error = attach_request_check(request, failure);
    if (error)
        return error;
    /* Only the user's own option counts. Weir adds a "discard" later, to free memory, which asks for no holes. */
    settings->disks[0].discard |= mounting_options_discard(request->device.options);
    if (settings->disks[0].discard)
        attach_request_note(request, "discard", "true");
    rights_plan_without_shield(settings, &request->device);
    return server_start_in_background(settings, failure);
}

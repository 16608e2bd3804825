/* Reads the options that a block device has beside those of a server, and checks the rules that it adds. */
#include "cli/attach/attach.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"
#include "runtime/runtime.h"
#include "server/frontend/frontend.h"
#include "server/server.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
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
    if (device->force && !device->mkfs && !disk->read_cache && !disk->write_log)
        return fail(failure, EINVAL, "--force only lets --mkfs erase what is there; add --mkfs, or leave --force out");
    if (device->partition && disk->store_count == 0)
        return fail(failure, EINVAL, "--partition needs a store, as a memory disk starts with no partitions; name one");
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

int attach_request_check(struct attach_request *request, struct failure *failure)
{
    struct settings *settings = &request->settings;
    int error = runtime_finish_settings(settings, failure);
    if (!error && settings->disk_count > 1)
        return fail(failure, EINVAL, "%s has %u disks, and a block device takes one; give each a file of its own",
                    settings->config_path, settings->disk_count);
    if (!error && request->device.alone)
        error = check_alone(settings, failure);
    if (!error && settings->disks[0].store_count == 0)
        error = runtime_check_room(&settings->disks[0], settings->disks[0].size_bytes, failure);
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
    /*
     * Only the user's own "discard" lets trims make holes in the store. Weir adds that mount option later in any case,
     * but only to free memory.
     */
    settings->disks[0].discard |= mounting_options_discard(request->device.options);
    if (settings->disks[0].discard)
        attach_request_note(request, "discard", "true");
    rights_plan_without_shield(settings, &request->device);
    return server_start_in_background(settings, failure);
}

#define QUOTED "\"%.200s\""

static int parse_driver(struct device_settings *device, const char *text, struct failure *failure)
{
    const struct driver *driver = driver_find(text);
    device->driver = driver ? driver->name : NULL;
    device->alone = driver && driver->in_kernel;
    if (driver || strcmp(text, "auto") == 0)
        return 0;
    char names[64] = "auto";
    for (size_t i = 0; (driver = driver_at(i)); i++)
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", driver_at(i + 1) ? ", " : " or ",
                       driver->name);
    return fail(failure, EINVAL, "--via: " QUOTED " is not a block driver; choose %s", text, names);
}

static int parse_filesystem(struct device_settings *device, const char *text, struct failure *failure)
{
    device->filesystem = filesystem_find_type(text);
    if (!device->filesystem)
        return fail(failure, EINVAL, "--fs: cannot make " QUOTED "; choose ext4 or xfs, or leave --fs out", text);
    return 0;
}

static bool parse_number(const char *text, int base, unsigned long most, unsigned *number)
{
    char *end;
    unsigned long value = strtoul(text, &end, base);
    *number = (unsigned)value;
    return text[0] >= '0' && text[0] <= '9' && !*end && value <= most;
}

/* As for chown: USER, USER:GROUP, :GROUP, or USER: for the user's own group. */
static int parse_owner(struct device_settings *device, const char *text, struct failure *failure)
{
    const char *colon = strchrnul(text, ':');
    char name[LOGIN_NAME_MAX];
    (void)snprintf(name, sizeof name, "%.*s", (int)(colon - text), text);
    const struct passwd *user = getpwnam(name);
    if (user)
        device->owner = user->pw_uid;
    else if ((name[0] || !colon[0] || !colon[1]) && !parse_number(name, 10, KEEP_OWNER - 1, &device->owner))
        return fail(failure, EINVAL, "--owner: there is no user " QUOTED "; give USER or USER:GROUP", name);
    if (!colon[0])
        return 0;
    if (!colon[1] && user) {
        device->group = user->pw_gid;
        return 0;
    }
    const struct group *group = getgrnam(colon + 1);
    if (group)
        device->group = group->gr_gid;
    else if (!parse_number(colon + 1, 10, KEEP_GROUP - 1, &device->group))
        return fail(failure, EINVAL, "--owner: there is no group " QUOTED "; give USER or USER:GROUP", colon + 1);
    return 0;
}

static int parse_mode(struct device_settings *device, const char *text, struct failure *failure)
{
    if (!parse_number(text, 8, ALLPERMS, &device->mode))
        return fail(failure, EINVAL, "--mode: " QUOTED " is not an octal mode; give one such as 755 or 1777", text);
    return 0;
}

static int parse_partition(struct device_settings *device, const char *text, struct failure *failure)
{
    if (!parse_number(text, 10, PARTITION_MAX_NUMBER, &device->partition) || device->partition == 0)
        return fail(failure, EINVAL, "--partition: " QUOTED " is not the number of a partition; give one from 1 to %d",
                    text, PARTITION_MAX_NUMBER);
    return 0;
}

static int add_mount_options(struct device_settings *device, const char *text, struct failure *failure)
{
    size_t used = strlen(device->options), room = sizeof device->options - used;
    if ((size_t)snprintf(device->options + used, room, "%s%s", used && text[0] ? "," : "", text) >= room)
        return fail(failure, EINVAL, "-o: the options are too long; give under %d bytes", MOUNT_OPTIONS_MAX);
    return 0;
}

static int allow_mkfs(struct device_settings *device, const char *text, struct failure *failure)
{
    (void)text;
    (void)failure;
    device->mkfs = true;
    return 0;
}

static int allow_erasing(struct device_settings *device, const char *text, struct failure *failure)
{
    (void)text;
    (void)failure;
    device->force = true;
    return 0;
}

static const struct device_option {
    struct flag flag;
    int (*parse)(struct device_settings *device, const char *text, struct failure *failure);
} options[] = {
    {{"via", "DRIVER", "auto (default), ublk, fuse, or kernel (memory disks only)"}, parse_driver},
    {{"partition", "N", "the file system is on that partition"}, parse_partition},
    {{"fs", "TYPE", "ext4 (default) or xfs"}, parse_filesystem},
    {{"mkfs", NULL, "make a file system on a store that exists"}, allow_mkfs},
    {{"force", NULL, "let --mkfs erase whatever the store holds"}, allow_erasing},
    {{"owner", "USER[:GROUP]", "of the top folder"}, parse_owner},
    {{"mode", "MODE", "of the top folder, such as 1777"}, parse_mode},
    {{"options", "LIST", "or -o LIST: as for mount(8), such as noatime"}, add_mount_options},
};
enum { ATTACH_OPTION_COUNT = 1 }; /* the rest are for mounting */
_Static_assert(SETTINGS_MAX + COUNT_OF(options) <= FLAGS_MAX, "every option is a flag");

static const struct device_option *find_option(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(options); i++)
        if (strcmp(name, options[i].flag.name) == 0)
            return &options[i];
    return NULL;
}

bool attach_request_has_option(const char *name, bool *has_value)
{
    const struct device_option *option = find_option(name);
    const struct setting *setting = settings_find(name);
    *has_value = option ? option->flag.value_name != NULL : setting && setting->value_name;
    return option || setting;
}

struct flag attach_request_flag(const char *name)
{
    const struct device_option *option = find_option(name);
    const struct setting *setting = settings_find(name);
    return option ? option->flag : (struct flag){setting->name, setting->value_name, setting->help};
}

void attach_request_note(struct attach_request *request, const char *name, const char *value)
{
    char *list = request->device.disk_options;
    size_t used = strlen(list), room = sizeof request->device.disk_options - used;
    if ((size_t)snprintf(list + used, room, "%s=%s\n", name, value ? value : "true") >= room)
        list[used] = '\0'; /* it does not fit, so a remount that names this option will be refused */
}

int attach_request_set(struct attach_request *request, const char *name, const char *value, struct failure *failure)
{
    const struct device_option *option = find_option(name);
    int error = option ? option->parse(&request->device, value, failure) : 0;
    /* --force is also a setting of the server, because making a new stripe needs it before mkfs does. */
    if (!error && (!option || settings_find(name)))
        error = settings_set(&request->settings, name, value, failure);
    if (error || strcmp(name, "options") == 0)
        return error;

    /* A size can be written in many ways, so it is noted in bytes for a remount to compare. */
    char bytes[32];
    (void)snprintf(bytes, sizeof bytes, "%ju", (uintmax_t)request->settings.disks[0].size_bytes);
    attach_request_note(request, name, strcmp(name, "size") == 0 ? bytes : value);
    return 0;
}

static int take_flag(void *request, const char *name, const char *value, struct failure *failure)
{
    return attach_request_set(request, name, value, failure);
}

static int read_command_line(struct attach_request *request, const struct command *command, bool mounts, int argc,
                             char **argv, struct failure *failure)
{
    struct flag flags[FLAGS_MAX];
    struct arguments arguments = {.command = command,
                                  .flags = flags,
                                  .take_flag = take_flag,
                                  .context = request,
                                  .abbreviated = mounts ? "options" : NULL};
    for (size_t i = 0; i < (mounts ? COUNT_OF(options) : ATTACH_OPTION_COUNT); i++)
        flags[arguments.flag_count++] = options[i].flag;
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (!mounts || !find_option(setting->name))
            flags[arguments.flag_count++] = (struct flag){setting->name, setting->value_name, setting->help};

    int error = arguments_parse(&arguments, argc, argv, failure);
    if (!error && mounts && arguments.operand_count == 0)
        return fail(failure, EINVAL, "mount needs a folder to mount on; see \"weir mount --help\"");
    if (!error && mounts)
        error = attach_request_set_directory(request, arguments.operands[--arguments.operand_count], failure);
    for (int i = 0; i < arguments.operand_count && !error; i++)
        error = attach_request_set(request, "store", arguments.operands[i], failure);
    return error;
}

int attach_request_run(const struct command *command, bool mounts, int argc, char **argv, struct failure *failure)
{
    struct attach_request request = {0};
    int error = attach_request_init(&request, failure);
    if (!error)
        error = read_command_line(&request, command, mounts, argc, argv, failure);
    if (!error)
        error = attach_request_start(&request, failure);
    settings_free(&request.settings);
    return error;
}

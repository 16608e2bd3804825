/* Reading the options that `weir attach` and `weir mount` have beside those of `weir serve`. */
#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/arguments/arguments.h"
#include "cli/attach/attach.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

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
    return fail(failure, EINVAL, "--via: " QUOTED " is not a route; choose %s", text, names);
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
    {{"via", "ROUTE", "auto (default), ublk, fuse, or kernel (memory disks only)"}, parse_driver},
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

void attach_request_note(struct attach_request *request, const char *name, const char *value)
{
    char *list = request->device.disk_options;
    size_t used = strlen(list), room = sizeof request->device.disk_options - used;
    if ((size_t)snprintf(list + used, room, "%s=%s\n", name, value ? value : "true") >= room)
        list[used] = '\0'; /* a remount that names this one will be refused */
}

int attach_request_set(struct attach_request *request, const char *name, const char *value, struct failure *failure)
{
    const struct device_option *option = find_option(name);
    int error = option ? option->parse(&request->device, value, failure) : 0;
    /* --force is in both tables: a new stripe needs it before mkfs does. */
    if (!error && (!option || settings_find(name)))
        error = settings_set(&request->settings, name, value, failure);
    if (error || strcmp(name, "options") == 0)
        return error;

    /* A size can be written in many ways. */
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

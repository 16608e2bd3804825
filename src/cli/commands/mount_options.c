/*
 * Turns a line of fstab into a request for a disk. It also takes the options of tmpfs, so that a line for tmpfs needs
 * only a new type. docs/reference/fstab.md has the rules.
 */
#include "cli/commands/internal.h"

#include "base/base.h"
#include "blockdev/blockdev.h"

#include <errno.h>
#include <libmount.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PAGE_BYTES (4 * KIB)

bool mount_line_is_memory(const struct mount_line *line)
{
    return strcmp(line->source, "none") == 0 || strcmp(line->source, "memory") == 0 ||
           strcmp(line->source, "tmpfs") == 0;
}

bool mount_line_has(const struct mount_line *line, const char *name)
{
    return mnt_optstr_get_option(line->options, name, NULL, NULL) == 0;
}

/*
 * Takes one option of tmpfs for a memory disk. The value is never empty. For an option that cannot be honoured, it
 * returns -ENOTSUP with only the cause and the remedy, and the caller adds the name of the option.
 */
typedef int tmpfs_taker(struct attach_request *request, const char *value, struct failure *failure);

static int set_bytes(struct attach_request *request, const char *name, uint64_t bytes, struct failure *failure)
{
    char text[32];
    (void)snprintf(text, sizeof text, "%juB", (uintmax_t)bytes);
    return attach_request_set(request, name, text, failure);
}

/* As tmpfs reads a count: 400k is 400 times 1024. */
static int parse_count(const char *name, const char *text, uint64_t most, uint64_t *count, struct failure *failure)
{
    if (units_parse_size(text, count, failure) < 0 || *count > most)
        return fail(failure, EINVAL, "%s: \"%.64s\" is not a count up to %ju; give one such as 400k", name, text,
                    (uintmax_t)most);
    return *count ? 0 : fail(failure, ENOTSUP, "a disk cannot be unlimited; give a number");
}

static int take_size(struct attach_request *request, const char *value, struct failure *failure)
{
    uint64_t bytes;
    if (units_parse_size(value, &bytes, failure) < 0)
        return attach_request_set(request, "size", value, failure); /* a percentage, or a mistake to explain */
    if (bytes == 0)
        return fail(failure, ENOTSUP, "a disk cannot be unlimited; give a size such as 1G or 50%%");
    return set_bytes(request, "size", round_up(bytes, PAGE_BYTES), failure);
}

static int take_block_count(struct attach_request *request, const char *value, struct failure *failure)
{
    uint64_t count, page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    int error = parse_count("nr_blocks", value, DISK_MAX_BYTES / page_bytes, &count, failure);
    return error ? error : set_bytes(request, "size", count * page_bytes, failure);
}

static int take_inode_count(struct attach_request *request, const char *value, struct failure *failure)
{
    uint64_t count;
    int error = parse_count("nr_inodes", value, INT32_MAX, &count, failure);
    if (error)
        return error;
    request->device.inode_count = count;
    attach_request_note(request, "nr_inodes", value);
    return 0;
}

static int take_user(struct attach_request *request, const char *value, struct failure *failure)
{
    if (strchr(value, ':'))
        return fail(failure, EINVAL, "uid: \"%.200s\" is not a user; give the group with gid=", value);
    return attach_request_set(request, "owner", value, failure);
}

static int take_group(struct attach_request *request, const char *value, struct failure *failure)
{
    char owner[LOGIN_NAME_MAX + 1];
    (void)snprintf(owner, sizeof owner, ":%s", value);
    return attach_request_set(request, "owner", owner, failure);
}

static int take_huge(struct attach_request *request, const char *value, struct failure *failure)
{
    (void)request;
    return strcmp(value, "never") == 0 ? 0 : fail(failure, ENOTSUP, "Weir has no huge-page policy; leave it out");
}

static int take_numa_policy(struct attach_request *request, const char *value, struct failure *failure)
{
    (void)request;
    return strcmp(value, "default") == 0 ? 0 : fail(failure, ENOTSUP, "Weir has no NUMA policy; leave it out");
}

static int take_no_swap(struct attach_request *request, const char *value, struct failure *failure)
{
    return attach_request_set(request, "wired", value, failure);
}

/* The inode numbers of ext4 have 32 bits, which satisfies both inode32 and inode64. */
static int take_inode_width(struct attach_request *request, const char *value, struct failure *failure)
{
    (void)request;
    (void)value;
    (void)failure;
    return 0;
}

/* These options are refused here, because ext4 would accept some of them and do nothing. */
static int refuse_feature(struct attach_request *request, const char *value, struct failure *failure)
{
    (void)request;
    (void)value;
    return fail(failure, ENOTSUP, "a memory disk's file system is made without that feature; leave it out");
}

static const struct tmpfs_option {
    const char *name;
    tmpfs_taker *take;
    enum { SWITCH, VALUE, EITHER } form;
    enum { ONLY_TMPFS, ALSO_XFS, ALSO_XFS_AND_EXT4 } known_to;
} tmpfs_options[] = {
    {"size", take_size, VALUE, ONLY_TMPFS},
    {"nr_blocks", take_block_count, VALUE, ONLY_TMPFS},
    {"nr_inodes", take_inode_count, VALUE, ONLY_TMPFS},
    {"uid", take_user, VALUE, ONLY_TMPFS},
    {"gid", take_group, VALUE, ONLY_TMPFS},
    {"huge", take_huge, VALUE, ONLY_TMPFS},
    {"mpol", take_numa_policy, VALUE, ONLY_TMPFS},
    {"noswap", take_no_swap, SWITCH, ONLY_TMPFS},
    {"inode32", take_inode_width, SWITCH, ALSO_XFS},
    {"inode64", take_inode_width, SWITCH, ALSO_XFS},
    {"quota", refuse_feature, SWITCH, ALSO_XFS_AND_EXT4},
    {"usrquota", refuse_feature, SWITCH, ALSO_XFS_AND_EXT4},
    {"grpquota", refuse_feature, SWITCH, ALSO_XFS_AND_EXT4},
    {"usrquota_block_hardlimit", refuse_feature, VALUE, ONLY_TMPFS},
    {"usrquota_inode_hardlimit", refuse_feature, VALUE, ONLY_TMPFS},
    {"grpquota_block_hardlimit", refuse_feature, VALUE, ONLY_TMPFS},
    {"grpquota_inode_hardlimit", refuse_feature, VALUE, ONLY_TMPFS},
    {"casefold", refuse_feature, EITHER, ONLY_TMPFS},
    {"strict_encoding", refuse_feature, SWITCH, ONLY_TMPFS},
};

/*
 * Returns NULL for an option that is left to the file system. ext4's quota options only allow quotas to be turned on
 * later, so on a line that was written for tmpfs they would not do what was meant.
 */
static const struct tmpfs_option *find_tmpfs_option(const struct mount_line *line, const struct attach_request *request,
                                                    const char *name)
{
    bool is_xfs = request->device.filesystem && strcmp(request->device.filesystem, "xfs") == 0;
    for (const struct tmpfs_option *option = tmpfs_options; option < tmpfs_options + COUNT_OF(tmpfs_options);
         option++) {
        if (strcmp(name, option->name) != 0)
            continue;
        if (is_xfs)
            return option->known_to == ONLY_TMPFS ? option : NULL;
        return option->known_to == ALSO_XFS_AND_EXT4 && strcmp(line->source, "tmpfs") != 0 ? NULL : option;
    }
    return NULL;
}

struct mount_option {
    char text[PATH_MAX + 64]; /* as it was written */
    char name[64];
    char value[PATH_MAX + 64]; /* without its quotes; "true" if it has none */
    bool has_value;
};

/* Returns 1, or 0 at the end of the list. */
static int next_option(char **list, struct mount_option *option, struct failure *failure)
{
    char *name, *value;
    size_t name_length, value_length;
    int result = mnt_optstr_next_option(list, &name, &name_length, &value, &value_length);
    if (result > 0 && !**list)
        return 0;
    if (result != 0)
        return fail(failure, EINVAL, "cannot read the options from %.200s on; check the quotes", *list);
    size_t length = value ? (size_t)(value - name) + value_length : name_length;
    if (length >= sizeof option->text)
        return fail(failure, EINVAL, "the option %.40s... is too long", name);
    (void)snprintf(option->text, sizeof option->text, "%.*s", (int)length, name);
    (void)snprintf(option->name, sizeof option->name, "%.*s", (int)name_length, name);
    option->has_value = value != NULL;
    if (value && value_length >= 2 && value[0] == '"' && value[value_length - 1] == '"') {
        value++;
        value_length -= 2;
    }
    (void)snprintf(option->value, sizeof option->value, "%.*s", value ? (int)value_length : 4, value ? value : "true");
    return 1;
}

static int check_form(const struct mount_option *option, bool needs_value, struct failure *failure)
{
    if (needs_value == option->has_value && option->value[0])
        return 0;
    return fail(failure, EINVAL, "the option %s %s", option->name, needs_value ? "needs a value" : "takes no value");
}

static int take_tmpfs_option(const struct mount_line *line, struct attach_request *request,
                             const struct tmpfs_option *known, const struct mount_option *option,
                             struct failure *failure)
{
    int error = known->form == EITHER ? 0 : check_form(option, known->form == VALUE, failure);
    if (!error)
        error = known->take(request, option->value, failure);
    if (error != -ENOTSUP)
        return error;
    struct failure cause = *failure;
    fail(failure, ENOTSUP, "the option %.200s cannot be honoured: %s", option->text, cause.text);
    if (!line->sloppy)
        return error;
    log_line("%s", failure->text);
    return 0;
}

static int take_option(const struct mount_line *line, struct attach_request *request, const struct mount_option *option,
                       struct failure *failure)
{
    const struct tmpfs_option *known =
        mount_line_is_memory(line) ? find_tmpfs_option(line, request, option->name) : NULL;
    if (known)
        return take_tmpfs_option(line, request, known, option, failure);

    /*
     * Two names are passed on as mount options although Weir has them too. A bare "owner" is an option of mount(8).
     * "discard" is one of the file system, and attach_request_start looks for it among those.
     */
    bool needs_value;
    if (!attach_request_has_option(option->name, &needs_value) || strcmp(option->text, "owner") == 0 ||
        strcmp(option->name, "discard") == 0)
        return attach_request_set(request, "options", option->text, failure);
    int error = check_form(option, needs_value, failure);
    return error ? error : attach_request_set(request, option->name, option->value, failure);
}

/* The type of the file system is read in a first pass, since it decides what some of the other options mean. */
static int take_pass(const struct mount_line *line, struct attach_request *request, bool takes_type,
                     struct failure *failure)
{
    char *rest = (char *)line->options; /* libmount only moves the pointer */
    struct mount_option option;
    int result;
    while ((result = next_option(&rest, &option, failure)) > 0) {
        bool is_type = strcmp(option.name, "fs") == 0;
        int error = is_type == takes_type ? take_option(line, request, &option, failure) : 0;
        if (error)
            return error;
    }
    return result;
}

int mount_line_take_options(const struct mount_line *line, struct attach_request *request, struct failure *failure)
{
    int error = take_pass(line, request, true, failure);
    return error ? error : take_pass(line, request, false, failure);
}

static int take_memory_defaults(const struct mount_line *line, struct attach_request *request, struct failure *failure)
{
    struct disk_settings *disk = &request->settings.disks[0];
    if (request->settings.config_path || disk->store_count > 0)
        return 0;
    int error = 0;
    if (strcmp(line->source, "tmpfs") == 0 && request->device.mode == KEEP_MODE)
        error = attach_request_set(request, "mode", "1777", failure);
    if (!error && disk->size_bytes == 0)
        error = attach_request_set(request, "size", "50%", failure);
    /* As with tmpfs, the disk may take as much memory as its size, with no further option. */
    disk->budget_is_size = request->settings.memory_bytes == 0 && !disk->spill_path;
    if (!error && disk->budget_is_size)
        error = set_bytes(request, "memory", settings_memory_to_hold(disk, disk->size_bytes), failure);
    return error;
}

/* tmpfs takes any word as its source, so such a word must not become the name of a new file. */
static bool is_ambiguous(const char *source)
{
    return !strpbrk(source, "/.:") && access(source, F_OK) < 0;
}

/* The source is the first member of a stripe, and those that the options have named follow it. */
static int take_first_store(struct attach_request *request, const char *source, struct failure *failure)
{
    int error = attach_request_set(request, "store", source, failure);
    if (error)
        return error;
    struct disk_settings *disk = &request->settings.disks[0];
    char *first = disk->stores[disk->store_count - 1];
    memmove(disk->stores + 1, disk->stores, (disk->store_count - 1) * sizeof *disk->stores);
    disk->stores[0] = first;
    return 0;
}

int mount_line_take_source(const struct mount_line *line, struct attach_request *request, struct failure *failure)
{
    if (mount_line_is_memory(line))
        return take_memory_defaults(line, request, failure);
    if (is_ambiguous(line->source))
        return fail(
            failure, EINVAL,
            "the source \"%.200s\" is ambiguous, as it names no file; write tmpfs or none for a memory disk, or "
            "a path such as ./%.200s for a store",
            line->source, line->source);
    int error = take_first_store(request, line->source, failure);
    if (!error && mounting_options_are_read_only(line->options))
        error = attach_request_set(request, "read-only", "true", failure);
    return error;
}

/*
 * Works from the files in the run folder, without asking any server. It finds a disk by its block device or its mount,
 * describes the disks that are down, and clears up after them.
 */
#include "cli/client/internal.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "export/direct/direct.h"
#include "server/control/control.h"
#include "server/daemon/daemon.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef bool matcher(const struct attachment *attachment, const char *wanted);

static bool has_name(const struct attachment *attachment, const char *name)
{
    return strcmp(attachment->name.text, name) == 0;
}

static bool has_tag(const struct attachment *attachment, const char *tag)
{
    return strcmp(attachment->tag, tag) == 0;
}

static bool has_device(const struct attachment *attachment, const char *path)
{
    return strcmp(attachment->device, path) == 0 && driver_device_exists(attachment);
}

static bool is_mounted_on(const struct attachment *attachment, const char *path)
{
    return driver_device_exists(attachment) && mounting_is_at(attachment, path);
}

static bool was_mounted_on(const struct attachment *attachment, const char *path)
{
    return path[0] && strcmp(attachment->directory, path) == 0;
}

struct search {
    matcher *matches;
    const char *wanted;
    struct attached *found;
};

static int consider(const struct attachment *attachment, bool abandoned, void *context)
{
    struct search *search = context;
    if (!search->matches(attachment, search->wanted))
        return 0;
    *search->found = (struct attached){*attachment, abandoned};
    return 1;
}

static bool find(const struct run_folder *folder, matcher *matches, const char *wanted, struct attached *found)
{
    return attachment_walk(folder, consider, &(struct search){matches, wanted, found});
}

bool attached_find_mounted(const struct run_folder *folder, const char *real_path, struct attached *found)
{
    return find(folder, is_mounted_on, real_path, found);
}

static int consider_live(const struct attachment *attachment, bool abandoned, void *search)
{
    return !abandoned && driver_device_exists(attachment) && consider(attachment, abandoned, search);
}

bool attached_find_device_of(const struct run_folder *folder, const char *name, struct attached *found)
{
    return attachment_walk(folder, consider_live, &(struct search){has_name, name, found});
}

bool attached_find_by_path(const struct run_folder *folder, const char *path, struct attached *found)
{
    char real_path[PATH_MAX];
    if (realpath(path, real_path))
        path = real_path;
    return find(folder, has_device, path, found) || find(folder, is_mounted_on, path, found) ||
           find(folder, was_mounted_on, path, found);
}

static void remove_dead_socket(const char *path)
{
    int fd = listener_connect_unix(path, SOCK_NONBLOCK);
    if (fd >= 0)
        close(fd);
    if (fd == -ECONNREFUSED)
        unlink(path);
}

/*
 * Removes a dead server's sockets, and its log if that is empty. The name is claimed first, which shows that the files
 * are not a newer server's.
 */
static void remove_run_files(const struct run_folder *folder, const char *name)
{
    static const char *const suffixes[] = {CONTROL_SUFFIX, DIRECT_SUFFIX, ".nbd", ".shared.nbd"};
    struct name_claim claim;
    struct failure ignored;
    if (name_claim(folder, name, &claim, &ignored) < 0)
        return;
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        remove_dead_socket(run_folder_path(folder, name, suffixes[i]).text);
    struct run_path log = run_folder_path(folder, name, ".log");
    daemon_close_log(&log);
    name_release(folder, &claim);
}

static int clear_device(const struct run_folder *folder, const struct attachment *attachment, bool force,
                        struct failure *failure)
{
    driver_cut_off(attachment);
    struct failure cause;
    if (driver_take_down(attachment, force, &cause) < 0)
        return fail(failure, EBUSY, "cannot clear up after \"%s\": %s", attachment->name.text, cause.text);
    attachment_forget(attachment, folder);
    return 0;
}

static void clear_name(const struct run_folder *folder, const char *name)
{
    remove_run_files(folder, name);
    log_line("cleared up after \"%s\", whose server had ended; what it had not written is lost", name);
}

struct clearing {
    const struct run_folder *folder;
    const char *name;
    bool force;
    struct failure *failure;
};

static int clear_if_named(const struct attachment *attachment, bool abandoned, void *context)
{
    const struct clearing *clearing = context;
    if (!abandoned || !has_name(attachment, clearing->name))
        return 0;
    return clear_device(clearing->folder, attachment, clearing->force, clearing->failure);
}

int attached_clear_up(const struct run_folder *folder, const char *name, bool force, struct failure *failure)
{
    int error = attachment_walk(folder, clear_if_named, &(struct clearing){folder, name, force, failure});
    if (!error)
        clear_name(folder, name);
    return error;
}

int attached_evict(const struct run_folder *folder, const char *name, struct failure *failure)
{
    struct attached found;
    int error = attached_find_device_of(folder, name, &found) ? clear_device(folder, &found.record, true, failure) : 0;
    if (error)
        return error;
    /* The lock file goes last, because a new server may take the name from then on. */
    static const char *const suffixes[] = {CONTROL_SUFFIX, DIRECT_SUFFIX, ".nbd", LOCK_SUFFIX};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        unlink(run_folder_path(folder, name, suffixes[i]).text);
    clear_name(folder, name);
    return 0;
}

int attached_refuse_unknown(const char *target, struct failure *failure)
{
    if (strchr(target, '/'))
        return fail(failure, ENOENT, "%.500s is no disk's mount or device; \"weir list\" shows those that are", target);
    return fail(failure, ENOENT, "no disk named \"%.200s\" is running; \"weir list\" shows those that are", target);
}

int attached_resolve_stop(const char *target, bool force, struct disk_name *name, struct failure *failure)
{
    struct run_folder folder;
    int error = run_folder_find(&folder, false, failure);
    if (error)
        return error;
    (void)snprintf(name->text, sizeof name->text, "%s", target);
    if (name_is_running(&folder, target))
        return 1;
    struct attached found;
    if (name_is_abandoned(&folder, target) || (find(&folder, has_name, target, &found) && found.abandoned))
        return attached_clear_up(&folder, target, force, failure);
    if (!find(&folder, has_tag, target, &found) && !attached_find_by_path(&folder, target, &found))
        return attached_refuse_unknown(target, failure);

    *name = found.record.name;
    if (!found.abandoned)
        return 1;
    error = clear_device(&folder, &found.record, force, failure);
    if (!error)
        clear_name(&folder, name->text);
    return error;
}

static json_t *find_by(const json_t *statuses, const char *key, const char *text)
{
    for (size_t i = 0; i < json_array_size(statuses); i++)
        if (strcmp(report_text(json_array_get(statuses, i), key), text) == 0)
            return json_array_get(statuses, i);
    return NULL;
}

static json_t *describe(const char *name)
{
    struct failure trouble;
    fail(&trouble, ENOENT, "its server was killed; run \"weir stop %s\" to clear up after it", name);
    return json_pack("{so ss so}", "name", json_text(name), "state", "down", "trouble", json_text(trouble.text));
}

struct survey {
    const struct run_folder *folder;
    json_t *statuses;
};

static int append_device(const struct attachment *attachment, bool abandoned, void *context)
{
    const struct survey *survey = context;
    if (!abandoned || !driver_device_exists(attachment))
        return 0;
    const char *name = attachment->name.text;
    bool is_taken = name_is_running(survey->folder, name) || find_by(survey->statuses, "name", name);
    json_t *status = describe(is_taken ? attachment->tag : name);
    json_object_set_new(status, "route", json_text(attachment->driver));
    json_object_set_new(status, "device", json_text(attachment->device));
    json_object_set_new(status, "mount_point",
                        attachment->directory[0] ? json_text(attachment->directory) : json_null());
    json_array_append_new(survey->statuses, status);
    return 0;
}

/* A server that is starting has a lock file for a moment before it holds the lock, but no control socket yet. */
static bool has_served(const struct run_folder *folder, const char *name)
{
    return access(run_folder_path(folder, name, CONTROL_SUFFIX).text, F_OK) == 0 && name_is_abandoned(folder, name);
}

void down_append(const struct run_folder *folder, json_t *statuses)
{
    attachment_walk(folder, append_device, &(struct survey){folder, statuses});
    struct disk_name *names;
    struct failure ignored;
    int count = run_folder_list_abandoned(folder, &names, &ignored);
    for (int i = 0; i < count; i++)
        if (has_served(folder, names[i].text) && !find_by(statuses, "name", names[i].text))
            json_array_append_new(statuses, describe(names[i].text));
    free(names);
}

json_t *down_find(const struct run_folder *folder, const char *target)
{
    json_t *statuses = json_array();
    down_append(folder, statuses);
    struct attached found;
    json_t *status = find_by(statuses, "name", target);
    if (strchr(target, '/') && attached_find_by_path(folder, target, &found) && driver_device_exists(&found.record))
        status = find_by(statuses, "device", found.record.device);
    json_incref(status);
    json_decref(statuses);
    return status;
}

bool down_is(const json_t *status)
{
    return strcmp(report_text(status, "state"), "down") == 0;
}

int down_refuse(const json_t *status, struct failure *failure)
{
    return fail(failure, ENOENT, "\"%s\" is down: %s", report_text(status, "name"), report_text(status, "trouble"));
}

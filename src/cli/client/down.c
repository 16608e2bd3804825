#include "cli/client/down.h"

#include "cli/client/attached.h"
#include "cli/client/report.h"
#include "runtime/runtime.h"
#include "server/control/control.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* Calls to systemd's system manager over D-Bus: starting a scope, and asking about units and jobs. */
#include "server/daemon/internal.h"

#include "base/base.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <systemd/sd-login.h>
#include <unistd.h>

#define SERVICE "org.freedesktop.systemd1"
#define OBJECT "/org/freedesktop/systemd1"
#define MANAGER SERVICE ".Manager"

/* How long systemd may take to move a process, and how often that is checked. */
#define MOVE_TIMEOUT_NS (25 * SECOND_NS)
enum { MOVE_POLL_US = 2000 };

int unit_names_add(struct unit_names *list, const char *name)
{
    char **names = reallocarray(list->names, list->count + 2, sizeof *names);
    if (!names)
        return -ENOMEM;
    list->names = names;
    names[list->count] = strdup(name);
    if (!names[list->count])
        return -ENOMEM;
    names[++list->count] = NULL;
    return 0;
}

bool unit_names_contain(const struct unit_names *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->names[i], name) == 0)
            return true;
    return false;
}

void unit_names_free(struct unit_names *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->names[i]);
    free(list->names);
    *list = (struct unit_names){0};
}

/* A manager outside this PID namespace would take our process ids for those of other processes. */
static bool peer_is_init(sd_bus *bus)
{
    return socket_peer_pid(sd_bus_get_fd(bus)) == 1;
}

int manager_connect(sd_bus **bus)
{
    *bus = NULL;
    int result = sd_bus_new(bus);
    if (result >= 0)
        result = sd_bus_set_address(*bus, "unix:path=/run/systemd/private");
    if (result >= 0)
        result = sd_bus_start(*bus);
    if (result >= 0 && !peer_is_init(*bus))
        result = -ESRCH;
    if (result < 0)
        *bus = sd_bus_close_unref(*bus);
    return MIN(result, 0);
}

/* systemd adds up the values of a list property that is given more than once. */
static int append_names(sd_bus_message *call, const char *property, const struct unit_names *list)
{
    int result = 0;
    for (size_t i = 0; i < list->count && result >= 0; i++)
        result = sd_bus_message_append(call, "(sv)", property, "as", 1, list->names[i]);
    return result;
}

static int append_properties(sd_bus_message *call, const struct scope_request *request, bool with_oom_policy)
{
    const struct {
        const char *property;
        const struct unit_names *list;
    } lists[] = {
        {"After", &request->after},
        {"Before", &request->before},
        {"Conflicts", &request->conflicts},
        {"RequiresMountsFor", &request->mounts_for},
    };
    /* clang-format off */
    int result = sd_bus_message_append(call, "(sv)(sv)(sv)(sv)(sv)(sv)(sv)",
                                       "Description", "s", request->description,
                                       "PIDs", "au", 1, (uint32_t)request->pid,
                                       "Slice", "s", "system.slice",
                                       "DefaultDependencies", "b", 0,
                                       "TimeoutStopUSec", "t", UINT64_MAX,
                                       "MemoryMax", "t", request->memory_max_bytes,
                                       "CollectMode", "s", "inactive-or-failed");
    /* clang-format on */

    /* A worker that the OOM killer ends is replaced with nothing lost, so that is no reason to stop the scope. */
    if (result >= 0 && with_oom_policy)
        result = sd_bus_message_append(call, "(sv)", "OOMPolicy", "s", "continue");
    for (size_t i = 0; i < COUNT_OF(lists) && result >= 0; i++)
        result = append_names(call, lists[i].property, lists[i].list);
    return result;
}

static int ask_for_scope(sd_bus *bus, const struct scope_request *request, bool with_oom_policy,
                         struct failure *failure)
{
    sd_bus_message *call = NULL;
    sd_bus_error refusal = SD_BUS_ERROR_NULL;
    int result = sd_bus_message_new_method_call(bus, &call, SERVICE, OBJECT, MANAGER, "StartTransientUnit");

    /*
     * The dependencies are there to order the stop, so the start ignores them. At boot, a start that waited for them
     * could be waiting for the very unit that runs this server.
     */
    if (result >= 0)
        result = sd_bus_message_append(call, "ss", request->name, "ignore-dependencies");
    if (result >= 0)
        result = sd_bus_message_open_container(call, 'a', "(sv)");
    if (result >= 0)
        result = append_properties(call, request, with_oom_policy);
    if (result >= 0)
        result = sd_bus_message_close_container(call);
    if (result >= 0)
        result = sd_bus_message_append(call, "a(sa(sv))", 0);
    if (result >= 0)
        result = sd_bus_call(bus, call, 0, &refusal, NULL);
    if (result < 0)
        fail(failure, -result, "systemd refuses %s: %s", request->name,
             refusal.message ? refusal.message : strerror(-result));
    sd_bus_error_free(&refusal);
    sd_bus_message_unref(call);
    return MIN(result, 0);
}

static bool is_in_unit(pid_t pid, const char *wanted)
{
    char *unit = NULL;
    bool is_in = sd_pid_get_unit(pid, &unit) >= 0 && strcmp(unit, wanted) == 0;
    free(unit);
    return is_in;
}

int manager_start_scope(sd_bus *bus, const struct scope_request *request, struct failure *failure)
{
    /* An older systemd refuses OOMPolicy= for a scope, and never stops a scope for an OOM kill. */
    int error = ask_for_scope(bus, request, true, failure);
    if (error)
        error = ask_for_scope(bus, request, false, failure);
    if (error)
        return error;
    uint64_t deadline_ns = clock_now_ns() + MOVE_TIMEOUT_NS;
    while (!is_in_unit(request->pid, request->name)) {
        if (clock_now_ns() > deadline_ns)
            return fail(failure, ETIMEDOUT, "systemd did not start %s", request->name);
        usleep(MOVE_POLL_US);
    }
    return 0;
}

int manager_list_active(sd_bus *bus, const char *pattern, struct unit_names *list)
{
    sd_bus_message *reply = NULL;
    int result = sd_bus_call_method(bus, SERVICE, OBJECT, MANAGER, "ListUnitsByPatterns", NULL, &reply, "asas", 1,
                                    "active", 1, pattern);
    if (result >= 0)
        result = sd_bus_message_enter_container(reply, 'a', "(ssssssouso)");
    while (result >= 0) {
        const char *name;
        result =
            sd_bus_message_read(reply, "(ssssssouso)", &name, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
        if (result <= 0)
            break;
        result = unit_names_add(list, name);
    }
    sd_bus_message_unref(reply);
    return result;
}

int manager_list_after(sd_bus *bus, const char *unit, struct unit_names *list)
{
    char *object = NULL;
    sd_bus_message *reply = NULL;
    int result = sd_bus_path_encode(OBJECT "/unit", unit, &object);
    if (result >= 0)
        result = sd_bus_get_property(bus, SERVICE, object, SERVICE ".Unit", "After", NULL, &reply, "as");
    if (result >= 0)
        result = sd_bus_message_enter_container(reply, 'a', "s");
    const char *name;
    while (result >= 0 && (result = sd_bus_message_read(reply, "s", &name)) > 0)
        result = unit_names_add(list, name);
    sd_bus_message_unref(reply);
    free(object);
    return result;
}

int manager_is_shutting_down(sd_bus *bus)
{
    char *state = NULL;
    int result = sd_bus_get_property_string(bus, SERVICE, OBJECT, MANAGER, "SystemState", NULL, &state);
    if (result >= 0)
        result = strcmp(state, "stopping") == 0;
    free(state);
    return result;
}

int manager_count_running_jobs(sd_bus *bus, const char *ignored_pattern)
{
    sd_bus_message *reply = NULL;
    int result = sd_bus_call_method(bus, SERVICE, OBJECT, MANAGER, "ListJobs", NULL, &reply, "");
    if (result >= 0)
        result = sd_bus_message_enter_container(reply, 'a', "(usssoo)");
    int count = 0;
    const char *unit, *state;
    while (result >= 0 && (result = sd_bus_message_read(reply, "(usssoo)", NULL, &unit, NULL, &state, NULL, NULL)) > 0)
        count += strcmp(state, "running") == 0 && fnmatch(ignored_pattern, unit, 0) != 0;
    sd_bus_message_unref(reply);
    return result < 0 ? result : count;
}

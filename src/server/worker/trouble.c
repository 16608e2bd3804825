#include "server/worker/trouble.h"

#include "base/base.h"
#include "server/control/control.h"
#include "server/worker/status.h"

struct failure trouble_explain_sync(const struct disk_thread *disk_thread, int error)
{
    struct store_trouble trouble = disk_thread_trouble(disk_thread);
    return trouble.error ? trouble.failure : status_explain_unwritten(disk_thread, error);
}

struct failure trouble_explain_stop(const struct disk_thread *disk_thread, int error)
{
    struct failure reason;
    fail(&reason, -error,
         "cannot stop \"%s\": %s; the disk keeps its data and keeps running, so mend the store and try again, or "
         "discard the data with \"weir stop --force %s\"",
         disk_thread->name, trouble_explain_sync(disk_thread, error).text, disk_thread->name);
    return reason;
}

static void describe_store(const struct store *store, json_t *object, json_t *status)
{
    struct store_trouble trouble = lazy_store_trouble(store);
    if (!trouble.error)
        return;
    json_object_set_new(object, "health", json_string("failing"));
    json_object_set_new(object, "error", json_text(trouble.failure.text));
    json_object_set_new(object, "failing_seconds",
                        json_real((double)(clock_now_ns() - trouble.since_ns) / (double)SECOND_NS));
    json_object_set_new(status, "sync_seconds", json_null());
    const char *state = json_string_value(json_object_get(status, "state"));
    if (state && strcmp(state, "waiting") == 0)
        json_object_set_new(status, "state", json_string("failing"));
}

void trouble_describe(const struct disk_thread *disk_thread, json_t *status)
{
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        describe_store(disk_thread->stores[i], json_array_get(json_object_get(status, "stores"), i), status);
    if (disk_thread->journal)
        describe_store(disk_thread->journal, json_object_get(status, "journal"), status);
}

/* Reads values out of a disk's status. */
#include "cli/client/client.h"

#include "base/base.h"

const char *const report_operations[] = {"read", "write", "flush"};

uint64_t report_count(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

double report_seconds(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

bool report_is(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

const char *report_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

struct units_text report_size(const json_t *object, const char *key)
{
    return units_format_size(report_count(object, key));
}

struct units_text report_duration(const json_t *object, const char *key)
{
    return units_format_duration((uint64_t)(report_seconds(object, key) * (double)SECOND_NS));
}

const char *report_uri(const json_t *status)
{
    const char *uri = json_string_value(json_array_get(json_object_get(status, "uris"), 0));
    return uri ? uri : "";
}

bool report_has_answered(const json_t *status)
{
    return json_object_get(status, "stores");
}

bool report_has_stores(const json_t *status)
{
    return json_array_size(json_object_get(status, "stores")) > 0;
}

bool report_is_durable(const json_t *status)
{
    return *report_text(status, "durability");
}

double report_hit_percent(const json_t *status, const char *hit_key, const char *miss_key)
{
    uint64_t hit_bytes = report_count(status, hit_key);
    uint64_t read_bytes = hit_bytes + report_count(status, miss_key);
    return read_bytes > 0 ? 100 * (double)hit_bytes / (double)read_bytes : -1;
}

bool report_has_recent_reads(const json_t *status)
{
    return json_object_get(status, "recent_hit_bytes");
}

#include "cli/report.h"

#include "base/macros.h"

uint64_t report_count(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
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
    return units_format_duration((uint64_t)(json_number_value(json_object_get(object, key)) * (double)SECOND_NS));
}

#include "server/control/json_text.h"

#include <stdlib.h>
#include <string.h>

json_t *json_text(const char *bytes)
{
    json_t *text = json_string(bytes);
    if (text)
        return text;

    char *escaped = calloc(strlen(bytes) + 1, sizeof "\\xNN");
    if (!escaped)
        return NULL;
    char *end = escaped;
    for (const unsigned char *byte = (const unsigned char *)bytes; *byte; byte++)
        end += snprintf(end, sizeof "\\xNN", *byte < 0x80 ? "%c" : "\\x%02x", *byte);
    text = json_string(escaped);
    free(escaped);
    return text;
}

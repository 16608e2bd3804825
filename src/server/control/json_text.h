#pragma once

#include <jansson.h>

/* A JSON string from any bytes. A path need not be UTF-8; if it is not, its bytes beyond ASCII become \xNN. */
json_t *json_text(const char *bytes);

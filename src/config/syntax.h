/* An INI file as headings and keys, without their meaning. */
#pragma once

#include "base/base.h"

#include <stdio.h>

enum { CONFIG_LINE_MAX = 8192 };

struct config_listener {
    /* Text comes without comments, outer spaces and quotes. A key that stands alone has a NULL value. */
    int (*heading)(struct config_listener *listener, char *text, struct failure *failure);
    int (*key)(struct config_listener *listener, const char *key, const char *value, struct failure *failure);
    unsigned line; /* the one being read; after a failure, the one to blame */
};

/* Stops at the first failure, whose text is only the cause and the way out. */
int config_parse(FILE *file, struct config_listener *listener, struct failure *failure);

/* Cuts the spaces from both ends, and then a pair of quotes. */
char *config_unwrap(char *text);

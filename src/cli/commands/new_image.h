/* An image file that gets its name only once it is whole and durable, and that never replaces a store in use. */
#pragma once

#include "base/base.h"

#include <limits.h>

/* A plain value, which new_image_begin fills in. */
struct new_image {
    const char *text;         /* the name as the user wrote it */
    char path[PATH_MAX];      /* where it will be, with every link followed */
    char temporary[PATH_MAX]; /* its name until then; empty while it has none */
    int fd;                   /* it is empty at first */
    bool may_replace;
};

/* Refuses a name that is taken, as new_image_publish would. */
int new_image_check(const char *text, bool may_replace, struct failure *failure);

/* Whatever it returns, end with new_image_close. */
int new_image_begin(struct new_image *image, const char *text, bool may_replace, struct failure *failure);

/* Gives the file its name, durably. The caller has flushed its contents. */
int new_image_publish(struct new_image *image, struct failure *failure);

/* A file that was not published is gone afterwards. */
void new_image_close(struct new_image *image);

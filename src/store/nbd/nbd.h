/*
 * Makes a store of an export of another NBD server. That is a server which the user names by its URI, or a qemu-nbd
 * that Weir runs for an image in a format other than raw.
 */
#pragma once

#include "store/store.h"

extern const struct source_kind nbd_store_kind;

/* The kind of "qcow2:FILE" and the like. Its source's `fd` is that of the file, and its identity keeps the prefix. */
extern const struct source_kind image_store_kind;

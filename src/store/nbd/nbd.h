/* An export of another NBD server as a store, named by its URI. */
#pragma once

#include "store/store.h"

extern const struct source_kind nbd_store_kind;

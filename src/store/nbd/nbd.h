/* Makes a store of an export of another NBD server, which is named by its URI. */
#pragma once

#include "store/store.h"

extern const struct source_kind nbd_store_kind;

/* A file or a block device as a source: the kind of any STORE that no other kind recognises. */
#pragma once

#include "store/store.h"

extern const struct source_kind file_store_kind;

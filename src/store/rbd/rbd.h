/* Makes a store of an image in a Ceph cluster, which is named rbd:POOL/IMAGE. wire.h shows the processes behind it. */
#pragma once

#include "store/store.h"

extern const struct source_kind rbd_store_kind;

/* An image of a Ceph cluster as a store, named rbd:POOL/IMAGE. rbd_wire.h shows the parts. */
#pragma once

#include "store/store.h"

extern const struct source_kind rbd_store_kind;

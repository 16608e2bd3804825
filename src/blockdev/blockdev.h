#pragma once

#include "blockdev/attachment.h"
#include "blockdev/filesystem.h"
#include "blockdev/loopdev.h"
#include "blockdev/mount_sweep.h"
#include "blockdev/mounting.h"
#include "blockdev/page_cache.h"
#include "blockdev/partitions.h"
#include "blockdev/rights.h"
#include "blockdev/users.h"

#pragma once

#include "core/arena/arena_inner.h"
#include "core/arena/index.h"
#include "core/arena/lease.h"
#include "core/arena/reader.h"
#include "core/arena/references.h"

#pragma once

#include "core/cache/cache_inner.h"
#include "core/cache/interface.h"

#pragma once

#include "core/cache/budget.h"
#include "core/cache/cache_inner.h"
#include "core/cache/pageout_policy.h"
#include "core/cache/ranges.h"

#pragma once

#include "store/pacing/health.h"
#include "store/pacing/pacing_inner.h"
#include "store/pacing/queue.h"

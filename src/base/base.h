#pragma once

#include "base/acceptor.h"
#include "base/clock.h"
#include "base/failure.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/macros.h"
#include "base/memory_limit.h"
#include "base/passing.h"
#include "base/percent.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "base/units.h"

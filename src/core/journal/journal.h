#pragma once

#include "core/journal/format.h"
#include "core/journal/recovery.h"

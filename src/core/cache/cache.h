#pragma once

#include "core/cache/state.h"
#include "core/cache/interface.h"

#pragma once

#include "server/control/control_inner.h"
#include "server/control/json_text.h"

#define CONTROL_SUFFIX ".control"

#pragma once

#include "server/frontend/driver.h"
#include "server/frontend/frontends.h"
#include "server/frontend/helper_process.h"

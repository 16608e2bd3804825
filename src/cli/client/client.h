#pragma once

#include "cli/client/attached.h"
#include "cli/client/client_inner.h"
#include "cli/client/down.h"
#include "cli/client/force.h"
#include "cli/client/report.h"

#pragma once

#include "server/daemon/background.h"
#include "server/daemon/scopes.h"

#pragma once

#include "export/ublk/server.h"
#include "export/ublk/wire.h"

#pragma once

#include "export/nbd/server.h"
#include "export/nbd/tls.h"

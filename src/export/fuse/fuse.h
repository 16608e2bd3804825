#pragma once

#include "export/fuse/server.h"

#pragma once

#include "export/direct/message.h"
#include "export/direct/server.h"

#pragma once

#include "cli/commands/attach_request.h"
#include "cli/commands/mount_helper.h"

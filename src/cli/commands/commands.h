#pragma once

#include "cli/attach/attach.h"
#include "cli/commands/mount_helper.h"

#pragma once

#include "cli/arguments/arguments_inner.h"
#include "cli/arguments/command.h"

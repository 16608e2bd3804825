#pragma once

#include "runtime/disk_table.h"
#include "runtime/disk_thread.h"
#include "runtime/engine.h"
#include "runtime/resources.h"
#include "runtime/spill.h"

#pragma once

#include "core/writeback/writeback.h"

#pragma once

#include "config/device_settings.h"
#include "config/file.h"
#include "config/footprint.h"
#include "config/settings.h"

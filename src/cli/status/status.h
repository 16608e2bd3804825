#pragma once

#include "cli/status/report_words.h"
#include "cli/status/table.h"

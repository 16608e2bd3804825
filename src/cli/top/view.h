/* The screen of `weir top`: a row for each disk, and below them the chosen one in full. */
#pragma once

#include "cli/top/history.h"

void view_draw(const struct history *history, size_t chosen);

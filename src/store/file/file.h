#pragma once

#include "store/file/file_inner.h"
#include "store/file/source.h"

#pragma once

#include "runtime/run_folder/listener.h"
#include "runtime/run_folder/promise.h"
#include "runtime/run_folder/run_folder_inner.h"

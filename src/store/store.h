#pragma once

#include "store/flush_errors.h"
#include "store/layout.h"
#include "store/slots.h"
#include "store/source.h"
#include "store/store_inner.h"
#include "store/sync_io.h"
#include "store/visit.h"

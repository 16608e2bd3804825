/* Checks of Weir's own logic. One that fails ends the process; if that is a worker, the keeper starts another. */
#pragma once

#include <assert.h>

#ifdef NDEBUG
#error "Weir's assertions guard people's data, so it is not built with NDEBUG"
#endif

/* For a check that is cheap enough to be made in every build. */
#define ASSERT(condition) assert(condition)

/* For a check on a hot path, or a costly one. It is made in the simulator, the unit tests and the sanitizer builds. */
#ifdef WEIR_CHECKED
#define ASSERT_SLOW(condition) assert(condition)
#else
#define ASSERT_SLOW(condition) ((void)sizeof(!(condition)))
#endif

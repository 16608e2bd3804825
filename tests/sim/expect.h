/* cmocka, and a range check that shows fractions. */
#pragma once

#include "base/base.h" /* before cmocka, which defines a macro named fail */

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

static inline void expect_within(const char *about, const char *what, double value, double least, double most)
{
    if (!(value >= least && value <= most))
        fail_msg("%s: %s is %g, not from %g to %g", about, what, value, least, most);
}

#define EXPECT_WITHIN(about, value, least, most) expect_within(about, #value, value, least, most)

#include "base/failure.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

int fail(struct failure *failure, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(failure->text, sizeof failure->text, format, arguments);
    va_end(arguments);
    return -code;
}

int fail_out_of_memory(struct failure *failure)
{
    return fail(failure, ENOMEM, "out of memory");
}

#include "base/failure.h"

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

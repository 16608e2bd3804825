/* Why something could not be set up, in words for a person. Only the commands print it. */
#pragma once

struct failure {
    char text[1024]; /* one line: the thing, the cause and the way out */
};

/* Fills in the text and returns -code, for `return fail(...)`. */
__attribute__((format(printf, 3, 4))) int fail(struct failure *failure, int code, const char *format, ...);

int fail_out_of_memory(struct failure *failure);

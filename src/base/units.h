/*
 * Sizes and durations as people write them, in any locale.
 *
 * The parsers return 0, -EINVAL or -ERANGE. Their failures quote the text but do not know the option, so callers put
 * its name in front. Zero is accepted; a value that is not zero but would round to it is not.
 */
#pragma once

#include "base/failure.h"

#include <stdint.h>

/* "4096", "64k", "1.5GiB", "2 TB": always powers of 1024, rounded down to a byte, at most INT64_MAX. */
int units_parse_size(const char *text, uint64_t *bytes, struct failure *failure);

/* A size, or a percentage of whole_bytes such as "12.5%", up to 100%. */
int units_parse_share(const char *text, uint64_t whole_bytes, uint64_t *bytes, struct failure *failure);

/* "50us", "200ms", "1.5s", "2m", "1h", "1d"; a bare number is seconds. At most INT64_MAX. */
int units_parse_duration(const char *text, uint64_t *duration_ns, struct failure *failure);

/* Returned by value, so that units_format_size(bytes).text can be an argument. It lasts until that statement ends. */
struct units_text {
    char text[24];
};

struct units_text units_format_size(uint64_t bytes);           /* "512 B", "1.5 KiB", "256 MiB" */
struct units_text units_format_duration(uint64_t duration_ns); /* "200ms", "1.5s", "2m 5s", "3d 4h" */

/* Names a disk's format from a sparse copy of the few places that show it. */
#pragma once

#include "store/contents/contents.h"

enum { SIGNATURE_LEAST_SECTOR_BYTES = 512, SIGNATURE_MOST_SECTOR_BYTES = 4096, SIGNATURE_MAX_CLUES = 8 };

/* A file of the disk's size, with holes wherever nothing was copied. */
struct disk_copy {
    int fd;
    uint64_t size_bytes;
};

/*
 * Given a copy of the disk's ends, lists the offsets further in to which the first sector points, and returns how many.
 * Copy what starts at each before calling signature_name_format.
 */
unsigned signature_list_clues(const struct disk_copy *copy, uint64_t offsets[SIGNATURE_MAX_CLUES]);

/* Gives SIGNATURE_UNKNOWN if no format is recognised, as for a blank disk. Returns -EIO if libblkid fails. */
int signature_name_format(const struct disk_copy *copy, journal_test *is_journal, struct signature *signature);

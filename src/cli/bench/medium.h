/* An open subject: something to read and write at an offset. */
#pragma once

#include "cli/bench/plan.h"

struct medium {
    /* These move all of the range or return a negative errno. Buffers and ranges are aligned to 4 KiB. */
    int (*read)(const struct medium *medium, void *buffer, size_t length, uint64_t offset);
    int (*write)(const struct medium *medium, const void *buffer, size_t length, uint64_t offset);
    const char *method; /* a constant, for people */
    uint64_t size_bytes;
    pid_t peer_pid; /* who listens on an NBD socket of this machine, or 0 */

    unsigned char *memory;
    int fd;
    struct weir_disk *disk;
    struct nbd_handle *nbd;
};

/* Whatever it returns, end with medium_close. */
int medium_open(struct medium *medium, const struct plan *plan, const struct subject *subject, struct failure *failure);
void medium_close(struct medium *medium);

/* Checks that a disk's stores belong together, and labels new ones. */
#pragma once

#include "store/contents/contents.h"
#include "store/label/label.h"

struct stripe_request {
    struct source *sources; /* a member that has grown gets back the size that it was labelled with */
    unsigned count;
    uint64_t stripe_bytes;    /* 0: that of the labels, or the default */
    bool force;               /* a new member may hold a signature, which is erased */
    bool must_exist;          /* stores without labels are refused, with -ENOMEDIUM */
    uint64_t timeout_ns;      /* for each operation */
    journal_test *is_journal; /* not needed for a single store */
};

/*
 * Gives the layout of the disk. A single store must be no member of a stripe, and is the disk itself. Stores that are
 * refused are not changed. It blocks, and leaves no thread behind.
 */
int stripe_assemble(const struct stripe_request *request, struct layout *layout, struct failure *failure);

/* Erases the labels, as far as it can. */
void stripe_dissolve(const struct stripe_request *request);

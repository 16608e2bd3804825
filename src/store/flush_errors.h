/*
 * Keeps the flush rule of store.h, for every kind of store.
 *
 * A *setback* is a failed flush or a lost connection: either may have cost changes that had been acknowledged. It fails
 * the flushes under way, and the flush that covers any change which it may have touched.
 */
#pragma once

#include "store/store_inner.h"

/* Zeroed at first. */
struct flush_errors {
    uint64_t count;
    int last_error;
    int owed_error; /* for the next flush that is submitted */
    bool changed;   /* a change has completed since the last flush was submitted */
};

/* For each operation as it is submitted. A flush that is then owed an error will fail, and need not be sent. */
void flush_errors_stamp(struct flush_errors *flush_errors, struct store_io *io);

/* Ends a stamped operation with the answer that it got, or with the error that it is owed. */
void flush_errors_complete(struct flush_errors *flush_errors, struct store_io *io, int error);

void flush_errors_note_disconnection(struct flush_errors *flush_errors, int error);

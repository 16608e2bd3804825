/* What is done with a journal before a disk is opened on a new arena. A worker that takes over an arena skips it. */
#pragma once

#include "base/base.h"
#include "store/store.h"

enum journal_contents { JOURNAL_IS_BLANK, JOURNAL_IS_RETIRED, JOURNAL_IS_COMMITTED };

struct recovery_config {
    struct store_driver *driver;
    struct store *journal;
    struct store *const *stores;
    unsigned store_count;
    uint64_t stripe_bytes;

    const char *identity; /* names the stores in a way that outlasts a reboot */
    bool may_have_moved;  /* something else shows that the journal is theirs, so it may know them by another name */
    bool force;           /* replay although the journal names other stores, or they have been written to since */
    bool read_only;       /* refuse, with -EROFS, if there is anything to replay */
    bool adopt;           /* leave the journal ready for a disk to write to; it may be blank */

    /* Optional: hears what the journal holds before anything is written, and may refuse it with a negative errno. */
    int (*approve)(const struct recovery_config *config, enum journal_contents contents, struct failure *failure);
    void *context;
};

struct recovery_report {
    bool replayed;
    uint64_t data_bytes, zeroed_bytes;
};

/*
 * Replays the committed epoch, if there is one, makes it durable and retires it. It is safe to interrupt and repeat.
 * Nothing is written until the whole epoch has been checked. The refusals are -EMEDIUMTYPE (not a journal, another
 * disk's, or a store that has shrunk), -EPROTO (a newer version), -EBADMSG (damage), -ESTALE (the stores have been
 * written to since, or may have been) and -ENOSPC (too small).
 */
int journal_recover(const struct recovery_config *config, struct recovery_report *report, struct failure *failure);

/* The size of a journal that never makes a disk with this much memory close an epoch early. */
uint64_t journal_ample_bytes(uint64_t memory_bytes);

/*
 * Finds out what a store holds: nothing, a format that has a name, or unknown data. Whatever is not blank is somebody's
 * data. docs/reference/stores.md says how far the search for data goes.
 */
#pragma once

#include "store/store.h"

enum signature_kind {
    SIGNATURE_BLANK,
    SIGNATURE_FILESYSTEM,
    SIGNATURE_PARTITIONS,
    SIGNATURE_OTHER, /* a named format that is none of the others: LUKS, swap, an archive */
    SIGNATURE_IMAGE, /* a virtual machine's disk in a format other than raw */
    SIGNATURE_UNKNOWN,
};

struct signature {
    enum signature_kind kind;
    char type[32];         /* the format's name, such as "ext4" or "qcow2"; empty if there is none */
    char description[80];  /* completes "the store holds ...": "a file system (ext4)" */
    uint32_t sector_bytes; /* the largest sector with which the contents are known to work; 512 in doubt */
};

/* Whether a store's first 4 KiB are those of a Weir journal, whose format belongs to a higher module. */
typedef bool journal_test(const void *first_block);

/* Examines the disk that `layout` makes of the sources, one for each member. It blocks, and leaves no thread behind. */
int signature_of_sources(const struct source *sources, const struct layout *layout, uint64_t timeout_ns,
                         journal_test *is_journal, struct signature *signature, struct failure *failure);

/* Examines one whole store. */
int signature_find(struct sync_store *store, journal_test *is_journal, struct signature *signature,
                   struct failure *failure);

/* Zeroes both ends of the store, which is where formats are recognised. It does not flush. */
int signature_erase(struct sync_store *store, struct failure *failure);

/*
 * From a STORE as the user writes it to an open store, whatever its kind.
 *
 * A claimed source is descriptors and plain memory, with no thread, so its holder may fork. It may be opened any number
 * of times, by the holder or its children, one after another.
 */
#pragma once

#include "base/base.h"
#include "store/store_inner.h"

struct source_options {
    const char *text;      /* outlives the source */
    const char *disk_name; /* optional, and outlives it too: what to tell others who want the store */
    bool read_only;
    bool discard;          /* trims and zeroes may make holes in a file that was preallocated */
    uint64_t create_bytes; /* if not 0, a file that is missing is created */
};

struct source {
    struct source_options options;
    const struct source_kind *kind;
    int fd; /* keeps other servers out until its last copy closes; no I/O goes through it */
    bool created;
    uint64_t size_bytes;
    uint32_t sector_bytes; /* the logical sector of a drive or an export; 0 for a store that has none, such as a file */
    char *identity;        /* the canonical path or URI: the same from any folder, and in any run */
    void *state;           /* the kind's own */
};

struct source_kind {
    bool (*recognises)(const char *text);
    /* Fills in the source from `fd` on. After a failure too, whatever it has set is released. */
    int (*claim)(struct source *source, struct failure *failure);
    int (*open)(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);
    void (*release)(struct source *source); /* optional: frees `state` */
};

/* Whether the text names a file or a block device, and not a remote store. */
bool source_is_path(const char *text);

/* Returns -EBUSY if somebody else has the store. The wait for a remote one is bounded. A failure leaves nothing. */
int source_claim(struct source *source, const struct source_options *options, struct failure *failure);

/*
 * A remote store opens even while it is away, and holds back its operations until those of the previous opener, dead
 * or alive, have ended. The source outlives the store.
 */
int source_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);

/* Removes a claimed file's name, unless that has since passed to another file. */
void source_remove(const struct source *source);

/* `undo` also removes a file that source_claim created. */
void source_release(struct source *source, bool undo);

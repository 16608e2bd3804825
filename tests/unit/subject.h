/* Every kind of store, opened over the same small disk, so that one test can be run against them all. */
#pragma once

#include "store/compress/compress.h"
#include "store_rig.h"

enum { SUBJECT_BYTES = 2 * MIB, PAGE_BYTES = 4096, FILL = 0xa5 };

enum leaf { LEAF_FILE, LEAF_NBD, LEAF_RBD, LEAF_MODEL, LEAF_COMPRESSED };

struct subject_kind {
    const char *name;
    const char *stack; /* the kinds that its status shows, from the top: "faults/model" */
    enum leaf leaf;
    bool is_lazy;        /* it has a lazy layer on top */
    bool has_read_cache; /* on a file; only for a leaf that is opened in a stack */
    bool has_write_log;  /* likewise */

    /* LEAF_FILE */
    const char *method; /* where the machine allows it */
    long forbidden_call;
    bool buffered;
    const char *file_system;
    unsigned sector_bytes; /* of a loop device */

    /* LEAF_NBD: the server keeps writes in a cache of its own until a flush. */
    bool server_caches;

    /* LEAF_COMPRESSED: nothing is durable. With a spill file, little fits in RAM. */
    enum compression compression;
    bool spills;

    /* LEAF_MODEL: the simulator's fault layers above the model. The lowest of them may keep a log. */
    unsigned fault_layers;
    uint64_t log_bytes;
};

struct subject {
    const struct subject_kind *kind;
    struct rig rig;
    struct store *store;
    size_t bytes;
    unsigned char *expected; /* what the store should hold */
    unsigned char *buffer;   /* as long, for any use */
    const char *image;       /* the file behind any leaf but the model */
    struct subject_parts *parts;
};

/* Runs once for each kind that `applies` to, with the kind as its state, in a scratch folder. NULL applies to all. */
struct subject_case {
    const char *name;
    CMUnitTestFunction run;
    bool (*applies)(const struct subject_kind *kind);
};

/* clang-format off */
#define SUBJECT_CASE(function, applies) {#function, function, applies}
/* clang-format on */

int subject_run_cases(const char *group, const struct subject_case *cases, size_t case_count);

/* The store starts full of FILL, and past its fence. Only a plain file store can be opened `read_only`. */
void subject_open(struct subject *subject, const struct subject_kind *kind, size_t bytes, bool read_only);
void subject_close(struct subject *subject);

/* Calls store_close ahead of subject_close, and leaves the loop usable. */
void subject_close_store(struct subject *subject);

/* Runs one turn of the loop, which is also one event of a simulated store. */
void subject_turn(struct subject *subject);

/* Ends an NBD server or a Ceph client at once, or makes a fault layer fail everything; and undoes that. */
void subject_go_away(struct subject *subject);
void subject_come_back(struct subject *subject);

/* The lowest fault layer. */
struct fault_layer *subject_fault_layer(struct subject *subject);

/* Whether the leaf, read behind the store's back, holds `expected`: durably, as far as the test can tell. */
bool subject_leaf_is_expected(struct subject *subject);

/* Checks that the store reads as `expected`, and that a flush makes it so behind the store's back. */
void subject_check(struct subject *subject);

/* Reads or writes `expected`, in one segment for each block, laid out backwards in the buffer. A read is checked. */
void subject_transfer_scattered(struct subject *subject, enum store_op op, size_t offset, size_t length);

/* Zeroes a range in the store and in `expected`. It writes zeroes if the store may refuse, and does. */
void subject_zero(struct subject *subject, size_t offset, size_t length, bool keep_allocated);

/* Asks for an extent, and checks it against `expected`. */
struct extent subject_extent(struct subject *subject, size_t offset, size_t length);

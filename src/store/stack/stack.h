/*
 * Knows every kind of store, and builds a disk's stores from a description of them. Nothing else opens a disk's
 * stores or puts one on another.
 *
 * A *stack* is all the stores below one disk's RAM cache: a column for each member of the disk, and one for its
 * journal. From the top, a column is:
 *
 *     lazy            in a worker that took over from another; it stands in for all that is below it
 *     write log       with --write-log; one log serves the layers of all the members
 *     overlay         with --overlay; the file of --spill is then beside what lies below
 *     read cache      with --read-cache; one cache serves the layers of all the members
 *     the leaf        a file, a device, an NBD export or a Ceph image; or the file of --spill
 *
 * Their order matters. The read cache holds only what the leaf holds, so it lies below the log. With --compress, a
 * compressed store takes the place of the file of --spill, and has that file, if there is one, below it.
 *
 * To add a layer:
 * 1. Give it a folder beside this one. It includes store.h, is handed the stores below it, and closes them when it is
 *    closed. It forwards `fence`, `grow`, `permanent_error`, `pressure`, drains and `needs_drain`, and fills in
 * `describe`.
 * 2. Add what it needs to struct stack_description. What must outlast a worker is a source or a descriptor.
 * 3. Open it in open_column, in stack.c, at its place in the order above.
 * 4. Add it to the kinds in tests/unit/subject.c, against each of which the contract test runs.
 * 5. Open it in tests/sim/stacking.c too, so that the simulator draws it with the others.
 *
 * A new kind of leaf provides a struct source_kind, and is listed in kind_of, in stack.c.
 */
#pragma once

#include "base/base.h"
#include "store/compress/compress.h"
#include "store/lazy/lazy.h"
#include "store/read_cache/read_cache.h"
#include "store/store.h"
#include "store/write_log/write_log.h"

/* Whether a STORE, as the user writes it, is only the path of a file or a block device, which is then raw. */
bool source_is_path(const char *text);

/*
 * The file or device that a STORE lies in, in any format: `text` less a prefix such as "qcow2:". NULL if it is remote.
 */
const char *source_path_of(const char *text);

/* Whether it names a Ceph image. */
bool source_is_rbd(const char *text);

/*
 * Claims a STORE of any kind. Returns -EBUSY if somebody else has it. The wait for a remote one is bounded. A failure
 * leaves nothing to release.
 */
int source_claim(struct source *source, const struct source_options *options, struct failure *failure);

/*
 * Writes a claim to a hand-over, or reads one into a zeroed source. The two texts are as in struct source_options, and
 * are each side's own.
 */
void source_hand_over(struct handover *handover, struct source *source, const char *text, const char *disk_name);

/* The time between two tries to open a store. */
#define STACK_REOPEN_PERIOD_NS (100 * MILLISECOND_NS)

/* What a first worker leaves for those after it: the shape of each member, and then that of the journal. */
struct stack_shapes {
    struct store_shape all[LAYOUT_MAX_MEMBERS + 1];
};

/* All that this points to outlives the stack. Only an overlay has both a source and a spill file. */
struct stack_description {
    const struct source *sources;
    unsigned source_count;  /* two or more are a stripe that stripe_assemble has accepted; their labels are hidden */
    const char *spill_path; /* the folder of --spill, as a name for its file; NULL for none */
    int spill_fd;
    enum compression compression;
    int heap_fd; /* this and the next two are for a compressed store */
    uint64_t size_bytes;
    struct compress_gauge *gauge;
    bool is_overlay; /* over the one source */
    int overlay_map_fd;
    const struct read_cache_description *read_cache; /* NULL for none */
    uint64_t store_timeout_ns;                       /* the disk's, for the read cache */
    /* Optional. The read cache's SSD has begun to fail with this error, or (0) has recovered. */
    void (*read_cache_changed)(void *context, const char *name, int error);
    void *context;
    struct write_log_description write_log; /* its source is NULL for none */
    const struct source *journal;           /* NULL for none */
    struct stack_shapes *shapes;            /* read if the stack is lazy; otherwise filled in, unless it is NULL */
    bool is_lazy;                           /* open nothing until stack_prepare */
};

struct stack;

/*
 * Builds a stack on `loop`, whose thread then owns the stores. Unless it is lazy, this opens every store and waits for
 * its fence. A failure leaves nothing open.
 */
int stack_open(const struct stack_description *description, struct loop *loop, struct stack **stack,
               struct failure *failure);

/* Told after each try how a store stands: with the error of its trouble, or with 0. */
typedef void stack_observer(void *context, const struct store *store, int error);

/*
 * On the loop's thread: tries once to open and fence each store of a lazy stack, which may block. Returns 0 once the
 * stack is ready, and otherwise how long to wait before the next call.
 */
uint64_t stack_prepare(struct stack *stack, stack_observer *observe, void *context);

/* On the loop's thread: gives the layers new values of the disk's options. */
void stack_retune(struct stack *stack, struct write_log_tuning tuning);

/* These five are for any thread. */

/* Whether I/O may be submitted: every store is open, and no earlier process has I/O at any. */
bool stack_is_ready(const struct stack *stack);

/* The top store of each member. The file of --spill, or a compressed store, counts as a member. */
struct store *const *stack_members(const struct stack *stack);
unsigned stack_member_count(const struct stack *stack);

/* NULL if there is none. */
struct store *stack_journal(const struct stack *stack);

/* The oldest trouble of a member or journal that cannot be opened or fenced. */
struct store_trouble stack_trouble(const struct stack *stack);

/* On the loop's thread: closes the stores, which may block. Only stack_trouble and stack_free may follow. */
void stack_close(struct stack *stack);

/* On any thread, once the stack is closed. It takes NULL too. */
void stack_free(struct stack *stack);

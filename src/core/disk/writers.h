/*
 * Writers that copy without the disk's lock.
 *
 * A write *claims* its frames by making their versions odd, copies into them, and *commits* them by making the versions
 * even again. It takes effect at the claim: whoever else wants the bytes finds an odd version, and waits.
 *
 * 1. From its claim to its commit a writer holds a *slot*, and waits for nothing.
 * 2. disk_lock waits for every slot that is in use, so under that lock no write is unfinished.
 * 3. Only a writer takes the lock without that wait. It waits if a frame that it needs is claimed.
 * 4. An *overwrite* changes only the bytes and the version of frames that are dirty already. In a slot that has been
 *    *admitted*, it claims them with no lock at all.
 * 5. Whoever changes anything else first *shuts out* the admitted slots, and waits for them. So what an overwrite looks
 *    at does not change while it holds its slot.
 */
#pragma once

#include "core/disk/disk.h"

enum {
    WRITER_SLOTS = 64, /* a bit for each fills one word */
    CLAIM_PAGES = 64,
    WRITER_STOCK_VERSIONS = 16384, /* a slot takes this many at a time, and each slice of a write uses one */
};

/* Each has a processor cache line, and as a rule one core uses it. Whoever holds it may use the plain fields. */
struct writer_slot {
    _Alignas(64) _Atomic uint32_t is_held; /* a futex */
    _Atomic uint32_t has_sleeper;
    uint64_t written_bytes;             /* by overwrites, since the slot was last waited for */
    uint64_t next_version, end_version; /* its stock, so that writers need not share a counter */
    struct reader_guesses *guesses;     /* made when it is first admitted, and kept from then on */
};

struct writers {
    struct cache *cache;
    struct disk_host *host;
    _Atomic uint64_t admitted; /* a bit for each slot; it changes under the disk's lock */

    /* These need the disk's lock. */
    _Alignas(64) uint64_t in_use; /* a bit for each slot that may be held, or is admitted */
    uint64_t written_bytes;       /* by overwrites in the slots that have been waited for */

    struct writer_slot slots[WRITER_SLOTS];
};

/* The frames that one write has claimed. It belongs to the writer's thread. */
struct claim {
    struct writer_slot *slot; /* NULL until it has one, and after its commit */
    uint32_t run_count, copied_runs;
    struct cache_run runs[CLAIM_PAGES];
};

void writers_init(struct writers *writers, struct cache *cache, struct disk_host *host);
void writers_close(struct writers *writers);

/* ---- With the disk's lock ---- */

/* Rule 5. Writers that claimed their frames under the lock may still be copying afterwards. */
void writers_shut_out(struct writers *writers);

/* Shuts out the admitted slots, and waits until no write is unfinished. */
void writers_await(struct writers *writers);

/* Gives a slot to a claim that is not empty: the preferred one, if that is free. */
void writers_assign(struct writers *writers, struct claim *claim, unsigned preferred_slot);

/* Admits the claim's slot, for the overwrites that are likely to follow this one. */
void writers_admit(struct writers *writers, const struct claim *claim);

/* ---- Without it ---- */

static inline void claim_init(struct claim *claim)
{
    claim->slot = NULL;
    claim->run_count = claim->copied_runs = 0;
}

/* Gives the claim this slot, for the rest of the request, if it is free and admitted. Returns whether it was. */
bool writers_enter(struct writers *writers, struct claim *claim, unsigned slot, const struct disk_request *request);

/* Adds the part of one frame that has just been claimed. Its bytes stay put until the commit. */
void claim_add(struct claim *claim, struct cache_run part);

/* Does the next step: it copies one run, or else commits all and frees the slot. Returns whether any step is left. */
bool claim_advance(struct writers *writers, struct claim *claim);

/* Does all the steps that are left. */
void claim_finish(struct writers *writers, struct claim *claim);

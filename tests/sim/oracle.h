/*
 * What each byte of a disk may be.
 *
 * With one request at a time that is a plain array. But requests overlap in time, fail and die, so the oracle also
 * keeps each change with the moments at which it began and ended. A byte may come from any change that covers it,
 * unless that change is *superseded*: it ended before the beginning of another that the observer is sure to see.
 * A change that was not acknowledged supersedes nothing.
 */
#pragma once

#include "world.h"

enum { ORACLE_PAGE_BYTES = 4096 };

enum change_kind {
    CHANGE_DATA,
    CHANGE_ZEROES,
    CHANGE_UNDEFINED, /* a trim that may leave any bytes */
};

struct change;

/* A flush that succeeded without waiting. */
struct barrier {
    uint64_t ended;
    uint64_t covered; /* what was acknowledged before this moment came before this barrier or an earlier one */
};

struct oracle {
    uint64_t size_bytes;
    uint64_t moment;        /* counts beginnings and ends, since many share a nanosecond */
    uint64_t flushed_since; /* all that was acknowledged before this moment is durable */
    uint8_t *latest;        /* the changes applied in order of acknowledgement, which is always allowed */
    struct cover **pages;   /* the changes that touch each page */
    struct change *changes;
    struct barrier *barriers; /* in order of ending */
    size_t barrier_count;
};

/* The changes that an observer is sure to see. */
struct view {
    uint64_t since; /* those acknowledged before this moment */
    bool durable;   /* and those that were promised to be durable one by one */
    uint64_t until; /* unless 0, the observer is at this past moment, and is also sure of each FUA before it */
};

void oracle_init(struct oracle *oracle, const uint8_t *bytes, uint64_t size_bytes);
void oracle_destroy(struct oracle *oracle);

/* The disk becomes larger, as if it had always had the new bytes. `image` is all of it, or NULL for new zeroes. */
void oracle_grow(struct oracle *oracle, const uint8_t *image, uint64_t size_bytes);

/* `bytes` are copied, for CHANGE_DATA. */
struct change *oracle_begin(struct oracle *oracle, enum change_kind kind, uint64_t offset, uint64_t length,
                            const uint8_t *bytes);
void oracle_acknowledge(struct oracle *oracle, struct change *change, bool durable, uint64_t now_ns);
/* The change failed, or died with the worker. */
void oracle_abandon(struct oracle *oracle, struct change *change);

/* The view of a request that begins now. */
struct view oracle_view_now(struct oracle *oracle);
/* The view after a power cut. */
struct view oracle_view_durable(const struct oracle *oracle);
/* A flush that began with this view has succeeded. */
void oracle_flushed(struct oracle *oracle, struct view view);

/* The same under deferred durability, where it only orders. For FUA, `change` has just been acknowledged. */
void oracle_ordered(struct oracle *oracle, struct view view, struct change *change);

/*
 * Whether a power cut could have left this image at some moment, had each barrier been a real flush. The image must
 * also hold all that is durable, and all that was acknowledged before since_ns.
 */
bool oracle_was_possible(const struct oracle *oracle, const uint8_t *image, uint64_t since_ns);

/* How many of these bytes, from the start, the view allows at this offset. */
uint64_t oracle_allowed(const struct oracle *oracle, struct view view, uint64_t offset, const uint8_t *bytes,
                        uint64_t length);

bool oracle_is_undefined(const struct oracle *oracle, struct view view, uint64_t offset);

/* The most pages that a memory disk needs: those written since they were last zeroed whole. */
uint64_t oracle_pages_in_use(const struct oracle *oracle);

/*
 * A layer that makes the store below it as awkward as store/store.h allows, and checks its caller's side of that
 * contract. It can fail operations, hang, run out of space, and be slow on purpose.
 *
 * It can also keep a *log*, which stands for a fast store that survives a power cut. Writes still go down at once, but
 * a flush that covers only logged writes ends in the layer, and so only a drain is sure to reach the store below. While
 * the log is full, writes wait for the layer to flush the store below, which must then not fail.
 *
 * The layer outlives store_close, so that the next worker finds the same faults and the same log.
 */
#pragma once

#include "model_store.h"

struct store_fault {
    unsigned ops; /* bits by store_op */
    unsigned percent;
    int error;
    uint64_t until_ns;
    uint64_t bad_offset, bad_bytes; /* if there are any, only operations that touch these fail */
};

/* Failures this close together are one spell: it leaves the caller time to back off and to catch up. */
#define TROUBLE_GAP_NS (5 * SECOND_NS)

struct fault_layer {
    struct store store;
    struct store *below;
    struct world *world;
    char name[24];

    /* The caller may set these at any time. */
    struct store_fault fault;
    uint64_t hung_until_ns; /* nothing goes down or completes before this */
    uint64_t slow_until_ns; /* nothing goes down before this, and the layer says that it is waiting on purpose */
    uint64_t thin_until_ns; /* until then, filling a page of zeroes takes a free page, and making a hole frees one */
    uint64_t free_pages;
    bool may_submit;      /* whether a submission is allowed now; it starts as true */
    bool has_ended_flush; /* since the caller last cleared this */

    /* The caller may read these. */
    struct traffic traffic;
    uint64_t trouble_began_ns, trouble_ended_ns; /* the latest spell of failures and hangs; 0 if there was none */
    uint64_t pressed_until_ns;                   /* the end of the latest wait that was on purpose */

    struct model_store *model; /* the store below, if it is a model */
    uint64_t doomed_flush;     /* flushes up to this number cover changes that were lost */

    /* The log. Changes are numbered in the order in which they end. */
    uint64_t log_room_bytes, log_bytes;
    uint64_t last_change;
    uint64_t last_unlogged;   /* the latest zero, trim, failed write or abandoned write, none of which is logged */
    uint64_t flushed_through; /* the log would replay the writes up to this one */
    uint64_t drained_through; /* the store below holds the changes up to this one durably */
    TAILQ_HEAD(, log_record) log;
    struct event make_room;
    struct store_io room_flush;
    uint64_t room_flush_through;
    bool is_making_room;
};

/*
 * `below` is any store that runs on the world's events, and closing the layer closes it. A log_room_bytes of 0 means no
 * log. If `below` is a model store the faults go deeper, in two ways that no operation could bring about: a failed
 * flush loses unflushed writes, and thin_until_ns has an effect.
 */
void fault_layer_init(struct fault_layer *layer, struct world *world, struct store *below, uint64_t log_room_bytes);
void fault_layer_destroy(struct fault_layer *layer);

/* Returns the layer as a store, having taken on the size and the limits that the store below has now. */
struct store *fault_layer_open(struct fault_layer *layer);

/* Raises hung_until_ns. The hang also counts as trouble for the operations that are waiting on purpose now. */
void fault_layer_hang(struct fault_layer *layer, uint64_t until_ns);

/* The worker has died, but what it submitted may yet take effect. This sends down all that the layer holds back. */
void fault_layer_let_go(struct fault_layer *layer);

/* Lays the flushed writes of the log over a copy of this range of the store below, as a replay would. */
void fault_layer_replay(const struct fault_layer *layer, uint64_t offset, uint64_t length, uint8_t *bytes);

/* Call it after a power cut, once the log has been replayed on the store below. */
void fault_layer_empty_log(struct fault_layer *layer);

/* Whether the log holds every change that the store below has not flushed, and has flushed them all. */
bool fault_layer_log_is_complete(const struct fault_layer *layer);

/* When the faults that are set now will all have run out. */
uint64_t fault_layer_healthy_ns(const struct fault_layer *layer);

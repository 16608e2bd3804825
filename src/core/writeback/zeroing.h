/*
 * Sending range records to the stores, and how many to take on.
 *
 * A write over a record cannot reach the store before the record has, and under deferred durability no later write can.
 * So a long zero or trim is taken on a *slice* at a time, each of which the stores need only a moment for. How long a
 * slice is follows from how fast each store has been at that kind of record.
 */
#pragma once

#include "core/cache/cache.h"

struct device;
struct transfer;
struct writeback;

/* How much a store has lately done of one kind of record, and in what time. */
struct zeroing_meter {
    uint64_t bytes, busy_ns;
};

/* Sends a piece of the oldest record that is stamped up to through_ns; as data, at most write_bytes. */
bool zeroing_send_piece(struct device *device, uint64_t through_ns, uint64_t write_bytes, uint64_t now_ns);

/* The transfer was a piece of a record, and has ended. */
void zeroing_measure(struct device *device, const struct transfer *transfer, uint64_t now_ns);

/* Whether a record that is stamped up to through_ns is being written or flushed. */
bool zeroing_is_under_way(const struct device *device, uint64_t through_ns);

/* The most pages that a new record of this kind may cover. */
uint64_t zeroing_slice_pages(const struct writeback *writeback, enum range_kind kind);

/* How long the stores should take for a record of this kind and length. */
uint64_t zeroing_cost_ns(const struct writeback *writeback, enum range_kind kind, uint64_t pages);

/* How long the stores should take for all that they have yet to be given of the records. */
uint64_t zeroing_backlog_ns(const struct writeback *writeback);

/* Whether the table has a free slot, and the stores are nearly through with the records in it, or are failing. */
bool zeroing_has_room(const struct writeback *writeback, enum range_kind kind);

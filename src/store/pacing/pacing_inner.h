/*
 * How many bytes may be in flight to one device.
 *
 *   throughput |      .-----------      latency |          /
 *              |    /                           |        /
 *              |  /                             |------'
 *              +------+--------> in flight      +------+--------> in flight
 *           bandwidth x latency                bandwidth x latency
 *
 * Below the knee the device idles; above it writes only queue, in front of any read. So the window is a small multiple
 * of the measured product. While the window is the limit, the measured bandwidth grows with it, which finds the knee.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct pacer {
    uint64_t bytes_per_second, latency_ns; /* 0 until measured */
    uint64_t in_flight_bytes;
    uint32_t in_flight_writes;
    uint64_t last_latency_ns, jitter_ns; /* the mean change in latency from one write to the next */
    double slack;                        /* the share by which the window is widened, because latency varies */

    uint64_t latency_expires_ns, readers_until_ns;
    uint64_t doubted_latency_ns;    /* what the last probe found, if the next has still to confirm it */
    uint64_t peak_bytes_per_second; /* since the last probe */
    bool probing;                   /* a write is in flight alone, to measure the latency afresh */

    uint64_t rate_allows_ns; /* under --max-rate, when the next write may go */

    /* The bandwidth sample being taken. It counts only time with writes in flight. */
    uint64_t sample_bytes, sample_busy_ns, busy_from_ns;
    uint32_t sample_unqueued_writes;
    bool sample_was_full;
};

uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns);

/* How large the next write may be, or 0 if it must wait. Ask only when there is one to send. */
uint64_t pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns);

void pacer_sent(struct pacer *pacer, uint64_t bytes, uint64_t now_ns);
void pacer_completed(struct pacer *pacer, uint64_t bytes, bool succeeded, uint64_t sent_ns, uint64_t now_ns);
void pacer_charge(struct pacer *pacer, uint64_t bytes, uint64_t max_rate, uint64_t now_ns);
void pacer_saw_read(struct pacer *pacer, uint64_t now_ns);

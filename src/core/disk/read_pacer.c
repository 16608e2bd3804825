/* Measuring what reads cost a store, and how many that nobody waits for may be in flight. */
#include "core/disk/read_pacer.h"

/*
 * The store's time that may be taken by reads in flight, in latencies. Read-ahead still keeps the store busy.
 * Background reads beside clients get less than one latency. If the latency was overestimated, reads then take less
 * than the estimate, which corrects it.
 */
#define GAIN_STREAM 3.0
#define GAIN_AHEAD 1.5
#define GAIN_BESIDE_CLIENTS 0.9
#define GAIN_ALONE 4.0
/* Waking a thread takes time, more on a busy machine, so even the quickest store needs this much work in hand. */
#define LEAST_WORK_AHEAD_NS MILLISECOND_NS
#define LEAST_WORK_ALONE_NS (10 * MILLISECOND_NS)

/* How long after a miss the next one is expected. */
#define LINGER_NS (500 * MILLISECOND_NS)

/* Each read keeps this much of the sums of those before it. */
#define FADE (15.0 / 16)

/* The transfer of a read up to this size is a small part of its latency. A background read may always be this large. */
#define SMALL_READ_BYTES (16 * KIB)

/* How many bytes the store gets through in so many latencies, or in least_ns if that is longer. */
static uint64_t window_bytes(const struct read_pacer *pacer, double gain, uint64_t least_ns)
{
    double work_ns = MAX(gain * (double)pacer->latency_ns, (double)least_ns);
    return (uint64_t)MIN(work_ns * pacer->sample_bytes / (pacer->sample_busy_ns + 1), (double)GIB);
}

static uint64_t admit_background_bytes(const struct read_pacer *pacer, uint64_t most_bytes, uint64_t now_ns)
{
    uint64_t window = now_ns < pacer->clients_until_ns ? window_bytes(pacer, GAIN_BESIDE_CLIENTS, 0)
                                                       : window_bytes(pacer, GAIN_ALONE, LEAST_WORK_ALONE_NS);
    uint64_t bytes = MIN(most_bytes, MAX(round_down(window, SMALL_READ_BYTES), SMALL_READ_BYTES));
    /* One background read may always be in flight, so that busy clients slow the loading but never stop it. */
    return !pacer->background_reads || pacer->in_flight_bytes + bytes <= window ? bytes : 0;
}

uint64_t read_pacer_admit_bytes(const struct read_pacer *pacer, enum fill_purpose purpose, uint64_t most_bytes,
                                uint64_t now_ns)
{
    if (purpose == FILL_BACKGROUND)
        return admit_background_bytes(pacer, most_bytes, now_ns);
    if (purpose != FILL_FAR_AHEAD || now_ns >= pacer->misses_until_ns)
        return most_bytes;
    return pacer->in_flight_bytes + most_bytes / 2 <= window_bytes(pacer, GAIN_AHEAD, LEAST_WORK_AHEAD_NS) ? most_bytes
                                                                                                           : 0;
}

uint64_t read_pacer_stream_bytes(const struct read_pacer *pacer)
{
    return window_bytes(pacer, GAIN_STREAM, 0);
}

void read_pacer_sent(struct read_pacer *pacer, struct paced_read *read, uint64_t now_ns)
{
    read->is_alone = !pacer->in_flight_bytes;
    read->follows_on = read->offset == pacer->end_offset;
    pacer->end_offset = read->offset + read->bytes;
    pacer->in_flight_bytes += read->bytes;
    if (read->purpose == FILL_BACKGROUND)
        pacer->background_reads++;
    else
        pacer->clients_until_ns = now_ns + LINGER_NS;
}

static void measure_latency(struct read_pacer *pacer, const struct paced_read *read, uint64_t latency_ns)
{
    bool is_like_a_miss = read->purpose == FILL_DEMAND || read->bytes <= SMALL_READ_BYTES;
    if (!pacer->latency_ns)
        pacer->latency_ns = latency_ns;
    /* A read that follows on from the last has no seek, so it says nothing about a miss. */
    if (read->follows_on)
        return;
    if (latency_ns < pacer->latency_ns)
        pacer->latency_ns -= (pacer->latency_ns - latency_ns) / 4;
    else if (read->is_alone && is_like_a_miss)
        pacer->latency_ns += MIN(latency_ns - pacer->latency_ns, pacer->latency_ns) / 4;
}

void read_pacer_completed(struct read_pacer *pacer, const struct paced_read *read, bool succeeded, uint64_t sent_ns,
                          uint64_t now_ns)
{
    ASSERT(pacer->in_flight_bytes >= read->bytes);
    pacer->in_flight_bytes -= read->bytes;
    pacer->background_reads -= read->purpose == FILL_BACKGROUND;
    /* The read is charged with the time that neither the latency nor the reads in front of it explain. */
    uint64_t busy_from_ns = MIN(now_ns, MAX(pacer->completed_ns, sent_ns + pacer->latency_ns));
    pacer->completed_ns = now_ns;
    if (!succeeded)
        return;
    measure_latency(pacer, read, MAX(1, now_ns - sent_ns));
    if (read->purpose == FILL_DEMAND || read->purpose == FILL_FOR_WRITEBACK)
        return;
    pacer->sample_bytes = FADE * pacer->sample_bytes + (double)read->bytes;
    pacer->sample_busy_ns = FADE * pacer->sample_busy_ns + (double)(now_ns - busy_from_ns);
}

void read_pacer_saw_lone_miss(struct read_pacer *pacer, uint64_t now_ns)
{
    pacer->misses_until_ns = now_ns + LINGER_NS;
}

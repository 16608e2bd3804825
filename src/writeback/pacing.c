#include "writeback/pacing.h"

#include "base/macros.h"

/* Windows, in bandwidth-latency products. The narrow one bounds a read's wait; the wide one rides out jitter. */
#define GAIN_WITH_READERS 1.6
#define GAIN_ALONE 3.0
#define READERS_LINGER_NS (2 * SECOND_NS)

/* Waking a thread can take this long, so a quicker device still needs this much work in hand. */
#define LATENCY_FLOOR_NS MILLISECOND_NS
/* Measuring the latency again empties the pipe, which costs about two latencies. */
#define LATENCY_LIFE_NS (10 * SECOND_NS)
/* Shorter samples follow the device sooner, but are noisier. */
#define SAMPLE_FLOOR_NS (10 * MILLISECOND_NS)

/* Under --max-rate, a late timer may be made up for by this much. */
#define RATE_CREDIT_NS (2 * MILLISECOND_NS)

#define MIN_WRITE_BYTES (64 * KIB)
#define MAX_WRITE_BYTES MIB
#define MAX_WINDOW_BYTES (64 * MIB)

enum {
    MIN_WRITES = 2, /* one for the device, and one ready behind it */
    WRITES_PER_WINDOW = 6,
    LATENCIES_PER_SAMPLE = 4,
};

uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns)
{
    double gain = now_ns < pacer->readers_until_ns ? GAIN_WITH_READERS : GAIN_ALONE;
    double product = (double)pacer->bytes_per_second * (double)MAX(pacer->latency_ns, LATENCY_FLOOR_NS) / SECOND_NS;
    return pacer->bytes_per_second ? MIN((uint64_t)(gain * product), MAX_WINDOW_BYTES) : 4 * MIN_WRITE_BYTES;
}

uint64_t pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns)
{
    if (pacer->probing || now_ns >= pacer->latency_expires_ns)
        return pacer->in_flight_writes ? 0 : MIN_WRITE_BYTES;
    uint64_t window = pacer_window_bytes(pacer, now_ns);
    uint64_t bytes = clamp(round_down(window / WRITES_PER_WINDOW, MIN_WRITE_BYTES), MIN_WRITE_BYTES, MAX_WRITE_BYTES);
    if (pacer->in_flight_writes < MIN_WRITES || pacer->in_flight_bytes < window - MIN(window / 4, bytes / 2))
        return bytes;
    pacer->sample_was_full = true;
    return 0;
}

void pacer_sent(struct pacer *pacer, uint64_t bytes, uint64_t now_ns)
{
    if (!pacer->in_flight_writes++) {
        pacer->busy_from_ns = now_ns;
        pacer->probing = now_ns >= pacer->latency_expires_ns;
    }
    pacer->in_flight_bytes += bytes;
}

/* A rise is believed at once. A fall is believed slowly, and only if the device had all the work that it may have. */
static void end_sample(struct pacer *pacer)
{
    uint64_t rate = (uint64_t)((double)pacer->sample_bytes * SECOND_NS / (double)pacer->sample_busy_ns) + 1;
    if (rate > pacer->bytes_per_second)
        pacer->bytes_per_second = rate;
    else if (pacer->sample_was_full)
        pacer->bytes_per_second -= (pacer->bytes_per_second - rate) / 4;
    pacer->sample_bytes = pacer->sample_busy_ns = 0;
    pacer->sample_was_full = false;
}

void pacer_completed(struct pacer *pacer, uint64_t bytes, bool succeeded, uint64_t sent_ns, uint64_t now_ns)
{
    bool was_probe = pacer->probing;
    uint64_t busy_ns = now_ns - pacer->busy_from_ns, latency_ns = MAX(1, now_ns - sent_ns);
    pacer->probing = false;
    pacer->busy_from_ns = now_ns;
    pacer->in_flight_writes--;
    pacer->in_flight_bytes -= bytes;
    if (!succeeded)
        return;

    if (was_probe || latency_ns < pacer->latency_ns) {
        pacer->latency_ns = latency_ns;
        pacer->latency_expires_ns = now_ns + LATENCY_LIFE_NS;
    }
    pacer->sample_bytes += bytes;
    pacer->sample_busy_ns += busy_ns;
    if (pacer->sample_busy_ns >= MAX(SAMPLE_FLOOR_NS, LATENCIES_PER_SAMPLE * pacer->latency_ns))
        end_sample(pacer);
}

void pacer_charge(struct pacer *pacer, uint64_t bytes, uint64_t max_rate, uint64_t now_ns)
{
    uint64_t from_ns = MAX(pacer->rate_allows_ns, now_ns - MIN(now_ns, RATE_CREDIT_NS));
    pacer->rate_allows_ns = from_ns + divide_up(bytes * SECOND_NS, max_rate);
}

void pacer_saw_read(struct pacer *pacer, uint64_t now_ns)
{
    pacer->readers_until_ns = now_ns + READERS_LINGER_NS;
}

/* Measuring a store's bandwidth and latency, and sizing the window of writes in flight from them. */
#include "store/pacing/pacing.h"

#include "base/base.h"

/*
 * The window, in multiples of bandwidth times latency. While there are readers it is narrow, which bounds their wait
 * behind writes. Otherwise it is wide, so that jitter does not leave the store idle.
 */
#define GAIN_WITH_READERS 1.4
#define GAIN_ALONE 3.0
/* Where latency varies, the window grows by these steps, to at most this much more, until the store stops idling. */
#define SLACK_STEP_UP 0.15
#define SLACK_STEP_DOWN 0.02
#define MAX_SLACK 2.0
#define READERS_LINGER_NS (2 * SECOND_NS)

/* Waking a thread takes time, more on a busy machine, so even the quickest store needs this much work in hand. */
#define LEAST_WORK_WITH_READERS_NS (400 * MICROSECOND_NS)
#define LEAST_WORK_ALONE_NS (5 * MILLISECOND_NS)
#define SHORTEST_LATENCY_LIFE_NS SECOND_NS
#define LONGEST_LATENCY_LIFE_NS (10 * SECOND_NS)
/* Shorter samples follow the store sooner, but are noisier. */
#define SAMPLE_FLOOR_NS (20 * MILLISECOND_NS)

/* Under a cap on the rate, a writer whose timer fired late may make up for this much of the lost time. */
#define RATE_CREDIT_NS (2 * MILLISECOND_NS)

#define MIN_WRITE_BYTES (64 * KIB)
#define MAX_WRITE_BYTES MIB
#define MAX_WINDOW_BYTES (64 * MIB)

enum {
    MIN_WRITES = 2, /* one for the store, and one ready behind it */
    WRITES_PER_WINDOW = 6,
    LATENCIES_PER_SAMPLE = 4,
    /* A probe leaves the store idle for about two latencies, so there is one in this many latencies. */
    LATENCIES_PER_PROBE = 1000,
};

uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns)
{
    if (!pacer->bytes_per_second)
        return 4 * MIN_WRITE_BYTES;
    double work_ns = now_ns < pacer->readers_until_ns
                         ? MAX(GAIN_WITH_READERS * (double)pacer->latency_ns, (double)LEAST_WORK_WITH_READERS_NS)
                         : MAX(GAIN_ALONE * (double)pacer->latency_ns, (double)LEAST_WORK_ALONE_NS);
    work_ns *= 1 + pacer->slack;
    return MIN((uint64_t)((double)pacer->bytes_per_second * work_ns / SECOND_NS), MAX_WINDOW_BYTES);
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

/* Whether the write took hardly longer than a probe, which shows that it did not wait behind another write. */
static bool met_no_queue(const struct pacer *pacer, uint64_t bytes, uint64_t latency_ns)
{
    if (!pacer->bytes_per_second || bytes < MIN_WRITE_BYTES)
        return false;
    uint64_t moving_ns = (bytes - MIN_WRITE_BYTES) * SECOND_NS / pacer->bytes_per_second;
    return latency_ns < pacer->latency_ns + pacer->latency_ns / 8 + moving_ns + pacer->jitter_ns / 2;
}

/*
 * If a full window still lets the store idle, the measured bandwidth falls, and the window with it. Slack widens the
 * window to break that spiral. One write that met no queue proves nothing, as the first after a probe never does.
 */
static void adjust_slack(struct pacer *pacer)
{
    if (pacer->sample_was_full && pacer->sample_unqueued_writes > 1)
        pacer->slack = MIN(pacer->slack + SLACK_STEP_UP, MAX_SLACK);
    else
        pacer->slack = MAX(pacer->slack - SLACK_STEP_DOWN, 0);
    pacer->sample_unqueued_writes = 0;
}

/*
 * A large rise in bandwidth is believed at once. Only half of a small one is, as it may be no more than completions
 * that came in a bunch. A fall is believed slowly, and only if the store had all the work that it may have.
 */
static void end_sample(struct pacer *pacer)
{
    uint64_t rate = (uint64_t)((double)pacer->sample_bytes * SECOND_NS / (double)pacer->sample_busy_ns) + 1;
    uint64_t known = pacer->bytes_per_second;
    adjust_slack(pacer);
    if (rate > known)
        pacer->bytes_per_second = rate > known + known / 4 ? rate : (rate + known) / 2;
    else if (pacer->sample_was_full)
        pacer->bytes_per_second -= (known - rate) / 4;
    pacer->sample_bytes = pacer->sample_busy_ns = 0;
    pacer->sample_was_full = false;

    /*
     * A longer latency looks like less bandwidth, which shrinks the window and so loses more bandwidth still. So after
     * a large fall, the latency is measured again.
     */
    pacer->peak_bytes_per_second = MAX(pacer->peak_bytes_per_second, pacer->bytes_per_second);
    if (pacer->bytes_per_second < pacer->peak_bytes_per_second - pacer->peak_bytes_per_second / 4)
        pacer->latency_expires_ns = 0;
}

static void believe_latency(struct pacer *pacer, uint64_t latency_ns, uint64_t now_ns)
{
    pacer->latency_ns = latency_ns;
    pacer->doubted_latency_ns = 0;
    pacer->latency_expires_ns =
        now_ns + clamp(LATENCIES_PER_PROBE * latency_ns, SHORTEST_LATENCY_LIFE_NS, LONGEST_LATENCY_LIFE_NS);
}

/* One late wake-up must not widen the window until the next probe, so a rise has to be seen twice running. */
static void end_probe(struct pacer *pacer, uint64_t latency_ns, uint64_t now_ns)
{
    pacer->peak_bytes_per_second = pacer->bytes_per_second;
    if (pacer->doubted_latency_ns)
        believe_latency(pacer, MIN(latency_ns, pacer->doubted_latency_ns), now_ns);
    else if (latency_ns > pacer->latency_ns + pacer->latency_ns / 8)
        pacer->doubted_latency_ns = latency_ns;
    else
        believe_latency(pacer, latency_ns, now_ns);
}

void pacer_completed(struct pacer *pacer, uint64_t bytes, bool succeeded, uint64_t sent_ns, uint64_t now_ns)
{
    ASSERT(pacer->in_flight_writes && pacer->in_flight_bytes >= bytes);
    bool was_probe = pacer->probing;
    uint64_t busy_ns = now_ns - pacer->busy_from_ns, latency_ns = MAX(1, now_ns - sent_ns);
    pacer->probing = false;
    pacer->busy_from_ns = now_ns;
    pacer->in_flight_writes--;
    pacer->in_flight_bytes -= bytes;
    if (!succeeded)
        return;

    if (was_probe) {
        end_probe(pacer, latency_ns, now_ns);
        return;
    }
    if (latency_ns < pacer->latency_ns)
        believe_latency(pacer, latency_ns, now_ns);
    uint64_t change_ns = MAX(latency_ns, pacer->last_latency_ns) - MIN(latency_ns, pacer->last_latency_ns);
    pacer->jitter_ns = (15 * pacer->jitter_ns + MIN(change_ns, 2 * pacer->latency_ns)) / 16;
    pacer->last_latency_ns = latency_ns;
    pacer->sample_unqueued_writes += met_no_queue(pacer, bytes, latency_ns);
    pacer->sample_bytes += bytes;
    pacer->sample_busy_ns += busy_ns;
    if (pacer->sample_busy_ns >= MAX(SAMPLE_FLOOR_NS, LATENCIES_PER_SAMPLE * pacer->latency_ns))
        end_sample(pacer);
}

void pacer_charge(struct pacer *pacer, uint64_t bytes, uint64_t max_rate, uint64_t now_ns)
{
    ASSERT(max_rate);
    uint64_t from_ns = MAX(pacer->rate_allows_ns, now_ns - MIN(now_ns, RATE_CREDIT_NS));
    pacer->rate_allows_ns = from_ns + divide_up(bytes * SECOND_NS, max_rate);
}

void pacer_saw_read(struct pacer *pacer, uint64_t now_ns)
{
    pacer->readers_until_ns = now_ns + READERS_LINGER_NS;
}

void pacer_saw_backlog(struct pacer *pacer)
{
    pacer->sample_was_full = true;
}

/* Measuring a store's writes, and choosing from that how long each may be and how many may be in flight. */
#include "base/base.h"
#include "store/pacing/cost.h"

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
#define SAMPLE_CEILING_NS (80 * MILLISECOND_NS)

/* Under a cap on the rate, a writer whose timer fired late may make up for this much of the lost time. */
#define RATE_CREDIT_NS (2 * MILLISECOND_NS)

/*
 * A write spends this many times the cost of a request on its bytes, so the store reaches 0.95 of its bandwidth, or
 * just over 0.9 beside readers. But it spends no longer than the time below, since a read or a flush may wait for it.
 */
#define REQUESTS_PER_WRITE_ALONE 19.0
#define REQUESTS_PER_WRITE_WITH_READERS 9.4
#define LONGEST_WRITE_ALONE_NS (40 * MILLISECOND_NS)
#define LONGEST_WRITE_WITH_READERS_NS (12 * MILLISECOND_NS)

/*
 * Even where requests are free for the store they cost CPU time, so a write is a part of the window, in these bounds.
 */
#define SHORT_WRITE_BYTES (64 * KIB)
#define LONG_WRITE_BYTES MIB
/* Beside readers, a store that needs over this time for a short write is sent shorter ones still. */
#define SHORT_WRITE_WITH_READERS_NS (2 * MILLISECOND_NS)
#define SHORTEST_WRITE_BYTES (16 * KIB)

#define PROBE_BYTES (4 * KIB)
#define MAX_WINDOW_BYTES (64 * MIB)

/* A trial that has not had enough writes by then is given up. */
#define TRIAL_LIFE_NS (2 * SECOND_NS)

enum {
    WRITES_PER_WINDOW = 6,
    LATENCIES_PER_SAMPLE = 4,
    JITTERS_PER_SAMPLE = 32,
    JITTERS_PER_RISE = 3,
    LEAST_WRITES_PER_SAMPLE = 4,
    /* A probe leaves the store idle for about two latencies, so there is one in this many latencies. */
    LATENCIES_PER_PROBE = 1000,
    TRIAL_WRITES_PER_WRITE = 4,
};

/* ---- What may be sent ---- */

static bool has_readers(const struct pacer *pacer, uint64_t now_ns)
{
    return now_ns < pacer->readers_until_ns;
}

/* The *lead* is the work that the store should still have in hand when the next write is sent. */
static double lead_ns(const struct pacer *pacer, uint64_t now_ns)
{
    double latency_ns = (double)(pacer->latency_ns + pacer->jitter_ns);
    double work_ns = has_readers(pacer, now_ns)
                         ? MAX(GAIN_WITH_READERS * latency_ns, (double)LEAST_WORK_WITH_READERS_NS)
                         : MAX(GAIN_ALONE * latency_ns, (double)LEAST_WORK_ALONE_NS);
    return work_ns * (1 + pacer->slack);
}

static uint64_t bytes_in(double duration_ns, uint64_t bytes_per_second)
{
    return (uint64_t)(duration_ns * (double)bytes_per_second / SECOND_NS);
}

static uint64_t lead_bytes(const struct pacer *pacer, uint64_t now_ns)
{
    if (!pacer->bytes_per_second)
        return 3 * SHORT_WRITE_BYTES;
    return MIN(bytes_in(lead_ns(pacer, now_ns), pacer->bytes_per_second), MAX_WINDOW_BYTES);
}

static uint64_t write_bytes_alone(const struct pacer *pacer, uint64_t part_bytes)
{
    double moving_ns = MIN(REQUESTS_PER_WRITE_ALONE * pacer->cost.request_ns, (double)LONGEST_WRITE_ALONE_NS);
    return round_up(MAX(part_bytes, bytes_in(moving_ns, pacer->cost.bandwidth)), SHORT_WRITE_BYTES);
}

/* The reads that get in between two writes add to what a write has to make up for. */
static uint64_t write_bytes_with_readers(const struct pacer *pacer, uint64_t part_bytes)
{
    struct store_cost cost = pacer_cost(pacer);
    double read_ns = cost.request_ns + COST_READ_BYTES * cost.byte_ns;
    double fixed_ns = cost.request_ns + pacer->cost.reads_per_write * read_ns;
    double moving_ns = MIN(REQUESTS_PER_WRITE_WITH_READERS * fixed_ns, (double)LONGEST_WRITE_WITH_READERS_NS);
    uint64_t least = round_down(part_bytes, SHORT_WRITE_BYTES);
    if (least == SHORT_WRITE_BYTES)
        least = clamp(bytes_in(SHORT_WRITE_WITH_READERS_NS, pacer->cost.bandwidth), SHORTEST_WRITE_BYTES, least);
    return round_up(MAX(least, bytes_in(moving_ns, pacer->cost.bandwidth)), SHORTEST_WRITE_BYTES / 2);
}

static uint64_t usual_write_bytes(const struct pacer *pacer, uint64_t now_ns)
{
    uint64_t part_bytes = clamp(lead_bytes(pacer, now_ns) / WRITES_PER_WINDOW, SHORT_WRITE_BYTES, LONG_WRITE_BYTES);
    uint64_t bytes = has_readers(pacer, now_ns) && pacer->cost.bandwidth ? write_bytes_with_readers(pacer, part_bytes)
                                                                         : write_bytes_alone(pacer, part_bytes);
    return MIN(bytes, pacer->longest_write_bytes ? pacer->longest_write_bytes : LONG_WRITE_BYTES);
}

void pacer_limit_writes(struct pacer *pacer, uint64_t longest_bytes)
{
    pacer->longest_write_bytes = longest_bytes;
}

uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns)
{
    uint64_t write_bytes = usual_write_bytes(pacer, now_ns);
    return MAX(lead_bytes(pacer, now_ns), write_bytes) + write_bytes;
}

/*
 * When a second write may join the one in flight, if that alone is more than the lead. A read would wait behind both,
 * so while there are readers the second is held back until only the lead should be left of the first.
 */
static uint64_t second_write_ns(const struct pacer *pacer, uint64_t now_ns)
{
    if (!has_readers(pacer, now_ns) || !pacer->bytes_per_second)
        return 0;
    uint64_t first_ns = transfer_ns(pacer->in_flight_bytes, pacer->bytes_per_second);
    return pacer->busy_from_ns + first_ns - MIN(first_ns, (uint64_t)lead_ns(pacer, now_ns));
}

static bool is_in_trial(const struct pacer *pacer, uint64_t now_ns)
{
    return pacer->trial_bytes && now_ns < pacer->trial_expires_ns;
}

static bool wants_probe(const struct pacer *pacer, uint64_t now_ns)
{
    return now_ns >= pacer->latency_expires_ns && !is_in_trial(pacer, now_ns);
}

/* Short scattered writes are few bytes but much work, which the measured rate does not show until some have ended. */
static bool has_enough_seeks(const struct pacer *pacer, uint64_t now_ns)
{
    double each_ns = pacer->cost.request_ns + pacer->cost.seek_ns;
    return pacer->seeks_in_flight > 1 && (pacer->seeks_in_flight - 1) * each_ns > lead_ns(pacer, now_ns);
}

uint64_t pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns)
{
    if (pacer->probing || wants_probe(pacer, now_ns))
        return pacer->in_flight_writes ? 0 : PROBE_BYTES;
    /*
     * A trial has as many bytes in flight as usual, or it would take a store that idles for one with costly requests.
     */
    uint64_t usual_bytes = usual_write_bytes(pacer, now_ns);
    uint64_t bytes = is_in_trial(pacer, now_ns) ? MIN(pacer->trial_bytes, usual_bytes) : usual_bytes;
    bool fits = pacer->in_flight_bytes + bytes <= lead_bytes(pacer, now_ns) + usual_bytes;
    if ((fits && !has_enough_seeks(pacer, now_ns)) ||
        (pacer->in_flight_writes == 1 && now_ns >= second_write_ns(pacer, now_ns)))
        return bytes;
    pacer->sample.was_full = true;
    return 0;
}

uint64_t pacer_admits_at_ns(const struct pacer *pacer, uint64_t now_ns)
{
    uint64_t due_ns = pacer->in_flight_writes == 1 ? second_write_ns(pacer, now_ns) : 0;
    return due_ns > now_ns ? due_ns : NEVER_NS;
}

struct store_cost pacer_cost(const struct pacer *pacer)
{
    const struct cost_model *model = &pacer->cost;
    return (struct store_cost){
        .request_ns = model->request_ns,
        .byte_ns = model->bandwidth ? (double)SECOND_NS / (double)model->bandwidth : 0,
        .seek_ns = model->seek_ns,
    };
}

uint64_t pacer_forecast_ns(const struct pacer *pacer, uint64_t bytes, uint64_t runs, uint64_t now_ns)
{
    struct store_cost cost = pacer_cost(pacer);
    double writes = MAX((double)runs, (double)bytes / (double)usual_write_bytes(pacer, now_ns));
    return (uint64_t)(writes * cost.request_ns + (double)bytes * cost.byte_ns + (double)runs * cost.seek_ns);
}

/* ---- Measuring ---- */

void pacer_sent(struct pacer *pacer, uint64_t bytes, uint64_t now_ns)
{
    if (!pacer->in_flight_writes++) {
        pacer->busy_from_ns = now_ns;
        pacer->probing = wants_probe(pacer, now_ns);
    }
    pacer->in_flight_bytes += bytes;
}

void pacer_saw_seek(struct pacer *pacer)
{
    pacer->seeks_in_flight = MIN(pacer->seeks_in_flight + 1, pacer->in_flight_writes);
}

/* Whether the write took hardly longer than a probe, which shows that it did not wait behind another write. */
static bool met_no_queue(const struct pacer *pacer, uint64_t bytes, uint64_t latency_ns)
{
    if (!pacer->bytes_per_second || bytes < SHORTEST_WRITE_BYTES)
        return false;
    uint64_t moving_ns = transfer_ns(bytes - PROBE_BYTES, MAX(pacer->cost.bandwidth, pacer->bytes_per_second));
    return latency_ns < pacer->latency_ns + pacer->latency_ns / 8 + moving_ns + pacer->jitter_ns / 2;
}

/*
 * If a full window still lets the store idle, the measured bandwidth falls, and the window with it. Slack widens the
 * window to break that spiral. One write that met no queue proves nothing, as the first after a probe never does.
 */
static void adjust_slack(struct pacer *pacer)
{
    if (pacer->sample.was_full && pacer->sample_unqueued_writes > 1)
        pacer->slack = MIN(pacer->slack + SLACK_STEP_UP, MAX_SLACK);
    else
        pacer->slack = MAX(pacer->slack - SLACK_STEP_DOWN, 0);
}

/* A sample's first and last writes may each end early or late, which must be a small part of its time. */
static uint64_t sample_ns(const struct pacer *pacer)
{
    uint64_t steady_ns = MIN(JITTERS_PER_SAMPLE * pacer->jitter_ns, SAMPLE_CEILING_NS);
    return MAX(MAX(SAMPLE_FLOOR_NS, steady_ns), LATENCIES_PER_SAMPLE * pacer->latency_ns);
}

static void begin_trial(struct pacer *pacer, uint64_t now_ns)
{
    uint64_t write_bytes = pacer->sample.bytes / pacer->sample.writes;
    pacer->trial_bytes = round_down(write_bytes / TRIAL_WRITES_PER_WRITE, PROBE_BYTES);
    pacer->trial_expires_ns = now_ns + TRIAL_LIFE_NS;
    pacer->writes_to_skip = pacer->trial_bytes ? pacer->in_flight_writes : 0;
}

static void end_usual_sample(struct pacer *pacer, uint64_t now_ns)
{
    adjust_slack(pacer);
    pacer->bytes_per_second =
        cost_follow_rate(pacer->bytes_per_second, sample_bytes_per_second(&pacer->sample), pacer->sample.was_full);
    if (cost_learn(&pacer->cost, &pacer->sample, pacer->latency_ns, now_ns))
        begin_trial(pacer, now_ns);

    /*
     * A longer latency looks like less bandwidth, which shrinks the window and so loses more bandwidth still. So after
     * a large fall, the latency is measured again.
     */
    pacer->peak_bytes_per_second = MAX(pacer->peak_bytes_per_second, pacer->bytes_per_second);
    if (pacer->bytes_per_second < pacer->peak_bytes_per_second - pacer->peak_bytes_per_second / 4)
        pacer->latency_expires_ns = 0;
}

static void end_sample(struct pacer *pacer, uint64_t now_ns)
{
    if (pacer->trial_bytes) {
        pacer->sample.was_full &= is_in_trial(pacer, now_ns);
        cost_learn_from_trial(&pacer->cost, &pacer->sample, pacer->jitter_ns, now_ns);
        pacer->trial_bytes = 0;
        pacer->writes_to_skip = pacer->in_flight_writes;
    } else {
        end_usual_sample(pacer, now_ns);
    }
    pacer->sample = (struct work_sample){0};
    pacer->sample_unqueued_writes = 0;
}

static void believe_latency(struct pacer *pacer, uint64_t latency_ns, uint64_t now_ns)
{
    /* The slack may have been making up for a latency that was believed too short, and must not do so twice. */
    if (latency_ns > pacer->latency_ns)
        pacer->slack = MAX((1 + pacer->slack) * (double)pacer->latency_ns / (double)latency_ns - 1, 0);
    pacer->latency_ns = latency_ns;
    pacer->doubted_latency_ns = 0;
    pacer->latency_expires_ns =
        now_ns + clamp(LATENCIES_PER_PROBE * latency_ns, SHORTEST_LATENCY_LIFE_NS, LONGEST_LATENCY_LIFE_NS);
}

/* One late wake-up must not widen the window until the next probe, so a rise has to be seen twice running. */
static void end_probe(struct pacer *pacer, uint64_t latency_ns, uint64_t now_ns)
{
    pacer->peak_bytes_per_second = pacer->bytes_per_second;
    /* What jitter can explain is no rise. */
    if (latency_ns > pacer->latency_ns && latency_ns <= pacer->latency_ns + JITTERS_PER_RISE * pacer->jitter_ns)
        latency_ns = pacer->latency_ns;
    if (pacer->doubted_latency_ns)
        believe_latency(pacer, MIN(latency_ns, pacer->doubted_latency_ns), now_ns);
    else if (latency_ns > pacer->latency_ns + pacer->latency_ns / 8)
        pacer->doubted_latency_ns = latency_ns;
    else
        believe_latency(pacer, latency_ns, now_ns);
}

/* When the length of writes changes, so does their latency, and that is no jitter. */
static void measure_jitter(struct pacer *pacer, uint64_t bytes, uint64_t latency_ns)
{
    uint64_t change_ns = MAX(latency_ns, pacer->last_latency_ns) - MIN(latency_ns, pacer->last_latency_ns);
    if (bytes == pacer->last_write_bytes && !pacer->trial_bytes && !pacer->writes_to_skip)
        pacer->jitter_ns = (15 * pacer->jitter_ns + MIN(change_ns, 2 * pacer->latency_ns)) / 16;
    pacer->last_latency_ns = latency_ns;
    pacer->last_write_bytes = bytes;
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
    bool was_seek = pacer->seeks_in_flight, was_of_other_length = pacer->writes_to_skip;
    pacer->seeks_in_flight -= was_seek;
    pacer->writes_to_skip -= was_of_other_length;
    if (!succeeded)
        return;

    if (was_probe) {
        end_probe(pacer, latency_ns, now_ns);
        return;
    }
    if (latency_ns < pacer->latency_ns)
        believe_latency(pacer, latency_ns, now_ns);
    measure_jitter(pacer, bytes, latency_ns);
    if (was_of_other_length)
        return;

    struct work_sample *sample = &pacer->sample;
    pacer->sample_unqueued_writes += met_no_queue(pacer, bytes, latency_ns);
    sample->bytes += bytes;
    sample->busy_ns += busy_ns;
    sample->writes++;
    sample->seeks += was_seek;
    if (sample->busy_ns >= sample_ns(pacer) && sample->writes >= LEAST_WRITES_PER_SAMPLE)
        end_sample(pacer, now_ns);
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
    pacer->sample.reads += pacer->in_flight_writes && !pacer->probing && !pacer->writes_to_skip;
}

void pacer_saw_backlog(struct pacer *pacer)
{
    pacer->sample.was_full = true;
}

/*
 * Learning what a request, a byte and a seek cost one store, from samples of its work.
 *
 *   time for  |            .x   one of the usual length
 *   a request |       .-'
 *             |  .x'            one of a trial
 *  fixed cost +'
 *             +---------------> bytes
 *
 * Writes of one length cannot tell a store that is short of requests from one that is short of bandwidth. So now and
 * then there is a *trial*: one sample of shorter writes. The line through the two points gives the cost of a request.
 * Between trials, the rest of a sample's time is put down to its seeks if most of its writes seek, or else to its
 * bytes.
 */
#include "store/pacing/cost.h"

/* A trial may slow the store for one sample, so trials are this many samples apart, within these bounds. */
enum { SAMPLES_PER_TRIAL = 100 };
#define SHORTEST_TRIAL_PERIOD_NS SECOND_NS
#define LONGEST_TRIAL_PERIOD_NS (10 * SECOND_NS)

/* A fixed cost that is less than this share of a request's time does not affect the length of writes. */
#define NEGLIGIBLE_SHARE 0.025

/*
 * Reads count as short requests, and only one for each write. A store that takes more than that serves them beside the
 * writes, or gives them so much of its time that they are best taken as a loss of bandwidth.
 */
static double reads_of(const struct work_sample *sample)
{
    return MIN(sample->reads, sample->writes);
}

static double requests_of(const struct work_sample *sample)
{
    return sample->writes + reads_of(sample);
}

static double bytes_of(const struct work_sample *sample)
{
    return (double)sample->bytes + reads_of(sample) * COST_READ_BYTES;
}

static double bytes_per_request(const struct work_sample *sample)
{
    return bytes_of(sample) / requests_of(sample);
}

static double ns_per_request(const struct work_sample *sample)
{
    return (double)sample->busy_ns / requests_of(sample);
}

static bool is_scattered(const struct work_sample *sample)
{
    return 2 * sample->seeks > sample->writes;
}

static bool are_alike(double one, double other)
{
    return one <= 1.25 * other && other <= 1.25 * one;
}

uint64_t sample_bytes_per_second(const struct work_sample *sample)
{
    return (uint64_t)((double)sample->bytes * SECOND_NS / (double)sample->busy_ns) + 1;
}

uint64_t cost_follow_rate(uint64_t known, uint64_t seen, bool was_full)
{
    if (seen > known)
        return seen > known + known / 4 ? seen : (seen + known) / 2;
    return was_full ? known - (known - seen) / 4 : known;
}

/* ---- The usual samples ---- */

/*
 * Where requests and seeks explain nearly all of the time, the sample says little of the bandwidth. So it is taken to
 * be at most twice the rate that was seen, and longer writes then show whether there is more.
 */
static uint64_t bandwidth_of(const struct cost_model *model, const struct work_sample *sample)
{
    double busy_ns = (double)sample->busy_ns;
    double moving_ns = busy_ns - requests_of(sample) * model->request_ns - sample->seeks * model->seek_ns;
    return (uint64_t)(bytes_of(sample) * SECOND_NS / MAX(moving_ns, busy_ns / 2)) + 1;
}

static double seek_ns_in(const struct cost_model *model, struct work_per_seek work)
{
    double moving_ns = work.bytes * SECOND_NS / (double)model->bandwidth;
    return MAX(work.busy_ns - work.requests * model->request_ns - moving_ns, 0);
}

/*
 * Scattered writes alone cannot tell slow seeks from a low bandwidth. So their work is kept as it was seen, and the
 * cost of a seek is worked out from it again whenever more is known of the other two.
 */
static void learn_scattered(struct cost_model *model, const struct work_sample *sample)
{
    model->bandwidth = MAX(model->bandwidth, sample_bytes_per_second(sample));
    struct work_per_seek *known = &model->scattered;
    struct work_per_seek seen = {(double)sample->busy_ns / sample->seeks, bytes_of(sample) / sample->seeks,
                                 requests_of(sample) / sample->seeks};
    /* A store that was short of work may have spent its time on latency, so it can show only that seeks cost less. */
    if (!sample->was_full && seek_ns_in(model, seen) >= model->seek_ns)
        return;
    double weight = known->busy_ns > 0 ? 0.25 : 1;
    known->busy_ns += weight * (seen.busy_ns - known->busy_ns);
    known->bytes += weight * (seen.bytes - known->bytes);
    known->requests += weight * (seen.requests - known->requests);
}

/* Whether two samples in a row found the store saturated at one speed, so that a trial can be compared with them. */
static bool is_steady(const struct work_sample *before, const struct work_sample *after)
{
    return before->was_full && after->was_full &&
           are_alike((double)before->bytes / before->writes, (double)after->bytes / after->writes) &&
           are_alike((double)sample_bytes_per_second(before), (double)sample_bytes_per_second(after));
}

bool cost_learn(struct cost_model *model, const struct work_sample *sample, uint64_t latency_ns, uint64_t now_ns)
{
    /*
     * Trials take a while on a store that allows few requests. So unless a reader would suffer, the first guess is
     * high: writes are long at once, and trials shorten them if they can.
     */
    if (!model->has_request_cost && sample->was_full && !sample->reads) {
        model->request_ns = MIN(ns_per_request(sample), (double)latency_ns) / 2;
        model->has_request_cost = true;
    }
    model->reads_per_write += (reads_of(sample) / sample->writes - model->reads_per_write) / 4;
    if (is_scattered(sample))
        learn_scattered(model, sample);
    else
        model->bandwidth = cost_follow_rate(model->bandwidth, bandwidth_of(model, sample), sample->was_full);
    model->seek_ns = seek_ns_in(model, model->scattered);

    bool was_steady = is_steady(&model->latest, sample);
    model->latest = *sample;
    /* A new speed may be that of a volume whose burst credit has run out or come back, so it does not wait its turn. */
    return was_steady && (now_ns >= model->next_trial_ns ||
                          !are_alike((double)sample_bytes_per_second(sample), (double)model->rate_at_trial));
}

/* ---- Trials ---- */

/* Where the line through the two samples meets the axis. */
static double fit_request_ns(const struct work_sample *usual, const struct work_sample *trial)
{
    double byte_ns =
        (ns_per_request(usual) - ns_per_request(trial)) / (bytes_per_request(usual) - bytes_per_request(trial));
    return MAX(ns_per_request(usual) - MAX(byte_ns, 0) * bytes_per_request(usual), 0);
}

/* Returns whether the cost is still in doubt, so that another trial should follow at once. */
static bool learn_request(struct cost_model *model, double seen_ns, double negligible_ns)
{
    double known_ns = model->request_ns;
    if (model->doubted_request_ns > 0) {
        seen_ns = MIN(seen_ns, model->doubted_request_ns);
    } else if (seen_ns > 1.25 * known_ns && seen_ns > negligible_ns) {
        /* One stall must not make writes long, and reads wait behind them. So a rise has to be seen twice running. */
        model->doubted_request_ns = seen_ns;
        return true;
    }
    /*
     * A volume that limits requests and bytes apart shows no cost of a request while writes are long enough. So only
     * half of a fall is believed, and the next trial, of shorter writes, shows whether there is more to it.
     */
    model->request_ns = MAX(seen_ns, (known_ns + seen_ns) / 2);
    model->doubted_request_ns = 0;
    model->has_request_cost = true;
    return seen_ns < known_ns / 2 && model->request_ns > negligible_ns / 2;
}

void cost_learn_from_trial(struct cost_model *model, const struct work_sample *trial, uint64_t jitter_ns,
                           uint64_t now_ns)
{
    const struct work_sample usual = model->latest;
    model->rate_at_trial = sample_bytes_per_second(&usual);
    model->next_trial_ns =
        now_ns + clamp(SAMPLES_PER_TRIAL * trial->busy_ns, SHORTEST_TRIAL_PERIOD_NS, LONGEST_TRIAL_PERIOD_NS);
    if (!trial->was_full || 1.5 * bytes_per_request(trial) > bytes_per_request(&usual))
        return;
    /* The trial may have seemed slow only because its last write ended late. */
    double noise_ns = ns_per_request(&usual) * (double)jitter_ns / (double)trial->busy_ns;
    double seen_ns = MAX(fit_request_ns(&usual, trial) - noise_ns, 0);
    if (learn_request(model, seen_ns, NEGLIGIBLE_SHARE * ns_per_request(&usual)))
        model->next_trial_ns = now_ns;
    if (!is_scattered(&usual))
        model->bandwidth = bandwidth_of(model, &usual);
    model->seek_ns = seek_ns_in(model, model->scattered);
}

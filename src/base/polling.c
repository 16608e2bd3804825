/* The rules for when an event loop polls. */
#include "base/polling.h"

/*
 * A client's window is a few times what a sleep and a wake-up cost. Longer suits slower peers, and wastes more each
 * time one pauses.
 *
 * Between an answer to a loop device and its next request, the kernel wakes the program, perhaps a journal's thread,
 * and the device's own thread, so its window is longer. One commit also mixes short pauses with a few long ones, and a
 * loop that gave up at each of those would sleep through most of the commit.
 */
static const struct {
    uint64_t window_ns;
    unsigned chances;
    bool holds_trials;
} rules[] = {
    [LOOP_PEER_CLIENT] = {50 * MICROSECOND_NS, 1, false},
    [LOOP_PEER_KERNEL] = {200 * MICROSECOND_NS, 4, true},
};

/*
 * Polling helps only while a CPU would otherwise be idle. On a busy machine it takes the CPU from the very threads that
 * make the next request. A process cannot see which case it is in, so now and then the loop holds a *trial*: it spends
 * one batch the other way, and keeps the way that was quicker. Trials grow rarer while they agree, so that they cost
 * little, and one that chance misled is soon repeated.
 */
enum { WAITS_PER_BATCH = 128, MOST_DOUBLINGS = 4 };

/* A longer time between two events counts as this much. It is about a time slice, which a poll can lose to a rival. */
#define LONGEST_GAP_NS (2 * MILLISECOND_NS)

static bool is_trial(const struct polling *polling)
{
    return polling->batches == 1U << polling->trials_agreed;
}

/*
 * Beside busy tasks, each poll can lose a time slice, so the wrong way must not last for a whole batch. A trial ends as
 * soon as it has lost. Any other batch ends once it has taken twice as long as the last, or this long.
 */
#define LONGEST_BATCH_NS (32 * MILLISECOND_NS)

static bool is_batch_over(const struct polling *polling)
{
    uint64_t limit_ns = is_trial(polling) ? polling->last_batch_ns : 2 * polling->last_batch_ns;
    return polling->waits == WAITS_PER_BATCH || polling->batch_ns >= LONGEST_BATCH_NS ||
           (limit_ns > 0 && polling->batch_ns >= limit_ns);
}

static void end_batch(struct polling *polling)
{
    uint64_t whole_ns = polling->batch_ns * WAITS_PER_BATCH / polling->waits;
    if (is_trial(polling)) {
        bool trial_won = whole_ns < polling->last_batch_ns;
        polling->sleep_is_quicker ^= trial_won;
        polling->trials_agreed = trial_won ? 0 : MIN(polling->trials_agreed + 1, MOST_DOUBLINGS);
        polling->batches = 0;
        polling->last_batch_ns = MIN(whole_ns, polling->last_batch_ns);
    } else {
        /* Polling that has suddenly grown slow is put on trial at once. */
        bool has_slowed = !polling->sleep_is_quicker && whole_ns > 2 * polling->last_batch_ns;
        polling->batches = has_slowed ? 1U << polling->trials_agreed : polling->batches + 1;
        polling->last_batch_ns = whole_ns;
    }
    polling->batch_ns = 0;
    polling->waits = 0;
}

uint64_t polling_window_ns(const struct polling *polling, enum loop_peer peer)
{
    bool batch_sleeps = rules[peer].holds_trials && polling->sleep_is_quicker != is_trial(polling);
    return polling->chances > 0 && !batch_sleeps ? rules[peer].window_ns : 0;
}

void polling_note_event(struct polling *polling, enum loop_peer peer, bool caught, uint64_t start_ns, uint64_t now_ns)
{
    if (caught || now_ns - start_ns < rules[peer].window_ns)
        polling->chances = rules[peer].chances;
    else if (polling->chances > 0)
        polling->chances--;
    if (!rules[peer].holds_trials)
        return;

    /* The time from event to event includes the answer, which is dearer when it has to wake an idle CPU. */
    polling->batch_ns += MIN(now_ns - polling->last_event_ns, LONGEST_GAP_NS);
    polling->last_event_ns = now_ns;
    polling->waits++;
    if (is_batch_over(polling))
        end_batch(polling);
}

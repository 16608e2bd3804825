/*
 * Decides whether an event loop polls before it sleeps. Polling saves a peer the cost of waking the loop, and wastes a
 * CPU if the peer does not ask again soon. These rules read no clock, and a zeroed struct polling is ready for use.
 *
 * A *wait* lasts from an answer to the peer until the next event. A *batch* is a run of waits, which either all may
 * poll or all sleep.
 */
#pragma once

#include "base/base.h"

struct polling {
    unsigned chances; /* how many more late events end the polling */

    bool sleep_is_quicker;  /* what the last trial found */
    unsigned trials_agreed; /* how many trials in a row have found that */
    unsigned batches;       /* since the last trial */
    unsigned waits;         /* in this batch */
    uint64_t batch_ns;
    uint64_t last_batch_ns; /* scaled to a whole batch, if that one ended early */
    uint64_t last_event_ns;
};

/* A wait for the peer begins. Returns for how long to poll, which may be 0. */
uint64_t polling_window_ns(const struct polling *polling, enum loop_peer peer);

/* The wait that began at `start_ns` has ended. `caught` says that the poll found the event. */
void polling_note_event(struct polling *polling, enum loop_peer peer, bool caught, uint64_t start_ns, uint64_t now_ns);

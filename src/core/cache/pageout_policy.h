#pragma once

enum pageout_policy {
    PAGEOUT_S3_FIFO,  /* a short inactive queue; a page that returns soon after its eviction goes straight to active */
    PAGEOUT_ONE_PASS, /* cleans dirty frames as the scan meets them */
    PAGEOUT_SECOND_LAP, /* cleans a dirty frame the second time that the scan meets it */

    /* Baselines, which only the simulator chooses. */
    PAGEOUT_TWO_PASS, /* steps over dirty frames, and cleans a few only when a whole pass found nothing clean */
    PAGEOUT_LRU,
    PAGEOUT_POLICIES,
};

static inline const char *pageout_policy_name(enum pageout_policy policy)
{
    static const char *const names[PAGEOUT_POLICIES] = {"s3-fifo", "one-pass", "second-lap", "two-pass", "lru"};
    return names[policy];
}

/* Prints figures that are taken on the virtual clock, as tab-separated values, for `make bench`. */
#include "flood.h"
#include "traces.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_pageout(uint64_t seed)
{
    puts("disk\ttrace\tpolicy\tmisses\twrites");
    for (int spill = 0; spill < 2; spill++) {
        for (enum trace trace = 0; trace < TRACES; trace++) {
            for (enum pageout_policy policy = 0; policy < PAGEOUT_POLICIES; policy++) {
                struct store_counts counts =
                    trace_replay(trace, (struct disk_config){.pageout = policy, .policy = testbed_policy(spill)}, seed);
                printf("%s\t%s\t%s\t%" PRIu64 "\t%" PRIu64 "\n", spill ? "spill" : "cache", trace_name(trace),
                       pageout_policy_name(policy), counts.read_bytes / PAGE, counts.written_bytes / PAGE);
            }
        }
    }
}

static void print_mixed(uint64_t seed)
{
    puts("trace\tread_bytes\tlru_read_bytes");
    for (enum mixed_trace trace = 0; trace < MIXED_TRACES; trace++)
        printf("%s\t%" PRIu64 "\t%" PRIu64 "\n", mixed_trace_name(trace),
               mixed_trace_replay(trace, (struct disk_config){0}, seed), mixed_trace_replay(trace, PLAIN_LRU, seed));
}

static void print_stores(uint64_t seed)
{
    const struct store_timing models[] = {USB_STICK,    DISTANT_DISK,  CLOUD_DISK, UNSTEADY_DISK,
                                          SEEKING_DISK, ELEVATOR_DISK, NVME_DISK};
    puts("device\twindow_bytes\tshare\tlongest_write_ms\tshare_with_reads\tidle_read_ms\tbusy_read_ms");
    for (const struct store_timing *model = models; model < models + COUNT_OF(models); model++) {
        struct flood_result result = flood_measure(*model, seed);
        printf("%s\t%" PRIu64 "\t%.3f\t%.2f\t%.3f\t%.2f\t%.2f\n", model->name, result.window_bytes, result.share,
               (double)result.longest_write_ns / MILLISECOND_NS, result.share_with_reads,
               (double)result.idle_read_ns / MILLISECOND_NS, (double)result.busy_read_ns / MILLISECOND_NS);
    }
}

static void print_volumes(uint64_t seed)
{
    const uint64_t limits[] = {100, 250, 500, 1000, 3000, 16000};
    puts("requests_per_second\tshare");
    for (const uint64_t *limit = limits; limit < limits + COUNT_OF(limits); limit++)
        printf("%" PRIu64 "\t%.3f\n", *limit, flood_volume_share(METERED_VOLUME(*limit), seed));
}

static void print_credit(uint64_t seed)
{
    const struct store_timing models[] = {REQUEST_CREDIT_VOLUME, BYTE_CREDIT_VOLUME};
    puts("device\tshare_before\tshare_after\tlongest_write_ms\tforecast_over_sync");
    for (const struct store_timing *model = models; model < models + COUNT_OF(models); model++) {
        struct credit_result result = flood_past_credit(*model, seed);
        printf("%s\t%.3f\t%.3f\t%.2f\t%.3f\n", model->name, result.share_before, result.share_after,
               (double)result.longest_write_ns / MILLISECOND_NS, result.forecast_over_sync);
    }
}

static void print_commits(uint64_t seed)
{
    const struct store_timing models[] = {USB_STICK, DISTANT_DISK, CLOUD_DISK, SEEKING_DISK, METERED_VOLUME(500)};
    puts("device\tlongest_commit_ms\tshare");
    for (const struct store_timing *model = models; model < models + COUNT_OF(models); model++) {
        struct commit_result result = flood_beside_commits(*model, (struct disk_config){0}, 0, seed);
        printf("%s\t%.1f\t%.3f\n", model->name, (double)result.longest_commit_ns / MILLISECOND_NS, result.share);
    }
}

static void print_isolation(uint64_t seed)
{
    puts("window\tshare");
    printf("own\t%.3f\n", flood_fast_share(0, seed));
    printf("shared\t%.3f\n", flood_fast_share(MIB, seed));
}

int main(int count, char **words)
{
    static const struct {
        const char *name;
        void (*print)(uint64_t seed);
    } tables[] = {{"pageout", print_pageout},    {"mixed", print_mixed},   {"devices", print_stores},
                  {"volumes", print_volumes},    {"credit", print_credit}, {"commits", print_commits},
                  {"isolation", print_isolation}};
    for (size_t at = 0; count == 3 && at < COUNT_OF(tables); at++) {
        if (!strcmp(words[1], tables[at].name)) {
            tables[at].print(strtoull(words[2], NULL, 10));
            return 0;
        }
    }
    fputs("usage: figures pageout|mixed|devices|volumes|credit|commits|isolation SEED\n", stderr);
    return 2;
}

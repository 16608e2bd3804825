#include "flood.h"

double flood_share_over(struct bed_disk *disk, uint64_t duration_ns)
{
    const struct timed_store *store = &disk->stores[0];
    uint64_t before_bytes = store->counts.written_bytes - store->writing_bytes;
    testbed_run_for(disk->bed, duration_ns);
    double bytes = (double)(store->counts.written_bytes - store->writing_bytes - before_bytes);
    return bytes * SECOND_NS / (double)duration_ns / (double)store->model.bytes_per_second;
}

struct flood_result flood_measure(struct store_timing model, uint64_t seed)
{
    struct testbed *bed = testbed_create(64 * MIB, 1, seed);
    struct bed_disk *disk = testbed_add_disk(bed, model, (struct disk_config){0});
    struct load writer = {disk, DISK_WRITE, .request_bytes = 32 * KIB};
    struct load reader = {disk, DISK_READ, PAGE, .start = 32 * GIB, .random_bytes = 32 * GIB};
    uint64_t phase_ns = 128 * MIB * SECOND_NS / model.bytes_per_second;
    struct flood_result result;

    load_start(&writer);
    testbed_run_for(bed, phase_ns / 2);
    result.share = flood_share_over(disk, phase_ns);
    result.write_bytes = disk->stores[0].counts.written_bytes / disk->stores[0].counts.writes;
    result.window_bytes = testbed_stats(disk).stores[0].window_bytes;
    result.longest_write_ns = load_wait_ns(&writer, 1);

    load_start(&reader);
    testbed_run_for(bed, phase_ns / 4);
    load_begin_window(&reader);
    result.share_with_reads = flood_share_over(disk, phase_ns);
    result.busy_read_ns = load_wait_ns(&reader, 0.99);

    load_stop(&writer);
    testbed_perform(disk, DISK_SYNC, 0, 0);
    load_begin_window(&reader);
    testbed_run_for(bed, phase_ns / 4);
    result.idle_read_ns = load_wait_ns(&reader, 0.99);
    load_stop(&reader);
    testbed_destroy(bed);
    return result;
}

double flood_fast_share(uint64_t shared_window_bytes, uint64_t seed)
{
    struct testbed *bed = testbed_create(64 * MIB, 2, seed);
    bed->shared_window_bytes = shared_window_bytes;
    struct store_timing slow_model = CLOUD_DISK;
    slow_model.bytes_per_second /= 10;
    struct load slow = {testbed_add_disk(bed, slow_model, (struct disk_config){0}), DISK_WRITE, .request_bytes = MIB};
    struct load fast = {testbed_add_disk(bed, CLOUD_DISK, (struct disk_config){0}), DISK_WRITE,
                        .request_bytes = 128 * KIB};
    load_start(&slow);
    testbed_run_for(bed, 2 * SECOND_NS);
    load_start(&fast);
    double share = flood_share_over(fast.disk, 3 * SECOND_NS);
    load_stop(&fast);
    load_stop(&slow);
    testbed_destroy(bed);
    return share;
}

double flood_volume_share(struct store_timing model, uint64_t seed)
{
    struct testbed *bed = testbed_create(64 * MIB, 1, seed);
    struct bed_disk *disk = testbed_add_disk(bed, model, (struct disk_config){0});
    for (uint64_t read_bytes = 0; read_bytes < 128 * MIB; read_bytes += PAGE)
        testbed_perform(disk, DISK_READ, 32 * GIB + random_below(&bed->world, 64 * MIB / PAGE) * 2 * PAGE, PAGE);
    testbed_run_for(bed, 3 * SECOND_NS);
    struct load writer = {disk, DISK_WRITE, .request_bytes = 64 * KIB};
    load_start(&writer);
    double share = flood_share_over(disk, 5 * SECOND_NS);
    load_stop(&writer);
    testbed_destroy(bed);
    return share;
}

struct credit_result flood_past_credit(struct store_timing model, uint64_t seed)
{
    struct testbed *bed = testbed_create(64 * MIB, 1, seed);
    struct bed_disk *disk = testbed_add_disk(bed, model, (struct disk_config){0});
    struct load writer = {disk, DISK_WRITE, .request_bytes = 64 * KIB};
    struct credit_result result;
    load_start(&writer);
    result.share_before = flood_share_over(disk, model.burst_ns);
    if (model.burst_bytes_per_second)
        result.share_before *= (double)model.bytes_per_second / (double)model.burst_bytes_per_second;
    testbed_run_for(bed, 2 * SECOND_NS);
    result.share_after = flood_share_over(disk, 3 * SECOND_NS);
    result.longest_write_ns = load_wait_ns(&writer, 1);
    load_stop(&writer);
    double forecast_ns = (double)testbed_stats(disk).writing_ns;
    result.forecast_over_sync = forecast_ns / (double)testbed_perform(disk, DISK_SYNC, 0, 0);
    testbed_destroy(bed);
    return result;
}

struct commit_result flood_beside_commits(struct store_timing model, struct disk_config config, uint64_t pause_ns,
                                          uint64_t seed)
{
    struct testbed *bed = testbed_create(256 * MIB, 1, seed);
    struct bed_disk *disk = testbed_add_disk(bed, model, config);
    double bytes_per_second = (double)model.bytes_per_second * testbed_stats(disk).store_count;
    struct load stream = {disk, DISK_WRITE, .request_bytes = 256 * KIB};
    struct load committer = {disk, DISK_WRITE, PAGE, .start = 32 * GIB, .pause_ns = pause_ns, .commits = true};
    struct commit_result result;
    load_start(&stream);
    testbed_run_for(bed, SECOND_NS);
    load_start(&committer);
    while (committer.wait_count < 4)
        testbed_step(bed);
    load_begin_window(&stream);
    load_begin_window(&committer);
    testbed_run_for(bed, 4 * SECOND_NS);
    result.longest_commit_ns = load_wait_ns(&committer, 1);
    result.share = load_bytes_per_second(&stream) / bytes_per_second;
    load_stop(&stream);
    load_stop(&committer);

    testbed_run_for(bed, 3 * SECOND_NS);
    result.burst_wait_ns = 0;
    for (uint64_t offset = 0; offset < 64 * MIB; offset += MIB)
        result.burst_wait_ns += testbed_perform(disk, DISK_WRITE, 16 * GIB + offset, MIB);
    testbed_destroy(bed);
    return result;
}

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

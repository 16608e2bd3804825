#include "config/footprint.h"

#include "base/base.h"
#include "runtime/runtime.h"
#include "store/rbd/rbd.h"

#include <string.h>
#include <unistd.h>

/*
 * For each page of 4 KiB: a descriptor (32), its use (32), the index (8), a ghost (2), the map of occupied chunks
 * (16), and in the kernel a page table entry (8) and the memfd's tree (10). That is under 2.7%.
 */
#define PAGE_BYTES (4 * KIB)
#define BOOKKEEPING_PER_PAGE_BYTES 108

#define PROCESS_BYTES (4 * MIB) /* the keeper and the worker, in the kernel too */
#define CORE_BYTES (384 * KIB)  /* an I/O thread's stack and receive buffer */
#define DISK_BYTES (512 * KIB)  /* reserve frames, the arena's header, tables and the home thread */
#define FILL_BYTES (8 * MIB)    /* buffers for reads from stores; see disk/fill.h */
#define STORE_BYTES (512 * KIB) /* write-back's tables, and a ring or threads */
#define JOURNAL_BYTES (2 * MIB) /* a deferred disk's buffers */
#define NBD_STORE_BYTES (16 * MIB)
#define RBD_STORE_BYTES (64 * MIB) /* half for its slots, and half as an estimate for librbd */

/* A block device's requests are received into buffers, and stay there while they wait for a store. */
#define FUSE_BYTES (5 * MIB)
#define FUSE_WAITING_BYTES (32 * MIB)
#define UBLK_QUEUE_BYTES (16 * MIB)
enum { UBLK_MOST_QUEUES = 4 };

#define LEAST_CLIENT_BYTES MIB
#define MOST_CLIENT_BYTES (16 * MIB)
enum { BUDGET_PER_CLIENT_BYTE = 8 };

static uint64_t store_bytes(const char *text)
{
    if (source_is_path(text))
        return STORE_BYTES;
    return STORE_BYTES + (rbd_store_kind.recognises(text) ? RBD_STORE_BYTES : NBD_STORE_BYTES);
}

static uint64_t disk_bytes(const struct disk_settings *disk)
{
    if (settings_is_plain(disk))
        return DISK_BYTES;
    uint64_t bytes = DISK_BYTES + FILL_BYTES + (disk->spill_path ? STORE_BYTES : 0);
    for (unsigned i = 0; i < disk->store_count; i++)
        bytes += store_bytes(disk->stores[i]);
    if (disk->durability == DURABILITY_DEFERRED)
        bytes += JOURNAL_BYTES + (disk->journal ? store_bytes(disk->journal) : STORE_BYTES);
    return bytes;
}

uint64_t footprint_client_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    uint64_t all_bytes = MAX(MOST_CLIENT_BYTES, budget_bytes / BUDGET_PER_CLIENT_BYTE);
    return clamp(all_bytes / settings->disk_count, LEAST_CLIENT_BYTES, MOST_CLIENT_BYTES);
}

/* The route is chosen later, so this takes the dearest of those that may be. */
static uint64_t device_bytes(const struct device_settings *device, const struct disk_settings *disk)
{
    uint64_t fuse_bytes = FUSE_BYTES + (settings_is_plain(disk) ? 0 : FUSE_WAITING_BYTES);
    bool may_be_ublk = device->driver ? strcmp(device->driver, "ublk") == 0 : access("/dev/ublk-control", F_OK) == 0;
    uint64_t ublk_bytes = may_be_ublk ? MIN(engine_count_cores(), UBLK_MOST_QUEUES) * UBLK_QUEUE_BYTES : 0;
    return MAX(fuse_bytes, ublk_bytes);
}

/* A disk that is a block device is used through that, so its NBD clients are not counted as well. */
static uint64_t ways_in_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    if (settings->device)
        return device_bytes(settings->device, &settings->disks[0]);
    return settings->disk_count * footprint_client_bytes(settings, budget_bytes);
}

uint64_t footprint_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    uint64_t bytes = budget_bytes + budget_bytes / PAGE_BYTES * BOOKKEEPING_PER_PAGE_BYTES;
    bytes += PROCESS_BYTES + engine_count_cores() * CORE_BYTES + ways_in_bytes(settings, budget_bytes);
    for (unsigned i = 0; i < settings->disk_count; i++)
        bytes += disk_bytes(&settings->disks[i]);
    return bytes;
}

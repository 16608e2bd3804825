#include "blockdev/partitions.h"

#include "base/base.h"
#include "blockdev/internal.h"

#include <blkid.h>
#include <errno.h>
#include <linux/blkpg.h>
#include <string.h>
#include <sys/ioctl.h>

/* libblkid counts in these, whatever the device's sectors are. */
enum { BLKID_UNIT_BYTES = 512 };

static void count_layer(const struct layer *layer, void *count)
{
    (void)layer;
    ++*(unsigned *)count;
}

static void add_partition(const char *device, blkid_probe probe, blkid_partition found)
{
    struct blkpg_partition partition = {
        .pno = blkid_partition_get_partno(found),
        .start = blkid_partition_get_start(found) * BLKID_UNIT_BYTES,
        .length = blkid_partition_get_size(found) * BLKID_UNIT_BYTES,
    };
    /* An extended partition overlaps the logical ones inside it, so only its start is shown, as the kernel does. */
    if (blkid_partition_is_extended(found))
        partition.length = MAX(2 * BLKID_UNIT_BYTES, blkid_probe_get_sectorsize(probe));
    struct blkpg_ioctl_arg request = {.op = BLKPG_ADD_PARTITION, .datalen = sizeof partition, .data = &partition};
    if (ioctl(blkid_probe_get_fd(probe), BLKPG, &request) < 0)
        log_line("partition %d of %s has no device: %s; check the partition table", partition.pno, device,
                 strerror(errno));
}

void partitions_add_missing(const char *device)
{
    unsigned layer_count = 0;
    if (layers_walk(device, count_layer, &layer_count) < 0 || layer_count > 1)
        return;
    blkid_probe probe = blkid_new_probe_from_filename(device);
    blkid_partlist table = probe ? blkid_probe_get_partitions(probe) : NULL;
    for (int i = 0; table && i < blkid_partlist_numof_partitions(table); i++)
        add_partition(device, probe, blkid_partlist_get_partition(table, i));
    blkid_free_probe(probe);
}

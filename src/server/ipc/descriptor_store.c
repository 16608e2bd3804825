/* The descriptors that the keeper holds for its workers, in an array with no order. */
#include "server/ipc/ipc.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 16384 };

struct stored_descriptor {
    struct descriptor_label label;
    disk_id disk;
    int fd;
};

struct descriptor_store {
    unsigned count;
    struct stored_descriptor all[MAX_DESCRIPTORS];
};

int descriptor_store_create(struct descriptor_store **result, struct failure *failure)
{
    *result = calloc(1, sizeof **result);
    return *result ? 0 : fail_out_of_memory(failure);
}

void descriptor_store_destroy(struct descriptor_store *store)
{
    if (store)
        descriptor_store_drop_all(store);
    free(store);
}

void descriptor_store_hand_over(struct handover *handover, struct descriptor_store **result)
{
    struct descriptor_store *store = *result = handover_object(handover, *result, sizeof *store);
    if (!store)
        return;
    HANDOVER_VALUE(handover, "descriptor count", store->count);
    if (store->count > MAX_DESCRIPTORS)
        handover_fail(handover, "too many descriptors are stored");
    for (unsigned i = 0; i < store->count && !handover_has_failed(handover); i++) {
        handover_enter(handover, "descriptor %u", i);
        HANDOVER_VALUE(handover, "label", store->all[i].label);
        HANDOVER_VALUE(handover, "disk", store->all[i].disk);
        handover_fd(handover, "fd", &store->all[i].fd);
        handover_leave(handover);
    }
}

void descriptor_store_keep(struct descriptor_store *store, disk_id disk, struct descriptor_label label, int fd)
{
    ASSERT(fd >= 0);
    if (store->count < MAX_DESCRIPTORS)
        store->all[store->count++] = (struct stored_descriptor){label, disk, fd};
    else
        close(fd);
}

static int take_out(struct descriptor_store *store, unsigned index)
{
    int fd = store->all[index].fd;
    store->all[index] = store->all[--store->count];
    return fd;
}

void descriptor_store_drop(struct descriptor_store *store, disk_id disk, struct descriptor_label label)
{
    for (unsigned i = 0; i < store->count; i++) {
        if (store->all[i].disk == disk && store->all[i].label.serial == label.serial) {
            close(take_out(store, i));
            return;
        }
    }
}

void descriptor_store_drop_disk(struct descriptor_store *store, disk_id disk)
{
    for (unsigned i = store->count; i-- > 0;)
        if (store->all[i].disk == disk)
            close(take_out(store, i));
}

void descriptor_store_drop_all(struct descriptor_store *store)
{
    while (store->count > 0)
        close(take_out(store, store->count - 1));
}

static int claim(struct descriptor_store *store, disk_id disk, bool of_dependant, struct descriptor_label *label)
{
    for (unsigned i = 0; i < store->count; i++) {
        if (store->all[i].disk == disk && (store->all[i].label.purpose == DESCRIPTOR_OF_DEPENDANT) == of_dependant) {
            *label = store->all[i].label;
            return take_out(store, i);
        }
    }
    return -ENOENT;
}

int descriptor_store_claim(struct descriptor_store *store, disk_id disk, struct descriptor_label *label)
{
    return claim(store, disk, false, label);
}

int descriptor_store_claim_dependant(struct descriptor_store *store, disk_id disk, struct descriptor_label *label)
{
    return claim(store, disk, true, label);
}

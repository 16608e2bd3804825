#include "runtime/disk_table.h"

#include "config/config.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void name_the_holder(const struct run_folder *folder, const char *path, struct failure *failure)
{
    struct stat store;
    struct disk_name name;
    long pid;
    if (stat(path, &store) == 0 && name_find_store_holder(folder, &store, &name, &pid))
        fail(failure, EBUSY, "cannot open %s: it is in use by the disk \"%s\" (pid %ld); run \"weir stop %s\" first",
             path, name.text, pid, name.text);
}

static int record_stores(const struct holdings *holdings, const struct disk_holdings *disk, struct failure *failure)
{
    for (unsigned i = 0; i < disk->backing.claim_count; i++) {
        struct stat store;
        int error = fstat(disk->backing.sources[i].fd, &store) < 0 ? -errno : name_record_store(&disk->claim, &store);
        if (error)
            return fail(failure, -error, "cannot write to the run folder %s: %s", holdings->folder.path,
                        strerror(-error));
    }
    return 0;
}

static int take_disk(struct holdings *holdings, const struct disk_settings *settings, struct failure *failure)
{
    const struct run_folder *folder = &holdings->folder;
    struct disk_holdings *disk = &holdings->disks[holdings->disk_count++];
    *disk = (struct disk_holdings){.claim.fd = -1, .control.fd = -1, .backing.arena_fd = -1};

    void *shapes = mmap(NULL, sizeof *disk->shapes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shapes == MAP_FAILED)
        return fail_out_of_memory(failure);
    disk->shapes = shapes;

    int error = name_claim(folder, settings->name, &disk->claim, failure);
    if (error)
        return error;
    error = backing_take(&disk->backing, settings, settings->share.most_bytes, failure);
    if (error == -EBUSY && disk->backing.claim_count < settings->store_count)
        name_the_holder(folder, settings->stores[disk->backing.claim_count], failure);
    if (!error)
        error = record_stores(holdings, disk, failure);
    if (error)
        return error;
    struct run_path control = run_folder_path(folder, disk->claim.name.text, CONTROL_SUFFIX);
    return listener_open_unix(&disk->control, folder, control.text, failure);
}

int holdings_take(struct holdings *holdings, const struct settings *settings, struct failure *failure)
{
    *holdings = (struct holdings){.settings = settings};
    holdings->disks = calloc(settings->disk_count, sizeof *holdings->disks);
    if (!holdings->disks)
        return fail_out_of_memory(failure);

    int error = run_folder_find(&holdings->folder, true, failure);
    for (unsigned i = 0; i < settings->disk_count && !error; i++) {
        error = take_disk(holdings, &settings->disks[i], failure);
        if (error)
            config_blame_disk(settings, &settings->disks[i], error, failure);
    }
    if (error)
        holdings_release(holdings, true);
    return error;
}

void holdings_release_disk(struct holdings *holdings, unsigned index)
{
    struct disk_holdings *disk = &holdings->disks[index];
    listener_close(&disk->control);
    backing_release(&disk->backing, false);
    name_release(&holdings->folder, &disk->claim);
}

void holdings_release(struct holdings *holdings, bool undo)
{
    for (unsigned i = 0; i < holdings->disk_count; i++) {
        listener_close(&holdings->disks[i].control);
        backing_release(&holdings->disks[i].backing, undo);
        if (holdings->disks[i].shapes)
            munmap(holdings->disks[i].shapes, sizeof(struct home_shapes));
    }
    promise_withdraw(&holdings->settings->promise);
    /* Names go last: `weir stop` takes a free name to mean that all the rest is free. */
    for (unsigned i = 0; i < holdings->disk_count; i++)
        name_release(&holdings->folder, &holdings->disks[i].claim);
    free(holdings->disks);
    holdings->disks = NULL;
    holdings->disk_count = 0;
}

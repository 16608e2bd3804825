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

static int record_stores(const struct disk_table *disk_table, const struct disk_entry *disk, struct failure *failure)
{
    for (unsigned i = 0; i < disk->resources.claim_count; i++) {
        struct stat store;
        int error = fstat(disk->resources.sources[i].fd, &store) < 0 ? -errno : name_record_store(&disk->claim, &store);
        if (error)
            return fail(failure, -error, "cannot write to the run folder %s: %s", disk_table->folder.path,
                        strerror(-error));
    }
    return 0;
}

static int take_disk(struct disk_table *disk_table, const struct disk_settings *settings, struct failure *failure)
{
    const struct run_folder *folder = &disk_table->folder;
    struct disk_entry *disk = &disk_table->disks[disk_table->disk_count++];
    *disk = (struct disk_entry){.id = disk_table->disk_count, .claim.fd = -1, .control.fd = -1, .resources.arena_fd = -1};

    void *shapes = mmap(NULL, sizeof *disk->shapes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shapes == MAP_FAILED)
        return fail_out_of_memory(failure);
    disk->shapes = shapes;

    int error = name_claim(folder, settings->name, &disk->claim, failure);
    if (error)
        return error;
    error = resources_take(&disk->resources, settings, settings->share.most_bytes, failure);
    if (error == -EBUSY && disk->resources.claim_count < settings->store_count)
        name_the_holder(folder, settings->stores[disk->resources.claim_count], failure);
    if (!error)
        error = record_stores(disk_table, disk, failure);
    if (error)
        return error;
    struct run_path control = run_folder_path(folder, disk->claim.name.text, CONTROL_SUFFIX);
    return listener_open_unix(&disk->control, folder, control.text, failure);
}

int disk_table_take(struct disk_table *disk_table, const struct settings *settings, struct failure *failure)
{
    *disk_table = (struct disk_table){.settings = settings};
    disk_table->disks = calloc(settings->disk_count, sizeof *disk_table->disks);
    if (!disk_table->disks)
        return fail_out_of_memory(failure);

    int error = run_folder_find(&disk_table->folder, true, failure);
    for (unsigned i = 0; i < settings->disk_count && !error; i++) {
        error = take_disk(disk_table, &settings->disks[i], failure);
        if (error)
            config_blame_disk(settings, &settings->disks[i], error, failure);
    }
    if (error)
        disk_table_release(disk_table, true);
    return error;
}

void disk_table_release_disk(struct disk_table *disk_table, unsigned index)
{
    struct disk_entry *disk = &disk_table->disks[index];
    listener_close(&disk->control);
    resources_release(&disk->resources, false);
    name_release(&disk_table->folder, &disk->claim);
}

void disk_table_release(struct disk_table *disk_table, bool undo)
{
    for (unsigned i = 0; i < disk_table->disk_count; i++) {
        listener_close(&disk_table->disks[i].control);
        resources_release(&disk_table->disks[i].resources, undo);
        if (disk_table->disks[i].shapes)
            munmap(disk_table->disks[i].shapes, sizeof(struct disk_thread_shapes));
    }
    settings_withdraw_promise(disk_table->settings);
    /* Names go last: `weir stop` takes a free name to mean that all the rest is free. */
    for (unsigned i = 0; i < disk_table->disk_count; i++)
        name_release(&disk_table->folder, &disk_table->disks[i].claim);
    free(disk_table->disks);
    disk_table->disks = NULL;
    disk_table->disk_count = 0;
}

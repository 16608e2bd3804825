/* The table of disks: a list of entries, and claiming and releasing what each one holds. */
#include "server/disk_table/state.h"

#include "server/control/control.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The address space that the arenas of one server may take beyond their budgets. */
#define SPARE_ADDRESS_BYTES (512 * GIB)

/* ---- Adding ---- */

void table_gather_settings(struct disk_table *table)
{
    table->settings.disks = table->serving;
    table->settings.disk_count = 0;
    DISK_TABLE_FOREACH (entry, table)
        if (disk_entry_state(entry) == DISK_SERVING && table->settings.disk_count < SETTINGS_MAX_DISKS)
            table->serving[table->settings.disk_count++] = entry->settings;
}

int disk_table_create(struct settings *settings, struct disk_table **result, struct failure *failure)
{
    struct disk_table *table = *result = calloc(1, sizeof *table);
    if (!table)
        return fail_out_of_memory(failure);
    TAILQ_INIT(&table->entries);
    table->settings = *settings;
    table->settings.start_folder = getcwd(NULL, 0);
    *settings = (struct settings){.disks = settings->disks, .disk_count = settings->disk_count};
    table_gather_settings(table);
    int error = run_folder_find(&table->folder, true, failure);
    for (unsigned i = 0; i < settings->disk_count && !error; i++)
        error = disk_table_add(table, &settings->disks[i], settings->disk_count, failure);
    return error;
}

/* Returns NULL when out of memory. */
static struct disk_entry *append_entry(struct disk_table *table, struct disk_settings *settings)
{
    struct disk_entry *entry = malloc(sizeof *entry);
    void *state = entry ? shared_memory_create(sizeof *entry->state) : NULL;
    if (!state) {
        free(entry);
        return NULL;
    }
    *entry = (struct disk_entry){.table = table,
                                 .id = ++table->last_id,
                                 .settings = *settings,
                                 .claim.fd = -1,
                                 .control.fd = -1,
                                 .state = state};
    *settings = (struct disk_settings){0};
    *entry->state = DISK_SERVING;
    TAILQ_INSERT_TAIL(&table->entries, entry, link);
    return entry;
}

/* An arena's unused room costs no memory, but it does count against these two limits. */
static uint64_t choose_memory_ceiling(const struct disk_settings *settings, unsigned disk_count)
{
    struct rlimit addresses, file_size;
    if (settings->base || getrlimit(RLIMIT_AS, &addresses) < 0 || getrlimit(RLIMIT_FSIZE, &file_size) < 0 ||
        addresses.rlim_cur != RLIM_INFINITY || file_size.rlim_cur != RLIM_INFINITY)
        return 0;
    return MIN(memory_limit_of_ram().bytes, SPARE_ADDRESS_BYTES / MAX(disk_count, 2));
}

/* If the store that was refused belongs to another disk, rewrites the failure to say which. */
static void explain_busy_store(const struct disk_table *table, const struct disk_entry *entry, struct failure *failure)
{
    unsigned refused = resources_source_count(entry->resources);
    if (refused >= entry->settings.store_count)
        return;
    const char *path = entry->settings.stores[refused];
    struct stat store;
    struct disk_name name;
    long pid;
    if (stat(path, &store) == 0 && name_find_store_holder(&table->folder, &store, &name, &pid))
        fail(failure, EBUSY, "cannot open %s: it is in use by the disk \"%s\" (pid %ld); run \"weir stop %s\" first",
             path, name.text, pid, name.text);
}

/* Notes the stores in the run folder, where another server's explain_busy_store finds them. */
static int record_stores(const struct disk_table *table, const struct disk_entry *entry, struct failure *failure)
{
    for (unsigned i = 0; i < resources_source_count(entry->resources); i++) {
        struct stat store;
        int fd = resources_source(entry->resources, i)->fd;
        if (fd < 0) /* a snapshot, which no other server could claim */
            continue;
        int error = fstat(fd, &store) < 0 ? -errno : name_record_store(&entry->claim, &store);
        if (error)
            return fail(failure, -error, "cannot write to the run folder %s: %s", table->folder.path, strerror(-error));
    }
    return 0;
}

static int claim_disk(struct disk_table *table, struct disk_entry *entry, struct failure *failure)
{
    const struct disk_settings *settings = &entry->settings;
    int error = name_claim(&table->folder, settings->name, &entry->claim, failure);
    if (error)
        return error;
    error = resources_create(settings, settings->share.most_bytes, &entry->resources, failure);
    if (error == -EBUSY)
        explain_busy_store(table, entry, failure);
    if (!error)
        error = record_stores(table, entry, failure);
    if (error)
        return error;
    struct run_path control = run_folder_path(&table->folder, disk_entry_name(entry), CONTROL_SUFFIX);
    return listener_open_unix(&entry->control, &table->folder, control.text, failure);
}

int disk_table_add(struct disk_table *table, struct disk_settings *settings, unsigned disk_count,
                   struct failure *failure)
{
    settings->memory_ceiling_bytes = choose_memory_ceiling(settings, disk_count);
    struct disk_entry *entry = append_entry(table, settings);
    if (!entry)
        return fail_out_of_memory(failure);
    table_gather_settings(table);
    int error = claim_disk(table, entry, failure);
    return error ? config_blame_disk(&table->settings, &entry->settings, error, failure) : 0;
}

/* ---- Changing ---- */

void disk_table_commit(struct disk_table *table, struct settings *wanted, const disk_id *ids)
{
    settings_take_plan(&table->settings, wanted);
    for (unsigned i = 0; i < wanted->disk_count; i++) {
        struct disk_entry *entry = disk_table_find(table, ids[i]);
        if (!entry)
            continue;
        settings_take_live(&entry->settings, &wanted->disks[i]);
        if (entry->resources)
            resources_follow_size(entry->resources);
    }
    table_gather_settings(table);
}

/* ---- Removing ---- */

static void release_all_but_name(struct disk_entry *entry, bool undo)
{
    listener_close(&entry->control);
    resources_destroy(entry->resources, undo);
    entry->resources = NULL;
}

void disk_table_remove(struct disk_table *table, struct disk_entry *entry)
{
    /* The name goes last, because `weir stop` takes a free name to mean that all the rest is free. */
    release_all_but_name(entry, false);
    name_release(&table->folder, &entry->claim);
    shared_memory_free((void *)entry->state);
    TAILQ_REMOVE(&table->entries, entry, link);
    settings_free_disk(&entry->settings);
    free(entry);
    table_gather_settings(table);
}

void disk_table_undo_add(struct disk_table *table, struct disk_entry *entry)
{
    release_all_but_name(entry, true);
    disk_table_remove(table, entry);
}

void disk_entry_close_name(struct disk_entry *entry)
{
    ASSERT(disk_entry_state(entry) != DISK_SERVING);
    listener_close(&entry->control);
    if (entry->claim.fd >= 0)
        close(entry->claim.fd);
    entry->claim.fd = -1;
}

void disk_table_forget(struct disk_table *table, struct disk_entry *entry)
{
    disk_entry_close_name(entry); /* which leaves disk_table_remove no name to release */
    disk_table_remove(table, entry);
}

void disk_table_destroy(struct disk_table *table, bool undo)
{
    if (!table)
        return;
    /* No name is released until the whole server's stores and memory are free. */
    DISK_TABLE_FOREACH (entry, table)
        release_all_but_name(entry, undo);
    settings_withdraw_promise(&table->settings);
    for (struct disk_entry *entry = disk_table_first(table), *next; entry; entry = next) {
        next = disk_table_next(entry);
        disk_table_remove(table, entry);
    }
    table->settings.disks = NULL;
    settings_free(&table->settings);
    free(table);
}

/* ---- Reading the table ---- */

const struct settings *disk_table_settings(const struct disk_table *table)
{
    return &table->settings;
}

const struct run_folder *disk_table_folder(const struct disk_table *table)
{
    return &table->folder;
}

unsigned disk_table_count(const struct disk_table *table)
{
    unsigned count = 0;
    DISK_TABLE_FOREACH (entry, table)
        count++;
    return count;
}

disk_id disk_table_last_id(const struct disk_table *table)
{
    return table->last_id;
}

struct disk_entry *disk_table_find(const struct disk_table *table, disk_id id)
{
    DISK_TABLE_FOREACH (entry, table)
        if (entry->id == id)
            return entry;
    return NULL;
}

struct disk_entry *disk_table_first(const struct disk_table *table)
{
    return TAILQ_FIRST(&table->entries);
}

struct disk_entry *disk_table_next(const struct disk_entry *entry)
{
    return TAILQ_NEXT(entry, link);
}

unsigned disk_table_count_serving(const struct disk_table *table)
{
    unsigned count = 0;
    DISK_TABLE_FOREACH (entry, table)
        count += disk_entry_state(entry) == DISK_SERVING;
    return count;
}

const char *disk_table_server_name(const struct disk_table *table)
{
    ASSERT(!TAILQ_EMPTY(&table->entries));
    DISK_TABLE_FOREACH (entry, table)
        if (disk_entry_state(entry) == DISK_SERVING)
            return disk_entry_name(entry);
    return disk_entry_name(disk_table_first(table));
}

/* ---- One disk ---- */

disk_id disk_entry_id(const struct disk_entry *entry)
{
    return entry->id;
}

const char *disk_entry_name(const struct disk_entry *entry)
{
    return entry->claim.name.text;
}

const struct disk_settings *disk_entry_settings(const struct disk_entry *entry)
{
    return &entry->settings;
}

const struct resources *disk_entry_resources(const struct disk_entry *entry)
{
    return entry->resources;
}

int disk_entry_control_fd(const struct disk_entry *entry)
{
    return entry->control.fd;
}

void disk_entry_set_inherited(struct disk_entry *entry)
{
    resources_set_inherited(entry->resources);
}

enum disk_state disk_entry_state(const struct disk_entry *entry)
{
    return *entry->state;
}

void disk_entry_set_state(struct disk_entry *entry, enum disk_state state)
{
    ASSERT(state != DISK_SERVING);
    *entry->state = state;
    table_gather_settings(entry->table);
}

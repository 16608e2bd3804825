/* Works out the settings that a running server is to have after `weir set` or `weir reload`. */
#include "config/private.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* ---- What can change ---- */

static bool is_among(const struct setting *setting, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(setting->name, names[i]) == 0)
            return true;
    return false;
}

bool setting_is_live(const struct setting *setting)
{
    static const char *const names[] = {"size", "memory", "delay", "max-rate", "store-timeout"};
    return is_among(setting, names, COUNT_OF(names));
}

/* These say what to do at a start. A running disk has no use for them, so it does not matter if they differ. */
static bool acts_only_at_start(const struct setting *setting)
{
    static const char *const names[] = {"force", "preload", "config"};
    return is_among(setting, names, COUNT_OF(names));
}

void settings_take_live(struct disk_settings *disk, const struct disk_settings *wanted)
{
    /* Other threads read the settings, so what stays the same is not written. */
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        char *field = (char *)disk + setting->field_offset;
        const char *value = (const char *)wanted + setting->field_offset;
        if (setting->scope == SETTING_DISK && setting_is_live(setting) &&
            memcmp(field, value, setting->field_bytes) != 0)
            memcpy(field, value, setting->field_bytes);
    }
    disk->share = wanted->share;
    disk->config_line = wanted->config_line;
}

void settings_take_plan(struct settings *settings, struct settings *wanted)
{
    settings->memory_bytes = wanted->memory_bytes;
    settings->wanted_memory_bytes = wanted->wanted_memory_bytes;
    settings->page_cache_bytes = wanted->page_cache_bytes;
    if (!wanted->promise)
        return;
    promise_close(settings->promise);
    settings->promise = wanted->promise;
    wanted->promise = NULL;
}

/* ---- Beginning and ending a change ---- */

int settings_change_begin(struct settings_change *change, const struct settings *current, struct failure *failure)
{
    *change = (struct settings_change){.wanted = *current, .running_count = current->disk_count};
    change->wanted.promise = NULL;
    change->wanted.disks = calloc(SETTINGS_MAX_DISKS, sizeof *current->disks);
    if (!change->wanted.disks)
        return fail_out_of_memory(failure);
    memcpy(change->wanted.disks, current->disks, current->disk_count * sizeof *current->disks);
    return 0;
}

void settings_change_end(struct settings_change *change, const struct settings *current)
{
    /* A promise that is still here was never taken, and it has replaced the amounts of the current one. */
    if (change->wanted.promise)
        promise_restore(current->promise);
    promise_close(change->wanted.promise);
    free(change->wanted.disks);
    settings_free(&change->file);
    *change = (struct settings_change){0};
}

/* ---- weir set ---- */

static uint64_t budget_for_size(const struct disk_settings *disk)
{
    return settings_memory_to_hold(disk, disk->size_bytes);
}

int settings_change_set(struct settings_change *change, unsigned index, const char *key, const char *value,
                        struct failure *failure)
{
    ASSERT(index < change->running_count);
    const struct setting *setting = settings_find(key);
    if (!setting || !setting_is_live(setting))
        return fail(failure, EINVAL, "--%.200s cannot change while a disk runs; see \"weir set --help\"", key);
    struct settings one = {.disks = &change->wanted.disks[index], .disk_count = 1};
    bool budget_follows = one.disks->budget_is_size && change->wanted.wanted_memory_bytes == budget_for_size(one.disks);
    int error = settings_set(&one, key, value, failure);
    if (error)
        return error;
    if (one.memory_bytes)
        change->wanted.wanted_memory_bytes = one.memory_bytes;
    else if (budget_follows)
        change->wanted.wanted_memory_bytes = budget_for_size(one.disks);
    change->needs_plan |= one.memory_bytes || setting == settings_find("size");
    return check_disk_alone(one.disks, failure);
}

/* ---- weir reload ---- */

static bool texts_differ(const char *one, const char *other)
{
    return one && other ? strcmp(one, other) != 0 : one != other;
}

static bool stores_differ(const struct disk_settings *one, const struct disk_settings *other)
{
    bool differ = one->store_count != other->store_count;
    for (unsigned i = 0; i < one->store_count && !differ; i++)
        differ = texts_differ(one->stores[i], other->stores[i]);
    return differ;
}

/* Both owners are of the setting's scope. */
static bool values_differ(const struct setting *setting, const void *one, const void *other)
{
    if (setting == settings_find("store"))
        return stores_differ(one, other);
    const void *first = (const char *)one + setting->field_offset;
    const void *second = (const char *)other + setting->field_offset;
    if (setting->is_text)
        return texts_differ(*(char *const *)first, *(char *const *)second);
    return memcmp(first, second, setting->field_bytes) != 0;
}

/* Returns an option that differs although it cannot change, or NULL. */
static const struct setting *find_fixed_difference(enum setting_scope scope, const void *running, const void *read,
                                                   uint64_t ignored)
{
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (setting->scope == scope && !(ignored & setting_bit(setting)) && !setting_is_live(setting) &&
            !acts_only_at_start(setting) && values_differ(setting, running, read))
            return setting;
    return NULL;
}

static int read_file_again(struct settings_change *change, struct failure *failure)
{
    const struct settings *running = &change->wanted;
    struct settings *file = &change->file;
    if (!running->config_path)
        return fail(failure, EINVAL, "its server was started without --config; use \"weir set\"");
    file->config_path = strdup(running->config_path);
    file->start_folder = running->start_folder ? strdup(running->start_folder) : NULL;
    if (!file->config_path)
        return fail_out_of_memory(failure);
    struct path_text path = settings_path_from_start(running, running->config_path);
    struct stat status;
    if (strcmp(path.text, "/dev/stdin") == 0 || (stat(path.text, &status) == 0 && !S_ISREG(status.st_mode)))
        return fail(failure, EINVAL, "%s is no regular file, so it cannot be read again", running->config_path);
    file->given = running->overridden;
    file->device = running->device;
    int error = config_read(file, failure);
    return error ? error : check_disks(file, failure);
}

static int compare_servers(struct settings_change *change, struct failure *failure)
{
    struct settings *wanted = &change->wanted;
    const struct settings *file = &change->file;
    const struct setting *fixed = find_fixed_difference(SETTING_SERVER, wanted, file, wanted->overridden);
    if (fixed) {
        fail(failure, EINVAL, "%s cannot change while the server runs; put it back, or stop and start the server",
             fixed->name);
        return config_blame_line(file, file->key_lines[fixed - settings_table], -EINVAL, failure);
    }
    if (!(wanted->overridden & setting_bit(settings_find("memory"))) &&
        file->memory_bytes != wanted->wanted_memory_bytes) {
        wanted->wanted_memory_bytes = file->memory_bytes;
        change->needs_plan = true;
    }
    return 0;
}

static int compare_disks(struct settings_change *change, struct disk_settings *wanted, struct disk_settings *read,
                         struct failure *failure)
{
    /* A mount turns these on by itself. */
    if (change->wanted.device) {
        read->wired |= wanted->wired && change->wanted.page_cache_bytes;
        read->discard |= wanted->discard;
    }
    const struct setting *fixed = find_fixed_difference(SETTING_DISK, wanted, read, 0);
    if (fixed) {
        unsigned line = read->key_lines[fixed - settings_table];
        fail(failure, EINVAL,
             "[disk %s]: %s cannot change while the disk runs; put it back, or run \"weir stop %s\" and reload again",
             read->name, fixed->name, read->name);
        return config_blame_line(&change->file, line ? line : read->config_line, -EINVAL, failure);
    }
    /* A store that has grown may be larger than its line says, as at a start. */
    if (read->store_count > 0)
        read->size_bytes = MAX(read->size_bytes, wanted->size_bytes);
    change->needs_plan |= read->size_bytes != wanted->size_bytes;
    read->share = wanted->share;
    settings_take_live(wanted, read);
    return 0;
}

static int add_new_disk(struct settings_change *change, const struct disk_settings *read, struct failure *failure)
{
    struct settings *wanted = &change->wanted;
    int error = 0;
    if (wanted->device)
        error = fail(failure, EINVAL, "a block device takes one disk; give this one a file of its own");
    else if (wanted->disk_count == SETTINGS_MAX_DISKS)
        error = fail(failure, EINVAL, "a server has at most %d disks, with those that have left the file; stop those",
                     SETTINGS_MAX_DISKS);
    if (error)
        return config_blame_disk(&change->file, read, error, failure);
    wanted->disks[wanted->disk_count++] = *read;
    change->needs_plan = true;
    return 0;
}

int settings_change_reload(struct settings_change *change, struct failure *failure)
{
    int error = read_file_again(change, failure);
    if (!error)
        error = compare_servers(change, failure);
    for (unsigned i = 0; i < change->running_count; i++)
        change->has_left[i] = true;
    for (unsigned i = 0; i < change->file.disk_count && !error; i++) {
        struct disk_settings *read = &change->file.disks[i];
        unsigned index = 0;
        while (index < change->running_count && texts_differ(change->wanted.disks[index].name, read->name))
            index++;
        if (index == change->running_count) {
            error = add_new_disk(change, read, failure);
        } else {
            change->has_left[index] = false;
            error = compare_disks(change, &change->wanted.disks[index], read, failure);
        }
    }
    return error;
}

int settings_change_plan(struct settings_change *change, const struct settings *current, const char *shared_folder,
                         struct failure *failure)
{
    return change->needs_plan ? plan_memory_again(&change->wanted, current, shared_folder, failure) : 0;
}

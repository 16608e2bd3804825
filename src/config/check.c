/* Checks the rules that involve more than one option, or more than one disk. */
#include "config/private.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static int check_disk(const struct disk_settings *disk, struct failure *failure)
{
    if (disk->store_count == 0 && disk->size_bytes == 0)
        return fail(failure, EINVAL, "nothing to serve; name a file or device, or give --size for a memory disk");
    if (disk->store_count > 0 && disk->size_is_share)
        return fail(failure, EINVAL, "--size: a percentage is for a memory disk; give a store's size such as 20G");
    if (disk->store_count < 2 && disk->stripe_bytes)
        return fail(failure, EINVAL, "--stripe needs two stores or more; name all the members, or leave it out");
    for (unsigned i = 0; i < disk->store_count; i++)
        for (unsigned earlier = 0; earlier < i; earlier++)
            if (strcmp(disk->stores[earlier], disk->stores[i]) == 0)
                return fail(failure, EINVAL, "%s is given twice; name each member once", disk->stores[i]);
    if (disk->store_count == 0 && disk->journal)
        return fail(failure, EINVAL, "--journal needs a store, as a memory disk has no journal; name one");
    if (disk->store_count == 0 && disk->durability == DURABILITY_THROUGH)
        return fail(failure, EINVAL, "--durability %s needs a store, as nothing on a memory disk is durable; name one",
                    durability_name(disk->durability));
    return 0;
}

static int check_overlay(const struct disk_settings *disk, struct failure *failure)
{
    if (disk->store_count == 0)
        return fail(failure, EINVAL,
                    "--overlay needs a store to lie over; name one, or leave it out for a memory disk");
    if (disk->store_count > 1)
        return fail(failure, EINVAL,
                    "--overlay takes one store; serve the stripe with --read-only, and name its NBD URI as the store");
    if (disk->durability != DURABILITY_SAFE)
        return fail(failure, EINVAL,
                    "--durability %s cannot work with --overlay, whose changes are never durable; leave one out",
                    durability_name(disk->durability));
    if (disk->max_rate && !disk->spill_path)
        return fail(failure, EINVAL, "--max-rate needs --spill here, as an overlay writes nowhere else; add it");
    return 0;
}

static int check_listen(const struct settings *settings, struct failure *failure)
{
    if (settings->tls_certificates_path && settings->tls_psk_path)
        return fail(failure, EINVAL, "--tls-certificates and --tls-psk are two ways to check clients; give one");
    for (const struct addrinfo *address = settings->listen_addresses; address; address = address->ai_next)
        if (!settings_allow_remote_clients(settings) && !socket_address_is_local(address->ai_addr))
            return fail(failure, EINVAL,
                        "--listen: anyone who can reach %s could use the disk; listen on 127.0.0.1, or add "
                        "--tls-certificates, --tls-psk or --insecure",
                        settings->listen_text);
    return 0;
}

static int check_memory_options(const struct disk_settings *disk, struct failure *failure)
{
    if (disk->spill_path && disk->store_count > 0 && !disk->overlay)
        return fail(failure, EINVAL,
                    "--spill is for a memory disk or an --overlay, and a cache already has its store; leave one out");
    if (disk->compression && disk->store_count > 0 && !disk->overlay)
        return fail(failure, EINVAL,
                    "--compress is for a memory disk or an --overlay, and a cache keeps its data raw; leave it out");
    if (disk->compression && disk->wired)
        return fail(failure, EINVAL,
                    "--wired cannot work with --compress, which moves memory between raw and compressed data; leave "
                    "one out");
    if (disk->preload && disk->store_count == 0)
        return fail(failure, EINVAL, "--preload needs a store to read; name one");
    if (disk->warm_start && disk->store_count == 0)
        return fail(failure, EINVAL, "--warm-start needs a store to read, as a memory disk starts empty; name one");
    if (disk->pageout != PAGEOUT_S3_FIFO && settings_is_plain(disk))
        return fail(failure, EINVAL, "--pageout needs a store or --spill, as a memory disk evicts nothing; add one");
    if (disk->max_rate && settings_is_plain(disk))
        return fail(failure, EINVAL, "--max-rate needs a store or --spill, as a memory disk writes nowhere; add one");
    return 0;
}

static bool is_same_store(const char *one, const char *other)
{
    struct stat first, second;
    if (stat(one, &first) < 0 || stat(other, &second) < 0)
        return strcmp(one, other) == 0;
    if (S_ISBLK(first.st_mode) && S_ISBLK(second.st_mode))
        return first.st_rdev == second.st_rdev;
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static int check_apart(const struct disk_settings *disk, const struct disk_settings *other, struct failure *failure)
{
    bool may_share = (disk->read_only || disk->overlay) && (other->read_only || other->overlay);
    for (unsigned i = 0; i < disk->store_count && !may_share; i++)
        for (unsigned j = 0; j < other->store_count; j++)
            if (is_same_store(disk->stores[i], other->stores[j]))
                return fail(failure, EINVAL, "%s is already a store of [disk %s]; give each disk its own",
                            disk->stores[i], other->name);
    return 0;
}

static bool has_member(const struct disk_settings *disk, const char *store)
{
    bool is_member = false;
    for (unsigned i = 0; i < disk->store_count; i++)
        is_member |= is_same_store(store, disk->stores[i]);
    return is_member;
}

static bool is_named_by(const char *store, const char *option)
{
    return option && is_same_store(store, option);
}

/* How many times the server's disks name this store: as a member, a journal, a read cache or a write log. */
static int count_uses(const struct settings *settings, const char *store)
{
    int count = 0;
    for (const struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++)
        count += has_member(disk, store) + is_named_by(store, disk->journal) + is_named_by(store, disk->read_cache) +
                 is_named_by(store, disk->write_log);
    return count;
}

static int check_journal(const struct settings *settings, const struct disk_settings *disk, struct failure *failure)
{
    if (count_uses(settings, disk->journal) > 1)
        return fail(failure, EINVAL, "--journal: %s is already a store or a journal; give the journal one of its own",
                    disk->journal);
    return 0;
}

static int check_read_cache(const struct settings *settings, const struct disk_settings *disk, struct failure *failure)
{
    if (!disk->read_cache && disk->read_cache_bytes)
        return fail(failure, EINVAL, "--read-cache-size needs --read-cache; name the file to create");
    if (!disk->read_cache)
        return 0;
    if (disk->store_count == 0)
        return fail(failure, EINVAL, "--read-cache needs a store to cache; name one, or use --spill for a memory disk");
    if (count_uses(settings, disk->read_cache) > 1)
        return fail(failure, EINVAL,
                    "--read-cache: %s already has another use; give the cache a file or a partition of its own",
                    disk->read_cache);
    return 0;
}

static int check_write_log(const struct settings *settings, const struct disk_settings *disk, struct failure *failure)
{
    if (!disk->write_log && disk->write_log_bytes)
        return fail(failure, EINVAL, "--write-log-size needs --write-log; name the file to create");
    if (!disk->write_log)
        return 0;
    if (disk->store_count == 0)
        return fail(failure, EINVAL, "--write-log needs a store, as nothing on a memory disk is durable; name one");
    if (disk->overlay)
        return fail(failure, EINVAL,
                    "--write-log cannot work with --overlay, whose changes are never durable; leave one out");
    if (disk->durability == DURABILITY_DEFERRED)
        return fail(failure, EINVAL,
                    "--write-log cannot speed up --durability deferred, whose flushes do not wait; leave that out, or "
                    "give the SSD to --journal");
    if (count_uses(settings, disk->write_log) > 1)
        return fail(failure, EINVAL,
                    "--write-log: %s already has another use; give the log a file or a partition of its own",
                    disk->write_log);
    return 0;
}

int check_disk_alone(const struct disk_settings *disk, struct failure *failure)
{
    int error = disk->overlay ? check_overlay(disk, failure) : 0;
    if (!error)
        error = check_disk(disk, failure);
    return error ? error : check_memory_options(disk, failure);
}

static int check_disk_among_others(const struct settings *settings, unsigned index, struct failure *failure)
{
    const struct disk_settings *disk = &settings->disks[index];
    int error = check_disk_alone(disk, failure);
    if (!error)
        error = check_read_cache(settings, disk, failure);
    if (!error)
        error = check_write_log(settings, disk, failure);
    if (!error && disk->journal)
        error = check_journal(settings, disk, failure);
    for (unsigned i = 0; i < index && !error; i++)
        error = check_apart(disk, &settings->disks[i], failure);
    return error ? config_blame_disk(settings, disk, error, failure) : 0;
}

static void note_mounting(struct settings *settings)
{
    const struct device_settings *device = settings->device;
    struct disk_settings *disk = &settings->disks[0];
    disk->is_attached = device != NULL;
    disk->is_mounted = device && device->directory;
    disk->is_erased = disk->is_mounted && device->mkfs && device->force && !device->partition;
}

int check_disks(struct settings *settings, struct failure *failure)
{
    int error = 0;
    for (unsigned i = 0; i < settings->disk_count && !error; i++)
        error = check_disk_among_others(settings, i, failure);
    if (!error)
        note_mounting(settings);
    return error;
}

int settings_check(struct settings *settings, struct failure *failure)
{
    int error = settings->config_path ? config_read(settings, failure) : 0;
    if (!error)
        error = check_listen(settings, failure);
    return error ? error : check_disks(settings, failure);
}

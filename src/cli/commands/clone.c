/* The commands that derive a disk from a running one: snapshot and clone. Each starts a server of its own. */
#include "cli/commands/commands.h"

#include "cli/attach/attach.h"
#include "cli/client/client.h"
#include "cli/commands/internal.h"
#include "export/snapshot/snapshot.h"
#include "runtime/runtime.h"
#include "server/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A snapshot disk caches only what its source has no frame for, so it needs little memory of its own. */
#define SNAPSHOT_CACHE_BYTES (8 * MIB)
#define LEAST_MEMORY_BYTES MIB

/* The parts of --memory that go to a snapshot disk's cache, and to the ring of a snapshot that spills. */
enum { MEMORY_PER_CACHE = 8, MEMORY_PER_RING = 4 };

/* By default a clone that spills gets this part of what is left of the quota, so that hundreds more still get some. */
enum { QUOTA_PER_SPILLING_CLONE = 64 };

/* The options of both commands, and then those that only a clone has. */
static const char *const option_names[] = {
    "memory",  "spill",    "store-timeout", "socket",     "listen",   "vhost-user", "tls-certificates",
    "tls-psk", "insecure", "name",          "overcommit", "compress", "via",        "owner",
    "mode",    "options",  "partition",
};
enum { SNAPSHOT_OPTION_COUNT = 9 };

/* It starts zeroed, and must not be copied or moved. */
struct derivation {
    struct attach_request request;
    const char *source; /* as the user named it */
    bool is_clone;
};

/* ---- Reading the command line ---- */

static int take_flag(void *request, const char *name, const char *value, struct failure *failure)
{
    return attach_request_set(request, name, value, failure);
}

static int refuse_size(int argc, char **argv, struct failure *failure)
{
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcmp(argv[i], "--size") == 0 || strncmp(argv[i], "--size=", strlen("--size=")) == 0)
            return fail(failure, EINVAL, "--size: a %s has the size of its source; leave the option out", argv[0]);
    return 0;
}

static int read_options(struct derivation *derivation, struct arguments *arguments, int argc, char **argv,
                        struct failure *failure)
{
    struct flag flags[COUNT_OF(option_names)];
    arguments->flag_count = derivation->is_clone ? COUNT_OF(option_names) : SNAPSHOT_OPTION_COUNT;
    for (size_t i = 0; i < arguments->flag_count; i++)
        flags[i] = attach_request_flag(option_names[i]);
    arguments->flags = flags;
    arguments->take_flag = take_flag;
    arguments->context = &derivation->request;
    int error = attach_request_init(&derivation->request, failure);
    if (!error)
        error = refuse_size(argc, argv, failure);
    if (!error)
        error = arguments_parse(arguments, argc, argv, failure);
    arguments->flags = NULL;
    uint64_t memory_bytes = derivation->request.settings.memory_bytes;
    if (!error && memory_bytes && memory_bytes < LEAST_MEMORY_BYTES)
        return fail(failure, EINVAL, "--memory: %s is too small for a %s; give at least 1M",
                    units_format_size(memory_bytes).text, argv[0]);
    return error;
}

/* ---- Taking the snapshot, and dividing --memory between it and the new disk ---- */

int derive_take_snapshot(const struct client *client, const struct settings *settings, struct snapshot_wish wish,
                         struct snapshot_link **link, struct failure *failure)
{
    const struct disk_settings *disk = settings->disks;
    int spill_fd = -1;
    if (disk->spill_path) {
        wish.room_bytes = settings->memory_bytes / MEMORY_PER_RING;
        spill_fd = runtime_create_spill_file(disk->spill_path, 0, failure);
        if (spill_fd < 0)
            return spill_fd;
    }
    int error = client_take_snapshot(client, &wish, spill_fd, link, failure);
    if (spill_fd >= 0)
        close(spill_fd);
    return error;
}

/* A cache fills whatever it is given, so all of it is set aside now. It gets less if that is all that is left. */
static int reserve_cache(struct settings *settings, uint64_t wanted_bytes, struct failure *failure)
{
    const struct disk_settings *disk = settings->disks;
    struct outer_limit *limit = snapshot_link_limit(disk->base);
    uint64_t frames = MIN(divide_up(MAX(wanted_bytes, DISK_MIN_MEMORY_BYTES), FRAME_BYTES), limit->room_frames(limit));
    settings->memory_bytes = frames * FRAME_BYTES;
    if (settings->memory_bytes < DISK_MIN_MEMORY_BYTES)
        return fail(failure, ENOMEM,
                    "not enough memory: the snapshots and clones of \"%s\" have used up their %s; stop one of them",
                    disk->stores[0], units_format_size(quota_limit_bytes(snapshot_link_quota(disk->base))).text);
    limit->note_frames(limit, (uint32_t)frames);
    return 0;
}

/* A file system loses data when its device runs out of room, so such a clone must have room for the worst. */
static bool must_reserve(const struct settings *settings)
{
    return settings->device && !settings->disks->spill_path && !settings->disks->overcommit;
}

/* Whether the --memory of the snapshot disk that is being cloned leaves too little room for old pages. */
static bool shares_small_snapshot(const struct snapshot_link *link)
{
    const struct snapshot *snapshot = snapshot_link_snapshot(link);
    uint64_t most_pages = snapshot_most_pages(snapshot), kept_pages = snapshot_kept_bytes(snapshot) / FRAME_BYTES;
    return !snapshot_link_grant(link).is_first &&
           snapshot_clone_room_frames(snapshot) < most_pages - MIN(most_pages, kept_pages);
}

/* Without --spill, a clone takes memory only as it changes. */
static int plan_held_changes(struct settings *settings, uint64_t size_bytes, struct failure *failure)
{
    const struct disk_settings *disk = settings->disks;
    const struct quota *quota = snapshot_link_quota(disk->base);
    bool shares_ceiling = settings->memory_bytes && snapshot_link_grant(disk->base).is_first;
    if (must_reserve(settings) && shares_ceiling && settings->memory_bytes / 2 < size_bytes)
        return fail(failure, EINVAL,
                    "changes to all of the %s of \"%s\", in the clone and in its source, would not fit in a budget of "
                    "%s, and a file system loses data when its device runs out of room; add --spill DIR, raise "
                    "--memory, or take the risk with --overcommit",
                    units_format_size(size_bytes).text, disk->stores[0],
                    units_format_size(settings->memory_bytes).text);
    if (must_reserve(settings) && shares_small_snapshot(disk->base))
        return fail(failure, EINVAL,
                    "the snapshot \"%s\" could outgrow its --memory, and a file system on its clone would then lose "
                    "data; take a snapshot with --spill DIR or without --memory, or take the risk with --overcommit",
                    disk->stores[0]);
    uint64_t lacks_bytes = snapshot_link_grant(disk->base).lacks_bytes;
    if (lacks_bytes)
        return fail(failure, EINVAL,
                    "changes to all of the %s of \"%s\" could need %s more than is left for its clones, and a file "
                    "system loses data when its device runs out of room; stop another clone, add --spill DIR, or take "
                    "the risk with --overcommit",
                    units_format_size(size_bytes).text, disk->stores[0], units_format_size(lacks_bytes).text);
    uint64_t most_bytes = MIN(size_bytes, round_down(quota_limit_bytes(quota), FRAME_BYTES));
    settings->memory_bytes = MAX(MIN(settings->memory_bytes ?: most_bytes, most_bytes), DISK_MIN_MEMORY_BYTES);
    return 0;
}

static int plan_memory(struct derivation *derivation, struct failure *failure)
{
    struct settings *settings = &derivation->request.settings;
    const struct disk_settings *disk = settings->disks;
    uint64_t size_bytes = round_up(snapshot_shape(snapshot_link_snapshot(disk->base))->size_bytes, FRAME_BYTES);
    uint64_t given_bytes = settings->memory_bytes;
    if (disk->compression)
        size_bytes = disk_memory_to_compress(size_bytes);
    if (!derivation->is_clone)
        return reserve_cache(settings, MIN(given_bytes / MEMORY_PER_CACHE ?: UINT64_MAX, SNAPSHOT_CACHE_BYTES),
                             failure);
    if (!disk->spill_path)
        return plan_held_changes(settings, size_bytes, failure);
    uint64_t left_bytes = quota_room_pages(snapshot_link_quota(disk->base)) * FRAME_BYTES;
    uint64_t default_bytes = MAX(left_bytes / QUOTA_PER_SPILLING_CLONE, LEAST_MEMORY_BYTES);
    return reserve_cache(settings, MIN(given_bytes ?: default_bytes, size_bytes), failure);
}

/* ---- Starting the new disk ---- */

static int start(struct derivation *derivation, struct failure *failure)
{
    struct settings *settings = &derivation->request.settings;
    struct disk_settings *disk = settings->disks;
    /* The default sector is left unsaid, since a size that is no multiple of it would then be refused. */
    if (snapshot_link_grant(disk->base).sector_bytes > SECTOR_BYTES)
        disk->sector_bytes = snapshot_link_grant(disk->base).sector_bytes;
    disk->overlay = derivation->is_clone;
    disk->read_only = disk->is_snapshot = !derivation->is_clone;
    if (disk->is_snapshot) { /* its one spill file is the snapshot's */
        free(disk->spill_path);
        disk->spill_path = NULL;
    }
    if (settings->device)
        return attach_request_start(&derivation->request, failure);
    int error = runtime_finish_settings(settings, failure);
    return error ? error : server_start_in_background(settings, failure);
}

/* A mounted clone has its file system where its source has, unless --partition says otherwise. */
static void inherit_partition(struct device_settings *device, const struct client *source)
{
    struct attached found;
    if (device->directory && !device->partition && client_find_device(source, &found))
        device->partition = found.record.partition;
}

static int derive(struct derivation *derivation, struct failure *failure)
{
    struct client *client;
    int error = client_open(derivation->source, &client, failure);
    if (error)
        return error;
    struct settings *settings = &derivation->request.settings;
    struct snapshot_wish wish = {.ceiling_bytes = settings->memory_bytes,
                                 .reserves = must_reserve(settings),
                                 .compresses = settings->disks->compression != 0};
    (void)snprintf(wish.name.text, sizeof wish.name.text, "%s", settings->disks->name ?: "weir clone");
    inherit_partition(&derivation->request.device, client);
    error = settings_set(settings, "store", client_name(client), failure);
    if (!error)
        error = derive_take_snapshot(client, settings, wish, &settings->disks->base, failure);
    client_close(client);
    if (!error)
        error = plan_memory(derivation, failure);
    return error ? error : start(derivation, failure);
}

static int run_snapshot(int argc, char **argv, struct failure *failure)
{
    struct derivation derivation = {0};
    struct arguments arguments = {.command = &command_snapshot};
    int error = read_options(&derivation, &arguments, argc, argv, failure);
    if (!error && arguments.operand_count != 2)
        error =
            fail(failure, EINVAL, "snapshot takes a disk and a name for its snapshot; see \"weir snapshot --help\"");
    if (!error)
        error = settings_set(&derivation.request.settings, "name", arguments.operands[1], failure);
    if (!error) {
        derivation.source = arguments.operands[0];
        derivation.request.settings.device = NULL;
        error = derive(&derivation, failure);
    }
    settings_free(&derivation.request.settings);
    return error;
}

const struct command command_snapshot = {
    .name = "snapshot",
    .synopsis = "NAME SNAPSHOT [options]",
    .summary = "make a read-only disk of a running disk as it is now",
    .examples = "  weir snapshot db monday                     costs only what db changes later\n"
                "  weir snapshot /mnt/db monday --memory 256M --spill /var/tmp\n",
    .details = "Runs in the background, and prints the snapshot's NBD URI. The source keeps\n"
               "serving; if it is mounted, it is frozen for an instant. What the source then\n"
               "overwrites is kept within the snapshot's --memory and --spill. A snapshot that\n"
               "runs out of room fails alone. End it with \"weir stop SNAPSHOT\".\n",
    .run = run_snapshot,
};

/* A clone gets a block device if it is to be mounted, or if --via asks for one. */
static int choose_device(struct attach_request *request, const char *directory, struct failure *failure)
{
    const struct device_settings *device = &request->device;
    if (device->alone)
        return fail(failure, EINVAL, "--via %s is for a plain memory disk; leave --via out for a clone",
                    device->driver);
    if (directory)
        return attach_request_set_directory(request, directory, failure);
    if (device->owner != KEEP_OWNER || device->group != KEEP_GROUP || device->mode != KEEP_MODE || device->options[0] ||
        device->partition)
        return fail(failure, EINVAL,
                    "--owner, --mode, --partition and -o are for a mount; name a folder, or leave them out");
    if (!strstr(device->disk_options, "\nvia="))
        request->settings.device = NULL;
    return 0;
}

static int run_clone(int argc, char **argv, struct failure *failure)
{
    struct derivation derivation = {.is_clone = true};
    struct arguments arguments = {.command = &command_clone, .abbreviated = "options"};
    int error = read_options(&derivation, &arguments, argc, argv, failure);
    if (!error && (arguments.operand_count < 1 || arguments.operand_count > 2))
        error = fail(failure, EINVAL, "clone takes a disk, and perhaps a folder; see \"weir clone --help\"");
    if (!error)
        error =
            choose_device(&derivation.request, arguments.operand_count == 2 ? arguments.operands[1] : NULL, failure);
    if (!error) {
        derivation.source = arguments.operands[0];
        error = derive(&derivation, failure);
    }
    settings_free(&derivation.request.settings);
    return error;
}

const struct command command_clone = {
    .name = "clone",
    .synopsis = "SOURCE [DIR] [options]",
    .summary = "make a writable copy of a running disk or snapshot",
    .examples = "  weir clone gold /mnt/job1             a private copy, mounted\n"
                "  weir clone gold --name vm1            the same over NBD, without root\n",
    .details = "Runs in the background. With DIR it mounts the copy, and with --via alone it\n"
               "makes a block device; otherwise it prints an NBD URI. The copy costs only what\n"
               "it and its source change afterwards, and ends at \"weir stop\" or a reboot.\n"
               "\"weir reset\" drops its changes.\n",
    .run = run_clone,
};

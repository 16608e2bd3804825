/* Takes all that a disk needs before it has a thread: its memory, its stores, its journal or log, and its arena. */
#include "runtime/private.h"

#include "export/snapshot/snapshot.h"
#include "store/overlay/overlay.h"
#include "store/stripe/stripe.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

int runtime_finish_settings(struct settings *settings, struct failure *failure)
{
    int error = settings_check(settings, failure);
    if (error || settings->is_rehearsal)
        return error;
    struct run_folder folder;
    struct failure ignored; /* a server reports it later, and an embedded disk needs no run folder */
    return settings_plan_memory(settings, run_folder_find(&folder, true, &ignored) == 0 ? folder.path : NULL, failure);
}

/* ---- Claiming the stores ---- */

static int claim_stores(struct resources *resources, struct failure *failure)
{
    const struct disk_settings *settings = resources->settings;
    bool is_read_only = settings_policy(settings).store_is_read_only;
    for (; resources->source_count < settings->store_count; resources->source_count++) {
        struct source_options options = {
            .text = settings->stores[resources->source_count],
            .disk_name = settings->name,
            .read_only = is_read_only,
            .discard = settings->discard,
            .create_bytes = is_read_only ? 0 : settings->size_bytes,
        };
        int error = source_claim(&resources->sources[resources->source_count], &options, failure);
        if (error)
            return error;
    }
    return 0;
}

/* A single store may have been grown since the line that starts it was written. */
static int check_sizes(const struct resources *resources, struct failure *failure)
{
    uint64_t wanted_bytes = resources->settings->size_bytes;
    for (const struct source *source = resources->sources; source < resources->sources + resources->source_count;
         source++)
        if (resources->source_count == 1 ? wanted_bytes > source->size_bytes
                                         : wanted_bytes && wanted_bytes != source->size_bytes)
            return fail(failure, EINVAL,
                        "%s already has %" PRIu64 " bytes, not the %" PRIu64 " of --size; leave --size out to serve it",
                        source->options.text, source->size_bytes, wanted_bytes);
    return 0;
}

static bool is_journal(const void *first_block)
{
    struct journal_header header;
    return journal_decode_header(first_block, &header) != HEADER_FOREIGN;
}

static uint64_t timeout_ns_of(const struct resources *resources)
{
    return fast_store_timeout_ns(resources->settings);
}

static struct stripe_request stripe_request_of(struct resources *resources)
{
    return (struct stripe_request){
        .sources = resources->sources,
        .count = resources->source_count,
        .stripe_bytes = resources->settings->stripe_bytes,
        .force = resources->settings->force,
        .must_exist = resources->settings->must_exist,
        .timeout_ns = timeout_ns_of(resources),
        .is_journal = is_journal,
    };
}

static int assemble_stores(struct resources *resources, struct layout *layout, struct failure *failure)
{
    struct stripe_request request = stripe_request_of(resources);
    const struct source *marked =
        journal_mark_find(resources->sources, resources->source_count, &(struct journal_name){""});
    request.must_exist |= marked != NULL;
    int error = check_sizes(resources, failure);
    if (!error)
        error = stripe_assemble(&request, layout, failure);
    if (error == -ENOMEDIUM && marked)
        return fail(failure, ENOMEDIUM,
                    "%s was not stopped cleanly, and these stores are no stripe; run \"weir recover\" on it first",
                    marked->options.text);
    if (error)
        return error;
    resources->stripe_bytes = layout->member_count > 1 ? layout->stripe_bytes : 0;
    return 0;
}

static struct stack_description describe_stack(const struct resources *resources)
{
    return (struct stack_description){
        .sources = resources->sources,
        .source_count = resources->source_count,
        /* A journal is examined before there is a spill file or an overlay, on the bare stores. */
        .spill_path = resources->spill_fd >= 0 ? resources->settings->spill_path : NULL,
        .spill_fd = resources->spill_fd,
        .is_overlay = resources->overlay_map_fd >= 0,
        .overlay_map_fd = resources->overlay_map_fd,
        .journal = resources->journaling.is_held ? &resources->journaling.source : NULL,
        .read_cache = resources->read_caching.has_index ? &resources->read_caching.description : NULL,
        .shapes = resources->shapes,
        .is_lazy = resources->is_inherited,
    };
}

static void note_read_cache(void *log, const char *name, int error)
{
    health_log_note_read_cache(log, name, error);
}

int resources_open_stack(const struct resources *resources, struct loop *loop, struct health_log *log,
                         struct compress_gauge *gauge, struct stack **stack, struct failure *failure)
{
    struct stack_description description = describe_stack(resources);
    if (resources->heap_fd >= 0) {
        description.compression = resources->settings->compression;
        description.heap_fd = resources->heap_fd;
        description.gauge = gauge;
        /* The shape is the larger if a worker died half way through growing the disk. */
        description.size_bytes = MAX(disk_arena_size(resources->arena_fd), resources->shapes->all[0].size_bytes);
    }
    description.read_cache_changed = note_read_cache;
    description.store_timeout_ns = resources->settings->store_timeout_ns;
    description.context = log;
    description.write_log = write_logging_describe(&resources->write_logging, log);
    return stack_open(&description, loop, stack, failure);
}

/* ---- Replaying the journal and the write log ---- */

typedef int bare_stack_job(struct resources *resources, const struct stack *stack, struct loop *loop,
                           struct failure *failure);

/*
 * Runs a job on the disk's stores, before any worker and before they have layers. It records no shapes, since those
 * have no memory yet. It leaves no thread, so a fork may follow.
 */
static int run_on_bare_stack(struct resources *resources, bare_stack_job *job, struct failure *failure)
{
    struct loop *loop;
    int error = loop_create(&loop);
    if (error)
        return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
    struct stack *stack;
    error = resources_open_stack(resources, loop, NULL, NULL, &stack, failure);
    if (!error) {
        error = job(resources, stack, loop, failure);
        stack_close(stack);
        stack_free(stack);
    }
    loop_destroy(loop);
    /* To callers, -EINVAL means wrong usage. */
    return error == -EINVAL ? -EIO : error;
}

static int replay_journal(struct resources *resources, const struct stack *stack, struct loop *loop,
                          struct failure *failure)
{
    struct loop_waiter waiter = loop_waiter_of(loop);
    struct recovery_config config = {
        .waiter = &waiter.waiter,
        .journal = stack_journal(stack),
        .stores = stack_members(stack),
        .store_count = stack_member_count(stack),
        .stripe_bytes = resources->stripe_bytes,
    };
    return journaling_recover(&resources->journaling, &config, failure);
}

static int recover_journal(struct resources *resources, uint64_t memory_bytes, struct failure *failure)
{
    struct journaling *journaling = &resources->journaling;
    int error = journaling_claim(journaling, resources->settings, resources->sources, memory_bytes, failure);
    if (error || !journaling->is_held)
        return error;

    /*
     * Refuse a member of some stripe as the journal. A member may start with zeroes, as a blank journal does, and only
     * its label tells the two apart.
     */
    const struct stripe_request alone = {
        .sources = &journaling->source, .count = 1, .timeout_ns = timeout_ns_of(resources)};
    error = stripe_assemble(&alone, &(struct layout){0}, failure);
    if (error)
        return error;

    error = run_on_bare_stack(resources, replay_journal, failure);
    if (!error && !settings_policy(resources->settings).orders_writes)
        journaling_release(journaling, false);
    return error;
}

static int replay_write_log(struct resources *resources, const struct stack *stack, struct loop *loop,
                            struct failure *failure)
{
    return write_logging_replay(&resources->write_logging, stack, loop, failure);
}

static int begin_write_log(struct resources *resources, const struct stack *stack, struct loop *loop,
                           struct failure *failure)
{
    return write_logging_begin(&resources->write_logging, stack, loop, failure);
}

/*
 * A store has one mark, for a journal or for a log. So the last run's mark is dealt with before the log sets its own.
 */
static int recover(struct resources *resources, uint64_t memory_bytes, struct failure *failure)
{
    struct write_logging *logging = &resources->write_logging;
    int error = write_logging_claim(logging, resources->settings, resources->sources, failure);
    if (!error && logging->is_held)
        error = run_on_bare_stack(resources, replay_write_log, failure);
    if (!error)
        error = recover_journal(resources, memory_bytes, failure);
    /* `weir recover` plans no memory, and starts no run. */
    if (!error && logging->is_held && resources->settings->write_log_memory_bytes)
        error = run_on_bare_stack(resources, begin_write_log, failure);
    return error;
}

/* ---- Choosing the sector ---- */

/* A stripe is never used without Weir, so its members' sectors do not matter. */
static uint32_t sector_of_store(const struct resources *resources)
{
    const struct source *source = &resources->sources[0];
    bool is_usable = resources->source_count == 1 && source->sector_bytes > SETTINGS_LEAST_SECTOR_BYTES &&
                     source->sector_bytes <= SETTINGS_MOST_SECTOR_BYTES &&
                     source->size_bytes % source->sector_bytes == 0;
    return is_usable ? source->sector_bytes : SETTINGS_LEAST_SECTOR_BYTES;
}

/*
 * The disk shows its store's sector, so that what is made on it also works on the bare store. But the store may hold
 * something that was made for 512-byte sectors, as Weir once showed for every store. So the larger sector is shown only
 * to contents that are known to work with it. The smaller one is the safe guess, as it allows every request.
 */
static uint32_t choose_sector(const struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    if (settings->sector_bytes)
        return settings->sector_bytes;
    uint32_t own_bytes = sector_of_store(resources);
    return settings->is_erased || resources->contents.sector_bytes >= own_bytes ? own_bytes
                                                                                : SETTINGS_LEAST_SECTOR_BYTES;
}

/* Call this after the journal's replay, which may change the contents. */
static int find_contents_and_sector(struct resources *resources, const struct layout *layout, struct failure *failure)
{
    const struct disk_settings *settings = resources->settings;
    if (settings->sector_bytes && layout->size_bytes % settings->sector_bytes != 0)
        return fail(failure, EINVAL,
                    "--sector-size: the disk's %" PRIu64 " bytes are no whole number of %" PRIu32
                    "-byte sectors; change its size, or leave the option out",
                    layout->size_bytes, settings->sector_bytes);
    bool has_choice = !settings->sector_bytes && sector_of_store(resources) > SETTINGS_LEAST_SECTOR_BYTES;
    bool contents_matter = settings->is_mounted || has_choice;
    int error = 0;
    if (settings->store_count > 0 && contents_matter)
        error = signature_of_sources(resources->sources, layout, timeout_ns_of(resources), is_journal,
                                     &resources->contents, failure);
    resources->sector_bytes = choose_sector(resources);
    return error;
}

int runtime_find_contents(const char *path, const struct disk_settings *settings, struct signature *contents,
                          struct failure *failure)
{
    struct source source;
    int error = source_claim(&source, &(struct source_options){.text = path, .read_only = true}, failure);
    if (error)
        return error;
    struct layout layout;
    layout_init(&layout, &source.size_bytes, 1, 0);
    error = signature_of_sources(&source, &layout, fast_store_timeout_ns(settings), is_journal, contents, failure);
    source_release(&source, false);
    return error;
}

/* ---- The spill file: a sparse file with no name, which ends with its last descriptor ---- */

/* This does not use O_TMPFILE, which NFS and many FUSE file systems lack. */
static int create_unnamed(const char *folder)
{
    char *path;
    if (asprintf(&path, "%s/.weir-spill-XXXXXX", folder) < 0)
        return -ENOMEM;
    int fd = mkostemp(path, O_CLOEXEC);
    int error = fd < 0 || unlink(path) < 0 ? -errno : 0;
    if (error && fd >= 0)
        close(fd);
    free(path);
    return error ? error : fd;
}

int runtime_create_spill_file(const char *folder, uint64_t size_bytes, struct failure *failure)
{
    int fd = create_unnamed(folder);
    if (fd < 0)
        return fail(failure, EIO, "--spill: cannot make a file in %s: %s; name a directory that you may write to",
                    folder, strerror(-fd));
    if (ftruncate(fd, (off_t)size_bytes) == 0)
        return fd;
    int code = errno;
    close(fd);
    return fail(failure, EIO, "--spill: cannot make a file of %s in %s: %s; lower --size, or name another directory",
                units_format_size(size_bytes).text, folder, strerror(code));
}

bool resources_spill_is_doubtful(const struct resources *resources, struct failure *warning)
{
    const struct disk_settings *settings = resources->settings;
    struct statfs system;
    if (resources->spill_fd < 0 || fstatfs(resources->spill_fd, &system) < 0)
        return false;
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        return fail(warning, ENOMEM,
                    "--spill: %s is itself in RAM, so spilling there saves no memory; name a directory on a disk",
                    settings->spill_path);
    /* A page that has been read back keeps its place in the file, so in the end the whole disk may be there. */
    uint64_t free_bytes = system.f_bavail * (uint64_t)system.f_frsize;
    uint64_t size_bytes = settings->overlay ? resources->sources[0].size_bytes : settings->size_bytes;
    if (free_bytes < size_bytes)
        return fail(warning, ENOSPC,
                    "--spill: %s has only %s free for a disk of %s; writes will fail once that is used up",
                    settings->spill_path, units_format_size(free_bytes).text, units_format_size(size_bytes).text);
    return false;
}

/* ---- The resources as a whole ---- */

static int create_memory(struct resources *resources, uint64_t size_bytes, uint64_t budget_bytes,
                         struct failure *failure)
{
    const struct disk_settings *settings = resources->settings;
    /* An arena costs nothing until it is used, so it has room for any budget that the disk may be given later. */
    budget_bytes = MAX(budget_bytes, settings->memory_ceiling_bytes);
    int fd = disk_create_arena(settings->name ? settings->name : "weir", size_bytes, budget_bytes, failure);
    if (fd < 0)
        return fd;
    resources->arena_fd = fd;
    if (settings->compression && (resources->heap_fd = compress_create_heap(budget_bytes, failure)) < 0)
        return resources->heap_fd;

    resources->shapes = shared_memory_create(sizeof *resources->shapes);
    return resources->shapes ? 0 : fail_out_of_memory(failure);
}

#define NO_ROOM "a file system loses data when its device runs out of room"

int runtime_check_room(const struct disk_settings *settings, uint64_t size_bytes, struct failure *failure)
{
    uint64_t budget_bytes = settings->share.most_bytes;
    if (!settings->is_attached || settings->overcommit)
        return 0;
    if (settings_is_plain(settings) && size_bytes > budget_bytes)
        return fail(failure, EINVAL,
                    "a memory disk of %s does not fit its budget of %s, and " NO_ROOM
                    "; lower --size, raise --memory, add --spill DIR, or take the risk with --overcommit",
                    units_format_size(size_bytes).text, units_format_size(budget_bytes).text);
    if (settings_may_fill(settings) && !settings->read_only && budget_bytes < disk_memory_to_compress(size_bytes))
        return fail(failure, EINVAL,
                    "%s of data that does not compress would not fit in a budget of %s, and " NO_ROOM
                    "; add --spill DIR, raise --memory to %juM, or take the risk with --overcommit",
                    units_format_size(size_bytes).text, units_format_size(budget_bytes).text,
                    (uintmax_t)(disk_memory_to_compress(size_bytes) / MIB));
    if (settings_holds_changes(settings) && !settings->read_only &&
        disk_room_for_changes(size_bytes, budget_bytes) < size_bytes)
        return fail(failure, EINVAL,
                    "changes to all of the %s of %.500s would not fit in a budget of %s, and " NO_ROOM
                    "; add --spill DIR, raise --memory, or take the risk with --overcommit",
                    units_format_size(size_bytes).text, settings->stores[0], units_format_size(budget_bytes).text);
    return 0;
}

/* The size of some stores is known only once they are claimed, so this is the first chance to compare it. */
static int create_overlay(struct resources *resources, uint64_t size_bytes, struct failure *failure)
{
    int error = runtime_check_room(resources->settings, size_bytes, failure);
    if (error)
        return error;
    resources->overlay_map_fd = overlay_create_map(size_bytes, failure);
    return MIN(resources->overlay_map_fd, 0);
}

/* A snapshot has no label, journal or mark to look at. */
static int take_snapshot_as_store(struct resources *resources, struct layout *layout, struct failure *failure)
{
    const struct disk_settings *settings = resources->settings;
    resources->source_count = 1;
    int error = snapshot_link_source(settings->base, settings->stores[0], resources->sources, failure);
    layout_init(layout, &resources->sources->size_bytes, 1, 0);
    return error;
}

int resources_create(const struct disk_settings *settings, uint64_t budget_bytes, struct resources **result,
                     struct failure *failure)
{
    struct resources *resources = *result = malloc(sizeof *resources);
    if (!resources)
        return fail_out_of_memory(failure);
    *resources =
        (struct resources){.settings = settings, .arena_fd = -1, .spill_fd = -1, .overlay_map_fd = -1, .heap_fd = -1};

    struct layout layout = {.size_bytes = settings->size_bytes};
    bool has_own_stores = settings->store_count > 0 && !settings->base;
    int error = settings->base ? take_snapshot_as_store(resources, &layout, failure) : claim_stores(resources, failure);
    if (!error)
        error = read_caching_claim(&resources->read_caching, settings, resources->sources, failure);
    if (!error && has_own_stores)
        error = assemble_stores(resources, &layout, failure);
    /*
     * A new journal is sized for an epoch, which is at most a quarter of the memory. An epoch holds each page once, so
     * memory beyond four times the disk's size needs no more room.
     */
    if (!error && has_own_stores)
        error = recover(resources, MIN(budget_bytes, 4 * layout.size_bytes), failure);
    if (!error)
        error = find_contents_and_sector(resources, &layout, failure);
    if (!error)
        error = read_caching_load(&resources->read_caching, resources_recovery_report(resources).replayed, failure);
    if (!error)
        error = create_memory(resources, layout.size_bytes, budget_bytes, failure);
    if (!error && settings->overlay)
        error = create_overlay(resources, layout.size_bytes, failure);
    if (error || !settings->spill_path)
        return error;
    uint64_t spill_bytes = settings->compression ? compress_spill_bytes(layout.size_bytes) : layout.size_bytes;
    resources->spill_fd = runtime_create_spill_file(settings->spill_path, spill_bytes, failure);
    return MIN(resources->spill_fd, 0);
}

/*
 * If one of a stripe's files was created, the stripe is new. That file is about to be removed, so the other members
 * lose their labels, or they would wait for ever for a member that no longer exists.
 */
static void undo_labels(struct resources *resources)
{
    bool created = false;
    for (unsigned i = 0; i < resources->source_count; i++)
        created |= resources->sources[i].created;
    struct stripe_request request = stripe_request_of(resources);
    if (created)
        stripe_dissolve(&request);
}

void resources_destroy(struct resources *resources, bool undo)
{
    if (!resources)
        return;
    journaling_release(&resources->journaling,
                       resources->arena_fd >= 0 && disk_arena_needs_journal(resources->arena_fd));
    write_logging_release(&resources->write_logging, undo);
    if (undo && resources->stripe_bytes)
        undo_labels(resources);
    read_caching_release(&resources->read_caching, undo);
    if (resources->spill_fd >= 0)
        close(resources->spill_fd);
    if (resources->overlay_map_fd >= 0)
        close(resources->overlay_map_fd);
    if (resources->heap_fd >= 0)
        close(resources->heap_fd);
    if (resources->arena_fd >= 0)
        close(resources->arena_fd);
    shared_memory_free(resources->shapes);
    for (unsigned i = 0; i < resources->source_count; i++)
        source_release(&resources->sources[i], undo);
    free(resources);
}

void resources_set_inherited(struct resources *resources)
{
    resources->is_inherited = true;
}

bool resources_are_inherited(const struct resources *resources)
{
    return resources->is_inherited;
}

const struct disk_settings *resources_settings(const struct resources *resources)
{
    return resources->settings;
}

int resources_arena_fd(const struct resources *resources)
{
    return resources->arena_fd;
}

uint32_t resources_sector_bytes(const struct resources *resources)
{
    return resources->sector_bytes;
}

unsigned resources_source_count(const struct resources *resources)
{
    return resources->source_count;
}

const struct source *resources_source(const struct resources *resources, unsigned index)
{
    ASSERT(index < resources->source_count);
    return &resources->sources[index];
}

const struct signature *resources_contents(const struct resources *resources)
{
    return &resources->contents;
}

const char *resources_read_cache_warning(const struct resources *resources)
{
    return *resources->read_caching.warning.text ? resources->read_caching.warning.text : NULL;
}

struct recovery_report resources_recovery_report(const struct resources *resources)
{
    const struct write_log_report *log = &resources->write_logging.report;
    return log->replayed ? (struct recovery_report){true, log->data_bytes, log->zeroed_bytes}
                         : resources->journaling.report;
}

bool resources_replayed_write_log(const struct resources *resources)
{
    return resources->write_logging.report.replayed;
}

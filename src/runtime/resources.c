#include "runtime/runtime.h"

#include "base/base.h"
#include "core/journal/journal.h"
#include "runtime/spill.h"
#include "store/stripe/stripe.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* At start, a disk may have to spin up. */
#define LEAST_TIMEOUT_NS (10 * SECOND_NS)

static int claim_stores(struct resources *resources, struct failure *failure)
{
    const struct disk_settings *settings = resources->settings;
    for (; resources->claim_count < settings->store_count; resources->claim_count++) {
        struct source_options options = {
            .text = settings->stores[resources->claim_count],
            .disk_name = settings->name,
            .read_only = settings->read_only,
            .discard = settings->discard,
            .create_bytes = settings->read_only ? 0 : settings->size_bytes,
        };
        int error = source_claim(&resources->sources[resources->claim_count], &options, failure);
        if (error)
            return error;
    }
    return 0;
}

static int check_sizes(const struct resources *resources, struct failure *failure)
{
    uint64_t wanted_bytes = resources->settings->size_bytes;
    for (const struct source *source = resources->sources; source < resources->sources + resources->claim_count;
         source++)
        if (wanted_bytes && wanted_bytes != source->size_bytes)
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
    return MAX(resources->settings->store_timeout_ns, LEAST_TIMEOUT_NS);
}

static struct stripe_request stripe_request_of(struct resources *resources)
{
    return (struct stripe_request){
        .sources = resources->sources,
        .count = resources->claim_count,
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
        journal_mark_find(resources->sources, resources->claim_count, &(struct journal_name){""});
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

int resources_open_store(const struct resources *resources, unsigned index, struct loop *loop, struct store **store,
                         struct failure *failure)
{
    int error = source_open(&resources->sources[index], loop, store, failure);
    if (!error && resources->stripe_bytes)
        (*store)->size_bytes = label_offset(resources->sources[index].size_bytes);
    return error;
}

static int open_and_recover(struct resources *resources, struct loop *loop, struct store **stores,
                            struct failure *failure)
{
    unsigned count = resources->claim_count;
    int error = source_open(&resources->journaling.source, loop, &stores[count], failure);
    for (unsigned member = 0; member < count && !error; member++)
        error = resources_open_store(resources, member, loop, &stores[member], failure);
    for (unsigned at = 0; at <= count && !error; at++)
        error = store_await_fence(stores[at], failure);
    if (error)
        return error;

    struct loop_driver driver = loop_driver_of(loop);
    struct recovery_config config = {
        .driver = &driver.driver,
        .journal = stores[count],
        .stores = stores,
        .store_count = count,
        .stripe_bytes = resources->stripe_bytes,
    };
    return journaling_recover(&resources->journaling, &config, failure);
}

/* Finds the journal and replays it, before any worker opens the stores. It leaves no thread, so a fork may follow. */
static int recover(struct resources *resources, uint64_t memory_bytes, struct failure *failure)
{
    struct journaling *journaling = &resources->journaling;
    int error = journaling_claim(journaling, resources->settings, resources->sources, memory_bytes, failure);
    if (error || !journaling->is_held)
        return error;

    /* A stripe's member may well start with zeroes, and only its label shows that it is no blank journal. */
    const struct stripe_request alone = {
        .sources = &journaling->source, .count = 1, .timeout_ns = timeout_ns_of(resources)};
    error = stripe_assemble(&alone, &(struct layout){0}, failure);
    if (error)
        return error;

    struct loop *loop;
    error = loop_create(&loop);
    if (error)
        return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
    struct store *stores[LAYOUT_MAX_MEMBERS + 1] = {0};
    error = open_and_recover(resources, loop, stores, failure);
    for (size_t at = 0; at < COUNT_OF(stores); at++)
        if (stores[at])
            store_close(stores[at]);
    loop_destroy(loop);

    if (!error && !journaling_is_wanted(resources->settings))
        journaling_release(journaling, false);
    /* To callers, -EINVAL means wrong usage. */
    return error == -EINVAL ? -EIO : error;
}

static int examine_contents(struct resources *resources, const struct layout *layout, struct failure *failure)
{
    struct visit visits[LAYOUT_MAX_MEMBERS];
    unsigned count = 0;
    int error = 0;
    for (; count < resources->claim_count && !error; count++)
        error = visit_begin(&visits[count], &resources->sources[count], timeout_ns_of(resources), failure);
    if (!error)
        error = signature_of_disk(visits, layout, is_journal, &resources->contents, failure);
    for (unsigned i = 0; i < count; i++)
        visit_end(&visits[i]);
    return error;
}

/* A stripe is never used without Weir, so its members' sectors do not matter. */
static uint32_t sector_of_store(const struct resources *resources)
{
    const struct source *source = &resources->sources[0];
    bool is_usable = resources->claim_count == 1 && source->sector_bytes > SETTINGS_LEAST_SECTOR_BYTES &&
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

/* This follows the journal's replay, which may change the contents. */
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
    int error = settings->store_count > 0 && contents_matter ? examine_contents(resources, layout, failure) : 0;
    resources->sector_bytes = choose_sector(resources);
    return error;
}

int resources_take(struct resources *resources, const struct disk_settings *settings, uint64_t budget_bytes,
                   struct failure *failure)
{
    *resources = (struct resources){.settings = settings, .arena_fd = -1};
    struct layout layout = {.size_bytes = settings->size_bytes};
    int error = claim_stores(resources, failure);
    if (!error && settings->store_count > 0)
        error = assemble_stores(resources, &layout, failure);
    uint64_t size_bytes = layout.size_bytes;
    /* An epoch is a quarter of the memory at most, and holds each page once. */
    if (!error && settings->store_count > 0)
        error = recover(resources, MIN(budget_bytes, 4 * size_bytes), failure);
    if (!error)
        error = find_contents_and_sector(resources, &layout, failure);
    if (error)
        return error;

    /* Other arenas cost nothing until they are used, and the dirty marks of a larger one are further away. */
    if (settings->wired)
        budget_bytes = MIN(budget_bytes, size_bytes);
    int fd = disk_create_arena(settings->name ? settings->name : "weir", size_bytes, budget_bytes, failure);
    if (fd < 0)
        return fd;
    resources->arena_fd = fd;
    resources->spill_fd = settings->spill_path ? spill_create(settings, failure) : -1;
    return settings->spill_path ? MIN(resources->spill_fd, 0) : 0;
}

/* A stripe with a file that was created is new, and its other members would be left waiting for that file. */
static void undo_labels(struct resources *resources)
{
    bool created = false;
    for (unsigned i = 0; i < resources->claim_count; i++)
        created |= resources->sources[i].created;
    struct stripe_request request = stripe_request_of(resources);
    if (created)
        stripe_dissolve(&request);
}

void resources_release(struct resources *resources, bool undo)
{
    journaling_release(&resources->journaling,
                       resources->arena_fd >= 0 && disk_arena_needs_journal(resources->arena_fd));
    if (undo && resources->stripe_bytes)
        undo_labels(resources);
    if (resources->arena_fd >= 0 && resources->spill_fd >= 0)
        close(resources->spill_fd);
    if (resources->arena_fd >= 0)
        close(resources->arena_fd);
    for (unsigned i = 0; i < resources->claim_count; i++)
        source_release(&resources->sources[i], undo);
    *resources = (struct resources){.arena_fd = -1};
}

int resources_create(const struct disk_settings *settings, uint64_t budget_bytes, struct resources **result,
                     struct failure *failure)
{
    *result = calloc(1, sizeof **result);
    if (!*result)
        return fail_out_of_memory(failure);
    int error = resources_take(*result, settings, budget_bytes, failure);
    if (error)
        return error;
    void *shapes = mmap(NULL, sizeof *(*result)->shapes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shapes == MAP_FAILED)
        return fail_out_of_memory(failure);
    (*result)->shapes = shapes;
    return 0;
}

void resources_destroy(struct resources *resources, bool undo)
{
    if (!resources)
        return;
    if (resources->shapes)
        munmap(resources->shapes, sizeof *resources->shapes);
    resources_release(resources, undo);
    free(resources);
}

void resources_set_inherited(struct resources *resources)
{
    resources->inherited = true;
}

bool resources_are_inherited(const struct resources *resources)
{
    return resources->inherited;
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
    return resources->claim_count;
}

const struct source *resources_source(const struct resources *resources, unsigned index)
{
    ASSERT(index < resources->claim_count);
    return &resources->sources[index];
}

const struct signature *resources_contents(const struct resources *resources)
{
    return &resources->contents;
}

struct recovery_report resources_recovery_report(const struct resources *resources)
{
    return resources->journaling.report;
}

bool resources_spill_is_doubtful(const struct resources *resources, struct failure *warning)
{
    return resources->spill_fd >= 0 && spill_is_doubtful(resources->settings, resources->spill_fd, warning);
}

/*
 * Claims a *fast store*: the SSD, file or export that a write log or a read cache uses whole. Since all of it will be
 * overwritten, this first makes sure that it is not somebody's data.
 */
#include "runtime/private.h"

#include "store/stripe/stripe.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK_BYTES = 4096, MAGIC_BYTES = 8 };

/* The first reads of a store get at least this long, whatever --store-timeout says, as a drive may have to spin up. */
#define LEAST_TIMEOUT_NS (10 * SECOND_NS)

/* Weir's formats that may hold the only copy of a write. Not even --force erases one for another use. */
static const struct {
    const char *magic, *description;
} precious_formats[] = {{"WEIRJRNL", "a Weir journal"}, {"WEIRWLOG", "a Weir write log"}};

uint64_t fast_store_timeout_ns(const struct disk_settings *settings)
{
    return MAX(settings->store_timeout_ns, LEAST_TIMEOUT_NS);
}

static bool is_never_journal(const void *first_block)
{
    (void)first_block;
    return false;
}

static int check_size(const struct source *source, const struct fast_store_request *request, struct failure *failure)
{
    if (request->create_bytes && request->create_bytes != source->size_bytes)
        return fail(failure, EINVAL, "%s: %s already has %s, not the %s of %s-size; leave that out to use it whole",
                    request->option, request->text, units_format_size(source->size_bytes).text,
                    units_format_size(request->create_bytes).text, request->option);
    if (source->size_bytes < request->least_bytes)
        return fail(failure, EINVAL, "%s: %s has only %s; give a store of at least %s", request->option, request->text,
                    units_format_size(source->size_bytes).text, units_format_size(request->least_bytes).text);
    return 0;
}

/* A store whose data is still in its journal or its log may look blank. */
static int check_unmarked(const struct source *source, const struct fast_store_request *request,
                          struct failure *failure)
{
    int marked = journal_mark_read(source, &(struct journal_name){""}, failure);
    if (marked <= 0)
        return marked;
    return fail(failure, EMEDIUMTYPE,
                "%s: %s is the store of a disk that was not stopped cleanly; give another store, or run \"weir "
                "recover\" on it first",
                request->option, request->text);
}

static int examine(struct sync_store *store, const struct fast_store_request *request,
                   enum fast_store_contents *contents, struct failure *failure)
{
    _Alignas(BLOCK_BYTES) char block[BLOCK_BYTES];
    int error = sync_store_run(store, STORE_READ, 0, sizeof block, block, failure);
    if (error)
        return error;
    *contents = FAST_STORE_OWN;
    if (memcmp(block, request->magic, MAGIC_BYTES) == 0)
        return 0;
    for (size_t i = 0; i < COUNT_OF(precious_formats); i++)
        if (memcmp(block, precious_formats[i].magic, MAGIC_BYTES) == 0)
            return fail(failure, EMEDIUMTYPE,
                        "%s: %s holds %s, which a disk may need; give another store, or if no disk needs it, zero its "
                        "first 4 KiB",
                        request->option, request->text, precious_formats[i].description);

    struct signature signature;
    error = signature_find(store, is_never_journal, &signature, failure);
    if (error)
        return error;
    *contents = signature.kind == SIGNATURE_BLANK ? FAST_STORE_BLANK : FAST_STORE_FOREIGN;
    if (*contents == FAST_STORE_FOREIGN && !request->settings->force)
        return fail(failure, EEXIST, "%s: %s holds %s, which would be destroyed; add --force to erase it",
                    request->option, request->text, signature.description);
    return 0;
}

static int find_contents(struct source *source, const struct fast_store_request *request,
                         enum fast_store_contents *contents, struct failure *failure)
{
    uint64_t timeout_ns = fast_store_timeout_ns(request->settings);
    struct sync_store *store;
    int error = sync_store_open(source, timeout_ns, &store, failure);
    if (!error)
        error = examine(store, request, contents, failure);
    sync_store_close(store);
    if (error || *contents == FAST_STORE_OWN)
        return error;
    /* This refuses a member of a stripe, which only its label tells from other data. */
    const struct stripe_request alone = {.sources = source, .count = 1, .timeout_ns = timeout_ns};
    return stripe_assemble(&alone, &(struct layout){0}, failure);
}

int fast_store_claim(struct source *source, const struct fast_store_request *request,
                     enum fast_store_contents *contents, struct failure *failure)
{
    ASSERT(request->least_bytes >= BLOCK_BYTES && strlen(request->magic) == MAGIC_BYTES);
    *source = (struct source){.fd = -1};
    bool is_missing = source_is_path(request->text) && access(request->text, F_OK) < 0 && errno == ENOENT;
    if (is_missing && !request->create_bytes)
        return fail(failure, ENOENT, "%s: %s does not exist; check the path, or add %s-size to create it",
                    request->option, request->text, request->option);

    const struct source_options options = {
        .text = request->text,
        .disk_name = request->settings->name,
        .read_only = request->read_only,
        .create_bytes = request->create_bytes,
    };
    int error = source_claim(source, &options, failure);
    if (!error)
        error = check_size(source, request, failure);
    if (!error)
        error = check_unmarked(source, request, failure);
    if (!error)
        error = find_contents(source, request, contents, failure);
    if (error)
        source_release(source, true);
    return error;
}

int fast_store_erase(const struct source *source, const struct disk_settings *settings, struct failure *failure)
{
    struct sync_store *store;
    int error = sync_store_open(source, fast_store_timeout_ns(settings), &store, failure);
    if (!error)
        error = signature_erase(store, failure);
    if (!error)
        error = sync_store_run(store, STORE_FLUSH, 0, 0, NULL, failure);
    sync_store_close(store);
    return error;
}

/*
 * The life of a disk's read cache outside its stack:
 *
 *   keeper   claim the SSD, take the stores' stamp away, load the index              give the stores a new stamp
 *   workers                                                             serve, save
 *
 * The cache is warm at the next start only if every one of these steps was taken.
 */
#include "runtime/read_caching.h"

#include "runtime/private.h"

#include <stdlib.h>
#include <unistd.h>

/* How long a stop waits for each step of saving the index. */
#define SAVE_TIMEOUT_NS (5 * SECOND_NS)

/* ---- Synchronous I/O for loading and saving ---- */

struct job_stores {
    struct read_cache_stores stores;
    const struct read_caching *caching;
    uint64_t timeout_ns;
    _Atomic uint64_t *busy_until_ns; /* optional */
    struct failure *failure;
    struct sync_store *opened[READ_CACHE_SSD + 1];
};

static int run_operation(struct read_cache_stores *stores, unsigned store, enum store_op op, uint64_t offset,
                         uint64_t length, void *buffer)
{
    struct job_stores *job = CONTAINER_OF(stores, struct job_stores, stores);
    const struct source *source = store == READ_CACHE_SSD ? &job->caching->ssd : &job->caching->stores[store];
    if (op == STORE_FLUSH && source->options.read_only)
        return 0;
    if (job->busy_until_ns)
        *job->busy_until_ns = clock_now_ns() + job->timeout_ns + SECOND_NS;
    int error = job->opened[store] ? 0 : sync_store_open(source, job->timeout_ns, &job->opened[store], job->failure);
    return error ? error : sync_store_run(job->opened[store], op, offset, length, buffer, job->failure);
}

static struct job_stores begin_job(const struct read_caching *caching, uint64_t timeout_ns, struct failure *failure)
{
    struct job_stores job = {
        .stores = {.run = run_operation,
                   .member_count = caching->settings->store_count,
                   .head_bytes = READ_CACHE_HEAD_BYTES,
                   .sample_pages = READ_CACHE_SAMPLE_PAGES},
        .caching = caching,
        .timeout_ns = timeout_ns,
        .failure = failure,
    };
    for (unsigned member = 0; member < job.stores.member_count; member++)
        job.stores.member_bytes[member] = caching->stores[member].size_bytes;
    /* A failure of the stores replaces this text, and there is no other cause. */
    fail_out_of_memory(failure);
    return job;
}

static void end_job(struct job_stores *job)
{
    for (size_t i = 0; i < COUNT_OF(job->opened); i++)
        sync_store_close(job->opened[i]);
}

/* ---- Starting ---- */

/*
 * An SSD that has died since the last run must not keep its disk from starting. But a name that these stores have never
 * been used with is more likely a mistake, and so are wrong usage and an SSD that somebody else is using.
 */
static int do_without_ssd(struct read_caching *caching, int error, const struct failure *failure)
{
    source_release(&caching->ssd, true);
    caching->description.ssd = NULL;
    if (!caching->stamps.knows_cache || error == -EINVAL || error == -EBUSY)
        return error;
    bool holds_other_data = error == -EEXIST;
    caching->description.ssd_error = holds_other_data ? -EMEDIUMTYPE : error;
    fail(&caching->warning, -error, "serving without the read cache: %.900s", failure->text);
    return 0;
}

static int claim_ssd(struct read_caching *caching, struct failure *failure)
{
    const struct disk_settings *settings = caching->settings;
    const struct fast_store_request request = {
        .settings = settings,
        .option = "--read-cache",
        .text = settings->read_cache,
        .magic = READ_CACHE_MAGIC,
        .create_bytes = settings->read_cache_bytes,
        .least_bytes = READ_CACHE_LEAST_BYTES,
    };
    enum fast_store_contents contents = FAST_STORE_BLANK;
    int error = fast_store_claim(&caching->ssd, &request, &contents, failure);
    if (!error && caching->ssd.size_bytes > READ_CACHE_MOST_BYTES)
        error = fail(failure, EINVAL, "--read-cache: %s has %s; give a store or a partition of at most %s",
                     settings->read_cache, units_format_size(caching->ssd.size_bytes).text,
                     units_format_size(READ_CACHE_MOST_BYTES).text);
    if (error)
        return do_without_ssd(caching, error, failure);
    caching->description.ssd = &caching->ssd;
    caching->is_own = contents == FAST_STORE_OWN;
    caching->is_foreign = contents == FAST_STORE_FOREIGN;
    return 0;
}

int read_caching_claim(struct read_caching *caching, const struct disk_settings *settings, const struct source *stores,
                       struct failure *failure)
{
    caching->settings = settings;
    caching->stores = stores;
    int error = 0;
    if (settings->read_cache) {
        stamps_find(&caching->stamps, settings, stores);
        /* What a marked store's journal or log replays does not pass through the cache. */
        if (journal_mark_find(stores, settings->store_count, &(struct journal_name){""}))
            caching->stamps.found = 0;
        error = claim_ssd(caching, failure);
    }
    return error ? error : stamps_begin_run(&caching->stamps, settings, stores, failure);
}

static int create_index(struct read_caching *caching, struct failure *failure)
{
    struct read_cache_description *description = &caching->description;
    uint64_t run_id;
    arc4random_buf(&run_id, sizeof run_id);
    int fd = read_cache_create_index(description->ssd ? description->ssd->size_bytes : READ_CACHE_LEAST_BYTES,
                                     READ_CACHE_SEGMENT_PAGES, run_id);
    if (fd < 0)
        return fail(failure, EIO, "--read-cache: cannot create the index: %s", strerror(-fd));
    caching->has_index = true;
    description->index_fd = fd;
    description->name = caching->settings->read_cache;
    return 0;
}

static void explain_finding(struct read_caching *caching, int finding, const struct failure *failure)
{
    const char *cause = NULL;
    if (finding < 0)
        cause = failure->text;
    else if (finding == READ_CACHE_UNSAVED)
        cause = "it was not saved at a clean stop";
    else if (finding == READ_CACHE_OUTDATED)
        cause = "the store may have changed since it was saved";
    if (cause)
        fail(&caching->warning, EIO, "the read cache %.300s starts empty: %.600s", caching->description.name, cause);
}

int read_caching_load(struct read_caching *caching, bool has_replayed, struct failure *failure)
{
    if (!caching->settings || !caching->settings->read_cache)
        return 0;
    int error = create_index(caching, failure);
    if (!error && caching->is_foreign)
        error = fast_store_erase(&caching->ssd, caching->settings, failure);
    if (error || !caching->description.ssd)
        return error;
    struct job_stores job = begin_job(caching, fast_store_timeout_ns(caching->settings), failure);
    int finding = read_cache_load(caching->description.index_fd, &job.stores, has_replayed ? 0 : caching->stamps.found);
    end_job(&job);
    /* Without a header, the next start would take the cached pages for somebody's data. */
    if (finding < 0 && !caching->is_own)
        return do_without_ssd(caching, finding, failure);
    /* If the SSD's flag could not be cleared, it still means nothing, because its stamp has ended. */
    explain_finding(caching, finding, failure);
    return 0;
}

/* ---- Stopping ---- */

int read_caching_save(const struct read_caching *caching, _Atomic uint64_t *busy_until_ns, struct failure *failure)
{
    if (!caching->has_index || !caching->description.ssd)
        return 0;
    struct job_stores job = begin_job(caching, SAVE_TIMEOUT_NS, failure);
    job.busy_until_ns = busy_until_ns;
    int error = read_cache_save(caching->description.index_fd, &job.stores, caching->stamps.next);
    end_job(&job);
    return error;
}

void read_caching_release(struct read_caching *caching, bool undo)
{
    const struct disk_settings *settings = caching->settings;
    if (!settings || !settings->read_cache)
        return;
    if (caching->has_index && read_cache_is_saved(caching->description.index_fd) &&
        !journal_mark_find(caching->stores, settings->store_count, &(struct journal_name){""}))
        stamps_end_run(&caching->stamps, settings, caching->stores);
    for (unsigned member = 0; undo && member < settings->store_count; member++)
        if (caching->stores[member].created)
            stamps_forget(&caching->stores[member]);
    if (caching->has_index)
        close(caching->description.index_fd);
    source_release(&caching->ssd, undo);
    *caching = (struct read_caching){0};
}

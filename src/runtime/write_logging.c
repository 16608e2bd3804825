/*
 * Ties a write log to its stores. From a disk's start until it has stopped with the log empty, each store has the mark
 * of journal_mark.c, with the log's run before the log's name. So a release that knows only journals refuses it too.
 */
#include "runtime/write_logging.h"

#include "runtime/private.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MARK_START "write-log "

/* Sets the run that a mark names, and returns the log's name. Returns NULL for a journal's mark. */
static const char *parse_mark(const struct journal_name *mark, uint64_t *run)
{
    if (strncmp(mark->text, MARK_START, strlen(MARK_START)) != 0)
        return NULL;
    char *end;
    *run = strtoull(mark->text + strlen(MARK_START), &end, 16);
    return *run && *end == ' ' ? end + 1 : NULL;
}

static int set_marks(const struct write_logging *logging, uint64_t run, struct failure *failure)
{
    struct journal_name mark;
    (void)snprintf(mark.text, sizeof mark.text, MARK_START "%016" PRIx64 " %.1000s", run,
                   journal_identity_of_source(&logging->source));
    int error = 0;
    for (unsigned member = 0; member < logging->settings->store_count && !error; member++)
        error = journal_mark_set(&logging->stores[member], mark.text, failure);
    return error;
}

static int clear_marks(const struct write_logging *logging)
{
    int error = 0;
    for (unsigned member = 0; member < logging->settings->store_count && !error; member++)
        error = journal_mark_clear(&logging->stores[member]);
    return error;
}

static int clear_marks_or_explain(const struct write_logging *logging, struct failure *failure)
{
    int error = clear_marks(logging);
    if (!error)
        return 0;
    return fail(failure, EIO,
                "cannot note that %s no longer needs its write log: %s; make it and the state folder writable",
                logging->stores->options.text, strerror(-error));
}

/* ---- Claiming ---- */

static int claim_log(struct write_logging *logging, struct failure *failure)
{
    /* If the stores need a log, the replay can say better what is wrong with this one, and it erases nothing. */
    struct disk_settings settings = *logging->settings;
    settings.force |= logging->needed_run || settings.forces_recovery;
    const struct fast_store_request request = {
        .settings = &settings,
        .option = "--write-log",
        .text = settings.write_log,
        .magic = WRITE_LOG_MAGIC,
        .create_bytes = settings.write_log_bytes,
        .least_bytes = WRITE_LOG_LEAST_BYTES,
    };
    enum fast_store_contents contents;
    int error = fast_store_claim(&logging->source, &request, &contents, failure);
    if (error)
        return error;
    logging->is_held = true;
    logging->is_foreign = contents == FAST_STORE_FOREIGN;
    /* The log holds the disk's data, which may be private, so only its owner may read it. */
    if (logging->source.created)
        (void)fchmod(logging->source.fd, 0600);
    return 0;
}

/* The log that a mark names is only reported, and never opened, for the same reason as a journal. */
int write_logging_claim(struct write_logging *logging, const struct disk_settings *settings,
                        const struct source *stores, struct failure *failure)
{
    *logging = (struct write_logging){.settings = settings, .stores = stores};
    struct journal_name mark;
    const struct source *marked = journal_mark_find(stores, settings->store_count, &mark);
    int found = marked && settings->write_log ? journal_mark_read(marked, &mark, failure) : 0;
    if (found < 0 && !settings->forces_recovery)
        return found;
    const char *log_name = marked ? parse_mark(&mark, &logging->needed_run) : NULL;
    if (!log_name)
        logging->needed_run = 0;

    bool is_read_only = settings_policy(settings).store_is_read_only;
    if (log_name && is_read_only)
        return fail(failure, EROFS,
                    "cannot open %s only for reading: its write log, %.400s, has still to be replayed; run \"weir "
                    "recover --write-log\" first",
                    marked->options.text, log_name);
    if (log_name && marked->created)
        return fail(failure, EMEDIUMTYPE,
                    "cannot create %s: an earlier disk of that name still needs the write log %.400s; put that disk "
                    "back, or create the file by hand and run \"weir recover --force\" on it",
                    marked->options.text, log_name);
    if (log_name && !settings->write_log && !settings->forces_recovery)
        return fail(failure, ENOMEDIUM,
                    "cannot open %s without its write log, %.400s: it was not stopped cleanly; give that log with "
                    "--write-log, or if it is lost, run \"weir recover --force\" and check the file system",
                    marked->options.text, log_name);
    return settings->write_log && !is_read_only ? claim_log(logging, failure) : 0;
}

/* ---- Replaying, and starting a run ---- */

struct open_log {
    struct loop_waiter waiter;
    struct journal_name identity;
    struct write_log_stores stores;
};

static int open_log(struct open_log *open, const struct write_logging *logging, const struct stack *stack,
                    struct loop *loop, struct failure *failure)
{
    open->waiter = loop_waiter_of(loop);
    open->identity = journal_identity_of_stores(logging->stores, logging->settings->store_count);
    open->stores = (struct write_log_stores){
        .waiter = &open->waiter.waiter,
        .members = stack_members(stack),
        .member_count = stack_member_count(stack),
        .identity = open->identity.text,
    };
    int error = source_open(&logging->source, loop, &open->stores.log, failure);
    if (error)
        return error;
    error = store_await_fence(open->stores.log, failure);
    if (error)
        store_close(open->stores.log);
    return error;
}

static uint64_t new_run(void)
{
    uint64_t run = 0;
    while (!run)
        arc4random_buf(&run, sizeof run);
    return run;
}

/* A copy of a store has its mark too, and must not take the emptied log for one that had nothing to replay. */
static int end_replayed_run(const struct open_log *open, struct failure *failure)
{
    int fd = write_log_begin(&open->stores, new_run(), WRITE_LOG_LEAST_BUFFER_BYTES, failure);
    if (fd >= 0)
        close(fd);
    return MIN(fd, 0);
}

int write_logging_replay(struct write_logging *logging, const struct stack *stack, struct loop *loop,
                         struct failure *failure)
{
    const struct write_log_permission permission = {
        .needed_run = logging->needed_run,
        .may_take_over = logging->settings->force,
        .force = logging->settings->forces_recovery,
    };
    struct open_log open;
    int error = open_log(&open, logging, stack, loop, failure);
    if (error)
        return error;
    error = write_log_replay(&open.stores, permission, &logging->report, failure);
    if (!error && logging->needed_run)
        error = clear_marks_or_explain(logging, failure);
    if (!error && logging->report.replayed)
        error = end_replayed_run(&open, failure);
    store_close(open.stores.log);
    return error;
}

int write_logging_begin(struct write_logging *logging, const struct stack *stack, struct loop *loop,
                        struct failure *failure)
{
    const struct disk_settings *settings = logging->settings;
    uint64_t run = new_run();
    struct open_log open;
    int error = logging->is_foreign ? fast_store_erase(&logging->source, settings, failure) : 0;
    if (!error)
        error = open_log(&open, logging, stack, loop, failure);
    if (error)
        return error;
    int fd = write_log_begin(&open.stores, run, settings->write_log_memory_bytes, failure);
    store_close(open.stores.log);
    if (fd < 0)
        return fd;
    logging->buffer_fd = fd;
    logging->has_begun = true;
    return set_marks(logging, run, failure);
}

/* ---- Running and stopping ---- */

static void note_member(void *log, const struct store *member, int error)
{
    health_log_note_store(log, member, error);
}

static void note_log(void *log, const char *name, int error)
{
    health_log_note_write_log(log, name, error);
}

/* The disk reports a failure as its store's, so the true cause is logged as a topic of its own. */
static int clear_marks_and_note(const void *logging, void *log)
{
    int error = clear_marks(logging);
    health_log_note(log, "clearing the stores' marks, so that the failed write log is never replayed,", error);
    return error;
}

struct write_log_description write_logging_describe(const struct write_logging *logging, struct health_log *log)
{
    const struct disk_settings *settings = logging->settings;
    if (!logging->has_begun)
        return (struct write_log_description){0};
    return (struct write_log_description){
        .source = &logging->source,
        .buffer_fd = logging->buffer_fd,
        .wired = settings->wired,
        .tuning = {settings->delay_ns, settings->store_timeout_ns, settings->max_rate},
        .health_changed = note_member,
        .log_failed = note_log,
        .observer = log,
        .clear_marks = clear_marks_and_note,
        .marks = logging,
    };
}

void write_logging_release(struct write_logging *logging, bool undo)
{
    /* If the marks stay, the next start needs the log, and finds it empty. */
    bool is_needed = logging->has_begun && (write_log_is_needed(logging->buffer_fd) || clear_marks(logging) != 0);
    if (logging->has_begun)
        close(logging->buffer_fd);
    if (logging->is_held)
        source_release(&logging->source, !is_needed && (undo || !logging->has_begun));
    *logging = (struct write_logging){.report = logging->report};
}

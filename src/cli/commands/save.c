/*
 * `weir save`: takes a snapshot of its own, and copies it to a sparse file. Each step reads one chunk and writes the
 * chunk before it. Both stores are on one loop, so a snapshot that spills is served while the file is slow.
 */
#include "cli/commands/commands.h"

#include "cli/client/client.h"
#include "cli/commands/internal.h"
#include "cli/commands/new_image.h"
#include "export/snapshot/snapshot.h"
#include "store/file/file.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* A step has a write for at most every second page of a chunk, and its reads, within STORE_MAX_IN_FLIGHT. */
#define CHUNK_BYTES MIB
#define EXTENT_QUERY_BYTES GIB

struct chunk {
    uint64_t offset, length;
    char *bytes;
};

struct copy {
    struct store_waiter waiter;
    struct loop *loop;
    struct loop_watch interruption;
    struct store *from, *to; /* NULL once they are closed */
    struct snapshot_link *link;
    const char *disk_name, *file_name;

    uint64_t offset, data_end; /* of the next chunk; up to data_end, the disk is known to need reading */
    struct progress progress;
    uint64_t drawn_ns;
    size_t io_count;
    struct sync_io ios[STORE_MAX_IN_FLIGHT];
};

/* ---- Waiting, until a signal comes ---- */

static void close_stores(struct copy *copy)
{
    if (copy->from)
        store_close(copy->from);
    if (copy->to)
        store_close(copy->to);
    copy->from = copy->to = NULL;
}

static int run_loop(struct store_waiter *waiter)
{
    struct copy *copy = CONTAINER_OF(waiter, struct copy, waiter);
    loop_run(copy->loop);
    return copy->to ? 0 : -EINTR;
}

static void stop_loop(struct store_waiter *waiter)
{
    loop_stop(CONTAINER_OF(waiter, struct copy, waiter)->loop);
}

/* The signal is left pending, and ends the command once that has removed its file. */
static void interrupted(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct copy *copy = CONTAINER_OF(watch, struct copy, interruption);
    close_stores(copy);
    loop_stop(copy->loop);
}

/* One that is ignored, as under nohup, would become pending all the same if it were blocked. */
static sigset_t find_interruptions(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals, numbers[i]);
    }
    return signals;
}

/* ---- Copying ---- */

static void add_io(struct copy *copy, struct store *store, struct store_io io, void *buffer)
{
    ASSERT(copy->io_count < COUNT_OF(copy->ios));
    copy->ios[copy->io_count++] = (struct sync_io){.store = store, .io = io, .buffer = buffer};
}

static int run_ios(struct copy *copy, struct failure *failure)
{
    size_t count = copy->io_count;
    copy->io_count = 0;
    int error = sync_io_run_batch(&copy->waiter, copy->ios, count);
    if (!copy->to)
        return fail(failure, EINTR, "interrupted; %s was not written", copy->file_name);
    for (const struct sync_io *one = copy->ios; error && one < copy->ios + count; one++) {
        if (one->io.error && one->io.op == STORE_READ)
            return fail(failure, EIO, "cannot read \"%s\": %s; %s was not written", copy->disk_name,
                        store_error_text(one->io.error), copy->file_name);
        if (one->io.error && one->io.op != STORE_EXTENT)
            return fail(failure, EIO, "cannot save to %s: %s", copy->file_name, store_error_text(one->io.error));
    }
    return 0;
}

/* Moves on to the next page that may hold data. Where the disk cannot tell, that is every page. */
static int skip_zeroes(struct copy *copy, struct failure *failure)
{
    for (uint64_t size_bytes = copy->from->size_bytes; copy->offset >= copy->data_end && copy->offset < size_bytes;) {
        uint64_t length = MIN(size_bytes - copy->offset, EXTENT_QUERY_BYTES);
        add_io(copy, copy->from, (struct store_io){.op = STORE_EXTENT, .offset = copy->offset, .length = length}, NULL);
        int error = run_ios(copy, failure);
        if (error)
            return error;
        struct extent extent = copy->ios->io.error ? (struct extent){.length = length} : copy->ios->io.extent;
        if (extent.flags & EXTENT_ZERO && extent.length >= FRAME_BYTES)
            copy->offset += round_down(extent.length, FRAME_BYTES);
        else
            copy->data_end = copy->offset + extent.length;
    }
    return 0;
}

/* What the source has in RAM is copied from there, without the help of its worker. */
static void plan_reads(struct copy *copy, struct chunk *chunk)
{
    chunk->offset = copy->offset;
    chunk->length = MIN(CHUNK_BYTES, copy->from->size_bytes - copy->offset);
    copy->offset += chunk->length;
    for (uint64_t at = 0, length; at < chunk->length; at += length) {
        length = MIN(FRAME_BYTES, chunk->length - at);
        if (store_peek(copy->from, chunk->offset + at, (uint32_t)length, chunk->bytes + at))
            continue;
        length = MIN(copy->from->max_io_bytes, chunk->length - at);
        add_io(copy, copy->from, (struct store_io){.op = STORE_READ, .offset = chunk->offset + at, .length = length},
               chunk->bytes + at);
    }
}

static void plan_writes(struct copy *copy, const struct chunk *chunk)
{
    for (uint64_t start = 0, end; start < chunk->length; start = end + FRAME_BYTES) {
        end = start;
        while (end < chunk->length && !is_all_zero(chunk->bytes + end, MIN(FRAME_BYTES, chunk->length - end)))
            end = MIN(end + FRAME_BYTES, chunk->length);
        if (end > start)
            add_io(copy, copy->to,
                   (struct store_io){.op = STORE_WRITE, .offset = chunk->offset + start, .length = end - start},
                   chunk->bytes + start);
    }
}

static void note_progress(struct copy *copy)
{
    /* A snapshot disk's own snapshot has other readers. */
    if (snapshot_link_grant(copy->link).is_first)
        snapshot_give_up_before(snapshot_link_snapshot(copy->link), copy->offset);
    if (clock_now_ns() < copy->drawn_ns + PROGRESS_INTERVAL_NS)
        return;
    copy->drawn_ns = clock_now_ns();
    copy->progress.most_bytes = copy->from->size_bytes;
    if (progress_is_wanted())
        progress_draw(&copy->progress, &(struct progress_left){copy->from->size_bytes - copy->offset, 0, NEVER_NS});
}

static int copy_chunks(struct copy *copy, struct failure *failure)
{
    char *buffer = aligned_alloc(FRAME_BYTES, 2 * CHUNK_BYTES);
    if (!buffer)
        return fail_out_of_memory(failure);
    struct chunk chunks[] = {{.bytes = buffer}, {.bytes = buffer + CHUNK_BYTES}};
    int error = 0;
    for (unsigned turn = 0; !(error = skip_zeroes(copy, failure)); turn = !turn) {
        note_progress(copy);
        plan_reads(copy, &chunks[turn]);
        plan_writes(copy, &chunks[!turn]);
        error = run_ios(copy, failure);
        if (error || chunks[turn].length == 0)
            break;
    }
    free(buffer);
    return error;
}

static int open_stores(struct copy *copy, const struct source *source, int file_fd, struct failure *failure)
{
    if (ftruncate(file_fd, (off_t)source->size_bytes) < 0)
        return fail(failure, EIO, "cannot save to %s: cannot make a file of %s there: %s", copy->file_name,
                    units_format_size(source->size_bytes).text, strerror(errno));
    int error = source_open(source, copy->loop, &copy->from, failure);
    if (!error)
        error = file_open(&(struct file_options){.path = copy->file_name}, file_fd, copy->loop, &copy->to, failure);
    return error ? error : store_await_fence(copy->to, failure);
}

static int copy_snapshot(struct copy *copy, int file_fd, struct failure *failure)
{
    struct source source;
    int error = snapshot_link_source(copy->link, copy->disk_name, &source, failure);
    if (error)
        return error;
    error = open_stores(copy, &source, file_fd, failure);
    if (!error)
        error = copy_chunks(copy, failure);
    if (!error) {
        add_io(copy, copy->to, (struct store_io){.op = STORE_FLUSH}, NULL);
        error = run_ios(copy, failure);
    }
    progress_erase(&copy->progress);
    close_stores(copy);
    source_release(&source, false);
    return error;
}

static int copy_until_signal(struct copy *copy, const sigset_t *signals, int file_fd, struct failure *failure)
{
    copy->waiter = (struct store_waiter){run_loop, stop_loop};
    copy->interruption = (struct loop_watch){.ready = interrupted, .fd = signalfd(-1, signals, SFD_CLOEXEC)};
    int error = copy->interruption.fd < 0 ? -errno : loop_create(&copy->loop);
    if (!error)
        error = loop_add(copy->loop, &copy->interruption, EPOLLIN);
    if (error)
        error = fail(failure, EIO, "cannot begin to save: %s", strerror(-error));
    else
        error = copy_snapshot(copy, file_fd, failure);
    loop_destroy(copy->loop);
    if (copy->interruption.fd >= 0)
        close(copy->interruption.fd);
    return error;
}

/* ---- The command ---- */

static int write_image(struct copy *copy, bool may_replace, struct failure *failure)
{
    sigset_t signals = find_interruptions(), earlier;
    pthread_sigmask(SIG_BLOCK, &signals, &earlier);
    /* A limit on the size of files then gives an error. */
    (void)signal(SIGXFSZ, SIG_IGN);
    struct new_image image;
    int error = new_image_begin(&image, copy->file_name, may_replace, failure);
    if (!error)
        error = copy_until_signal(copy, &signals, image.fd, failure);
    if (!error)
        error = new_image_publish(&image, failure);
    new_image_close(&image);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return error;
}

/* The file is checked first, so that no mount is frozen for nothing. */
static int save(const struct settings *settings, const char *disk, const char *file, struct failure *failure)
{
    struct client *client;
    int error = client_open(disk, &client, failure);
    if (error)
        return error;
    struct copy copy = {.disk_name = client_name(client), .file_name = file};
    /* A snapshot that has a ceiling is shared with no clone, so it can give up what has been saved. */
    struct snapshot_wish wish = {.ceiling_bytes = settings->memory_bytes ?: UINT64_MAX};
    (void)snprintf(wish.name.text, sizeof wish.name.text, "weir save (pid %d)", getpid());
    error = new_image_check(file, settings->disks->force, failure);
    if (!error)
        error = derive_take_snapshot(client, settings, wish, &copy.link, failure);
    if (!error)
        error = write_image(&copy, settings->disks->force, failure);
    snapshot_link_close(copy.link);
    client_close(client);
    return error;
}

static int take_flag(void *request, const char *name, const char *value, struct failure *failure)
{
    return attach_request_set(request, name, value, failure);
}

static int run_save(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {
        {"force", NULL, "replace FILE, unless it is in use"},
        {"memory", "SIZE", "the most RAM for what the disk overwrites meanwhile"},
        {"spill", "DIR", "let that outgrow --memory, into this folder"},
    };
    struct attach_request request = {0};
    struct arguments arguments = {&command_save, flags, COUNT_OF(flags), take_flag, .context = &request};
    int error = attach_request_init(&request, failure);
    if (!error)
        error = arguments_parse(&arguments, argc, argv, failure);
    if (!error && (arguments.operand_count != 2 || !*arguments.operands[1]))
        error = fail(failure, EINVAL, "save takes a disk and a file; see \"weir save --help\"");
    if (!error)
        error = save(&request.settings, arguments.operands[0], arguments.operands[1], failure);
    settings_free(&request.settings);
    return error;
}

const struct command command_save = {
    .name = "save",
    .synopsis = "NAME FILE [options]",
    .summary = "write a running disk, as it is now, to a raw image",
    .examples = "  weir save db /backup/db.img\n"
                "  weir save /mnt/db /backup/db.img --force\n",
    .details = "The image is sparse, and shows the disk at one moment. The disk keeps serving;\n"
               "if it is mounted, it is frozen for an instant. FILE appears only when it is\n"
               "whole and durable.\n",
    .run = run_save,
};

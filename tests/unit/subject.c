#include "subject.h"

#include "../sim/fault_layer.h"
#include "store/rbd/rbd.h"
#include "store/rbd/wire.h"
#include "store/stack/stack.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct subject_kind kinds[] = {
    {"ring", "file", .method = "io_uring, direct"},
    {"no_ring", "file", .method = "threads, direct", .forbidden_call = SYS_io_uring_setup},
    {"unusable_ring", "file", .method = "threads, direct", .forbidden_call = SYS_io_uring_enter},
    {"buffered", "file", .method = "threads, buffered", .buffered = true},
    {"ramfs", "file", .method = "threads, buffered", .file_system = "ramfs"},
    {"tmpfs", "file", .file_system = "tmpfs"},
    {"device", "file", .method = "io_uring, direct", .sector_bytes = 512},
    {"device_4k", "file", .method = "io_uring, direct", .sector_bytes = 4096},
    {"device_4k_no_ring", "file", .method = "threads, direct", .forbidden_call = SYS_io_uring_setup,
     .sector_bytes = 4096},
    {"device_16k", "file", .method = "threads, buffered", .sector_bytes = 16384},
    {"nbd", "nbd", .leaf = LEAF_NBD},
    {"nbd_with_cache", "nbd", .leaf = LEAF_NBD, .server_caches = true},
    {"rbd", "rbd", .leaf = LEAF_RBD},
    {"lazy_file", "file", .is_lazy = true},
    {"lazy_nbd", "nbd", .leaf = LEAF_NBD, .is_lazy = true, .server_caches = true},
    {"lazy_rbd", "rbd", .leaf = LEAF_RBD, .is_lazy = true},
    {"read_cache_file", "read_cache/file", .is_lazy = true, .has_read_cache = true},
    {"read_cache_rbd", "read_cache/rbd", .leaf = LEAF_RBD, .has_read_cache = true},
    {"write_log_file", "write_log/read_cache/file", .is_lazy = true, .has_read_cache = true, .has_write_log = true},
    {"lz4", "compressed", .leaf = LEAF_COMPRESSED, .compression = COMPRESSION_LZ4},
    {"zstd_spill", "compressed/file", .leaf = LEAF_COMPRESSED, .compression = COMPRESSION_ZSTD, .spills = true},
    {"model", "model", .leaf = LEAF_MODEL},
    {"faults", "faults/model", .leaf = LEAF_MODEL, .fault_layers = 1},
    {"log", "faults/model", .leaf = LEAF_MODEL, .fault_layers = 1, .log_bytes = 256 * KIB},
    {"two_layers", "faults/faults/model", .leaf = LEAF_MODEL, .fault_layers = 2, .log_bytes = 256 * KIB},
    {"lazy_log", "faults/model", .leaf = LEAF_MODEL, .is_lazy = true, .fault_layers = 1, .log_bytes = 256 * KIB},
};

/* Plays the process that would talk to a Ceph cluster. Its writes are lost with it, unless they were flushed. */
struct rbd_client {
    struct rbd_remote remote;
    struct rbd_claim claim;
    int control_fd, session_fd, image_fd;
    size_t bytes;
    char cache[SUBJECT_BYTES];
    atomic_bool is_away;
};

struct subject_parts {
    struct loop_device device;
    pid_t server_pid;
    struct rbd_client *client; /* in memory that is shared with its process */
    pid_t client_pid;

    /* For a leaf that is opened through a stack. */
    struct source source;
    struct stack_shapes shapes;
    struct stack *stack;

    struct world world;
    struct loop *loop;
    struct loop_task run_world; /* runs one event at each turn of the loop */
    struct model_store model;
    struct fault_layer layers[2];
    struct lazy_store *lazy;

    struct source ssd;
    struct read_cache_description read_cache;
    struct source log;
    int log_buffer_fd;

    struct compress_gauge gauge;
    int heap_fd, spill_fd;
};

/* ---- Files and devices ---- */

/* Returns the path at which a store finds the image. */
static const char *make_image(struct subject *subject)
{
    const struct subject_kind *kind = subject->kind;
    if (kind->file_system && access("mnt", F_OK) < 0)
        scratch_mount("none", kind->file_system, NULL);
    subject->image = kind->file_system ? "mnt/image" : "image";
    scratch_resize(subject->image, (off_t)subject->bytes);
    if (kind->sector_bytes)
        subject->parts->device = scratch_loop_device(subject->image, kind->sector_bytes, false);

    const char *path = kind->sector_bytes ? subject->parts->device.path : subject->image;
    int fd = open(path, O_WRONLY);
    assert_int_equal(write(fd, subject->expected, subject->bytes), subject->bytes);
    assert_int_equal(fdatasync(fd), 0);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
    return path;
}

/* ---- NBD ---- */

static void start_server(struct subject *subject)
{
    unlink("socket");
    unlink("pid");
    const char *arguments[12] = {"nbdkit", "--exit-with-parent", "--unix=socket", "--pidfile=pid", "--log=null"};
    const char **next = arguments + 5;
    if (subject->kind->server_caches) {
        /* The cache filter would report the extents of the file, which is behind. */
        *next++ = "--filter=noextents";
        *next++ = "--filter=cache";
    }
    *next++ = "file";
    *next = subject->image;
    int error = posix_spawnp(&subject->parts->server_pid, "nbdkit", NULL, NULL, (char *const *)arguments, environ);
    if (error == ENOENT)
        skip_because("nbdkit is not installed");
    assert_int_equal(error, 0);
    while (access("pid", F_OK) < 0) {
        assert_int_equal(waitpid(subject->parts->server_pid, NULL, WNOHANG), 0);
        usleep(1000);
    }
}

static void kill_server(struct subject_parts *parts)
{
    if (!parts->server_pid)
        return;
    kill(parts->server_pid, SIGKILL);
    (void)TEMP_FAILURE_RETRY(waitpid(parts->server_pid, NULL, 0));
    parts->server_pid = 0;
}

/* ---- RBD ---- */

static int perform(struct rbd_client *client, const struct rbd_request *request)
{
    char *slot = rbd_slot_data(&client->remote, request->slot), *place = client->cache + request->offset;
    if (request->op == STORE_READ)
        memcpy(slot, place, request->length);
    else if (request->op == STORE_WRITE)
        memcpy(place, slot, request->length);
    else if (request->op == STORE_FLUSH)
        return pwrite(client->image_fd, client->cache, client->bytes, 0) < 0 ? -errno : 0;
    else
        memset(place, 0, request->length);
    return 0;
}

static void end_session(struct rbd_client *client)
{
    if (client->session_fd >= 0)
        close(client->session_fd);
    client->session_fd = -1;
}

/* Returns false once the control socket is shut down. */
static bool accept_session(struct rbd_client *client)
{
    end_session(client);
    struct passed_fds session = {0};
    if (passing_receive(client->control_fd, &(char){0}, 1, 0, &session) <= 0)
        return false;
    client->session_fd = passing_take(&session, 0);
    if (client->is_away || pread(client->image_fd, client->cache, client->bytes, 0) < 0)
        end_session(client);
    else
        send(client->session_fd, &(struct rbd_reply){0}, sizeof(struct rbd_reply), MSG_NOSIGNAL);
    return true;
}

static _Noreturn void run_client(struct rbd_client *client)
{
    for (;;) {
        struct pollfd watched[] = {{client->control_fd, POLLIN, 0}, {client->session_fd, POLLIN, 0}};
        struct rbd_request request;
        if (poll(watched, COUNT_OF(watched), -1) <= 0)
            continue;
        if (watched[0].revents) {
            if (!accept_session(client))
                _exit(EXIT_SUCCESS);
        } else if (!client->is_away && recv(client->session_fd, &request, sizeof request, 0) == sizeof request) {
            struct rbd_reply reply = {request.slot, perform(client, &request)};
            send(client->session_fd, &reply, sizeof reply, MSG_NOSIGNAL);
        } else {
            end_session(client);
        }
    }
}

static void start_client(struct subject *subject)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    struct rbd_client *client = mmap(NULL, sizeof *client, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(client, MAP_FAILED);
    client->control_fd = ends[1];
    client->session_fd = -1;
    client->image_fd = open(subject->image, O_RDWR | O_CLOEXEC);
    client->bytes = subject->bytes;
    client->claim.remote = &client->remote;
    subject->parts->client = client;
    subject->parts->source = (struct source){.options.text = "rbd:pool/image",
                                             .kind = &rbd_store_kind,
                                             .fd = ends[0],
                                             .size_bytes = subject->bytes,
                                             .state = &client->claim};
    subject->parts->client_pid = fork();
    assert_true(subject->parts->client_pid >= 0);
    if (subject->parts->client_pid == 0) {
        close(ends[0]);
        run_client(client);
    }
    close(client->control_fd);
    close(client->image_fd);
}

static void stop_client(struct subject_parts *parts)
{
    close(parts->source.fd);
    (void)TEMP_FAILURE_RETRY(waitpid(parts->client_pid, NULL, 0));
    munmap(parts->client, sizeof *parts->client);
}

/* ---- A leaf in a stack, opened as a first worker does and then, if it is lazy, as a later one does ---- */

static void expect_no_trouble(void *context, const struct store *store, int error)
{
    (void)context, (void)store;
    assert_int_equal(error, 0);
}

static const struct read_cache_description *make_read_cache(struct subject_parts *parts)
{
    scratch_resize("ssd", READ_CACHE_LEAST_BYTES);
    assert_int_equal(source_claim(&parts->ssd, &(struct source_options){.text = "ssd"}, &(struct failure){""}), 0);
    parts->read_cache = (struct read_cache_description){
        .index_fd = read_cache_create_index(READ_CACHE_LEAST_BYTES, READ_CACHE_SEGMENT_PAGES, 1),
        .name = "ssd",
        .ssd = &parts->ssd,
    };
    return &parts->read_cache;
}

static void ignore_health(void *observer, const struct store *member, int error)
{
    (void)observer;
    (void)member;
    (void)error;
}

/* The log never fails in these tests, so the layer has no marks to clear. */
static struct write_log_description begin_write_log(struct subject *subject)
{
    struct subject_parts *parts = subject->parts;
    struct failure failure;
    struct loop_waiter waiter = loop_waiter_of(subject->rig.loop);
    struct store *member;
    struct write_log_stores stores = {&waiter.waiter, .members = &member, .member_count = 1, .identity = "subject"};
    scratch_resize("log", WRITE_LOG_LEAST_BYTES);
    assert_int_equal(source_claim(&parts->log, &(struct source_options){.text = "log"}, &failure), 0);
    assert_int_equal(source_open(&parts->log, subject->rig.loop, &stores.log, &failure), 0);
    assert_int_equal(source_open(&parts->source, subject->rig.loop, &member, &failure), 0);
    assert_int_equal(store_await_fence(stores.log, &failure) | store_await_fence(member, &failure), 0);
    parts->log_buffer_fd = write_log_begin(&stores, 1, WRITE_LOG_LEAST_BYTES, &failure);
    assert_true(parts->log_buffer_fd >= 0);
    store_close(stores.log);
    store_close(member);
    return (struct write_log_description){
        .source = &parts->log,
        .buffer_fd = parts->log_buffer_fd,
        .tuning = {.delay_ns = 600 * SECOND_NS, .store_timeout_ns = 600 * SECOND_NS},
        .health_changed = ignore_health,
    };
}

static void open_stack(struct subject *subject, const char *path)
{
    struct subject_parts *parts = subject->parts;
    struct failure failure = {""};
    struct source_options options = {.text = path};
    if (subject->kind->leaf == LEAF_NBD) {
        start_server(subject);
        options.text = "nbd+unix:///?socket=socket";
    }
    if (subject->kind->leaf == LEAF_RBD)
        start_client(subject);
    else
        source_claim(&parts->source, &options, &failure);
    assert_string_equal(failure.text, "");

    struct stack_description description = {.sources = &parts->source, .source_count = 1, .shapes = &parts->shapes};
    if (subject->kind->has_read_cache)
        description.read_cache = make_read_cache(parts);
    description.store_timeout_ns = 2 * SECOND_NS;
    if (subject->kind->has_write_log)
        description.write_log = begin_write_log(subject);
    assert_int_equal(stack_open(&description, subject->rig.loop, &parts->stack, &failure), 0);
    if (subject->kind->is_lazy) {
        stack_close(parts->stack);
        stack_free(parts->stack);
        description.is_lazy = true;
        assert_int_equal(stack_open(&description, subject->rig.loop, &parts->stack, &failure), 0);
        assert_false(stack_is_ready(parts->stack));
        assert_false(store_fence(stack_members(parts->stack)[0]));
        while (stack_prepare(parts->stack, expect_no_trouble, NULL))
            usleep(1000);
    }
    assert_true(stack_is_ready(parts->stack));
    subject->rig.store = stack_members(parts->stack)[0];
    assert_string_equal(subject->rig.store->name, parts->source.options.text);
}

/* ---- The simulator's stores ---- */

static void fail_test(const char *text)
{
    assert_string_equal(text, "");
}

static void run_world(struct loop_task *task)
{
    struct subject_parts *parts = CONTAINER_OF(task, struct subject_parts, run_world);
    struct event *event = world_advance(&parts->world, NEVER_NS);
    if (event)
        event->run(event);
    loop_post(parts->loop, task);
}

static void open_model(struct subject *subject)
{
    const struct subject_kind *kind = subject->kind;
    struct subject_parts *parts = subject->parts;
    world_init(&parts->world, 1, fail_test);
    parts->loop = subject->rig.loop;
    parts->run_world.run = run_world;
    loop_post(parts->loop, &parts->run_world);
    struct store_settings settings = {
        .size_bytes = subject->bytes,
        .block_bytes = 512,
        .max_io_bytes = MIB,
        .bytes_per_second = GIB,
        .jitter_ns = MILLISECOND_NS,
        .zeroes_cheaply = true,
        .starts_blank = true,
    };
    model_store_init(&parts->model, &parts->world, &settings, "model");
    memset(parts->model.medium.visible, FILL, subject->bytes);
    memset(parts->model.medium.durable, FILL, subject->bytes);

    struct store *top = &parts->model.store;
    for (unsigned i = 0; i < kind->fault_layers; i++) {
        fault_layer_init(&parts->layers[i], &parts->world, top, i == 0 ? kind->log_bytes : 0);
        top = fault_layer_open(&parts->layers[i]);
    }
    if (kind->is_lazy) {
        store_shape_record(parts->shapes.all, top);
        parts->lazy = lazy_store_create(parts->shapes.all);
        lazy_store_begin_opening(parts->lazy);
        assert_int_equal(lazy_store_end_opening(parts->lazy, top, 0, NULL), 0);
        top = lazy_store_as_store(parts->lazy);
    }
    subject->rig.store = top;
}

static void destroy_model(struct subject *subject)
{
    struct subject_parts *parts = subject->parts;
    loop_cancel(parts->loop, &parts->run_world);
    lazy_store_free(parts->lazy);
    for (unsigned i = 0; i < subject->kind->fault_layers; i++)
        fault_layer_destroy(&parts->layers[i]);
    model_store_destroy(&parts->model);
}

struct fault_layer *subject_fault_layer(struct subject *subject)
{
    assert_true(subject->kind->fault_layers > 0);
    return &subject->parts->layers[0];
}

/* ---- Any kind ---- */

/* A case opens one subject at a time. Its memory is static, so that a case which is skipped midway leaks none. */
static void open_compressed(struct subject *subject)
{
    struct subject_parts *parts = subject->parts;
    struct failure failure;
    scratch_resize("spill", (off_t)compress_spill_bytes(subject->bytes));
    parts->spill_fd = open("spill", O_RDWR);
    parts->heap_fd = compress_create_heap(2 * SUBJECT_BYTES, &failure);
    compress_gauge_init(&parts->gauge, parts->heap_fd);
    if (subject->kind->spills)
        parts->gauge.limit_bytes = SUBJECT_BYTES / 4;
    const struct stack_description description = {
        .spill_path = subject->kind->spills ? "spill" : NULL,
        .spill_fd = parts->spill_fd,
        .compression = subject->kind->compression,
        .heap_fd = parts->heap_fd,
        .size_bytes = subject->bytes,
        .gauge = &parts->gauge,
    };
    assert_int_equal(stack_open(&description, subject->rig.loop, &parts->stack, &failure), 0);
    subject->rig.store = stack_members(parts->stack)[0];
    assert_int_equal(rig_do(&subject->rig, STORE_WRITE, 0, subject->bytes, subject->expected), 0);
}

void subject_open(struct subject *subject, const struct subject_kind *kind, size_t bytes, bool read_only)
{
    static _Alignas(PAGE_BYTES) unsigned char expected[SUBJECT_BYTES], buffer[SUBJECT_BYTES];
    static struct subject_parts parts;
    memset(&parts, 0, sizeof parts);
    memset(expected, FILL, bytes);
    *subject = (struct subject){
        .kind = kind, .rig.claim_fd = -1, .bytes = bytes, .expected = expected, .buffer = buffer, .parts = &parts};

    const char *path = kind->leaf == LEAF_MODEL || kind->compression ? NULL : make_image(subject);
    if (kind->leaf == LEAF_FILE && !kind->is_lazy) {
        struct file_options options = {.path = path, .buffered = kind->buffered, .read_only = read_only};
        rig_open(&subject->rig, &options, kind->forbidden_call);
        assert_string_equal(subject->rig.store->name, path);
    } else {
        assert_false(read_only);
        assert_int_equal(loop_create(&subject->rig.loop), 0);
        if (path)
            open_stack(subject, path);
        else if (kind->compression)
            open_compressed(subject);
        else
            open_model(subject);
    }
    subject->store = subject->rig.store;
    assert_int_equal(subject->store->size_bytes, bytes);
    assert_int_equal(store_await_fence(subject->store, &(struct failure){""}), 0);
}

void subject_close_store(struct subject *subject)
{
    if (subject->parts->stack)
        stack_close(subject->parts->stack);
    else
        store_close(subject->store);
    subject->store = subject->rig.store = NULL;
}

void subject_close(struct subject *subject)
{
    struct subject_parts *parts = subject->parts;
    if (subject->store)
        subject_close_store(subject);
    stack_free(parts->stack);
    if (subject->kind->leaf == LEAF_MODEL)
        destroy_model(subject);
    else if (subject->kind->leaf == LEAF_RBD)
        stop_client(parts);
    else
        source_release(&parts->source, false);
    if (subject->kind->has_read_cache)
        close(parts->read_cache.index_fd);
    source_release(&parts->ssd, false);
    if (subject->kind->has_write_log)
        close(parts->log_buffer_fd);
    source_release(&parts->log, false);
    if (subject->kind->compression) {
        close(parts->heap_fd);
        close(parts->spill_fd);
    }
    kill_server(parts);
    rig_close(&subject->rig);
    if (subject->kind->sector_bytes)
        close(parts->device.fd);
}

void subject_turn(struct subject *subject)
{
    loop_stop(subject->rig.loop);
    loop_run(subject->rig.loop);
}

void subject_go_away(struct subject *subject)
{
    if (subject->kind->leaf == LEAF_NBD)
        kill_server(subject->parts);
    else if (subject->kind->leaf == LEAF_RBD)
        subject->parts->client->is_away = true;
    else
        subject_fault_layer(subject)->fault =
            (struct store_fault){.ops = EVERY_STORE_OP, .percent = 100, .error = -EIO, .until_ns = NEVER_NS};
}

void subject_come_back(struct subject *subject)
{
    if (subject->kind->leaf == LEAF_NBD)
        start_server(subject);
    else if (subject->kind->leaf == LEAF_RBD)
        subject->parts->client->is_away = false;
    else
        subject_fault_layer(subject)->fault = (struct store_fault){0};
}

static void read_leaf(struct subject *subject)
{
    if (subject->kind->leaf == LEAF_MODEL) {
        memcpy(subject->buffer, subject->parts->model.medium.durable, subject->bytes);
        return;
    }
    int fd = open(subject->image, O_RDONLY);
    assert_int_equal(lseek(fd, 0, SEEK_END), subject->bytes);
    assert_int_equal(pread(fd, subject->buffer, subject->bytes, 0), subject->bytes);
    close(fd);
}

bool subject_leaf_is_expected(struct subject *subject)
{
    read_leaf(subject);
    return memcmp(subject->buffer, subject->expected, subject->bytes) == 0;
}

void subject_check(struct subject *subject)
{
    memset(subject->buffer, 1, subject->bytes);
    for (size_t at = 0; at < subject->bytes; at += subject->store->max_io_bytes) {
        size_t length = MIN(subject->store->max_io_bytes, subject->bytes - at);
        assert_int_equal(rig_do(&subject->rig, STORE_READ, at, length, subject->buffer + at), 0);
    }
    assert_int_equal(memcmp(subject->buffer, subject->expected, subject->bytes), 0);
    if (subject->kind->compression)
        return;

    struct rig_io flush;
    rig_prepare(&subject->rig, &flush, STORE_FLUSH, 0, 0, NULL);
    flush.io.drain = subject->kind->has_write_log;
    rig_submit(&flush);
    assert_int_equal(rig_await(&flush), 0);
    read_leaf(subject);
    if (subject->kind->log_bytes)
        fault_layer_replay(subject_fault_layer(subject), 0, subject->bytes, subject->buffer);
    assert_int_equal(memcmp(subject->buffer, subject->expected, subject->bytes), 0);
}

void subject_transfer_scattered(struct subject *subject, enum store_op op, size_t offset, size_t length)
{
    size_t block = subject->store->block_bytes;
    struct iovec segments[STORE_MAX_SEGMENTS] = {0};
    int count = (int)divide_up(length, block);
    memset(subject->buffer, 1, count * block);
    for (int i = 0; i < count; i++) {
        unsigned char *place = subject->buffer + (count - 1 - i) * block;
        segments[i] = (struct iovec){place, MIN(block, length - i * block)};
        if (op == STORE_WRITE)
            memcpy(place, subject->expected + offset + i * block, segments[i].iov_len);
    }
    struct rig_io io;
    rig_prepare(&subject->rig, &io, op, offset, length, NULL);
    io.io.segments = segments;
    io.io.segment_count = count;
    rig_submit(&io);
    assert_int_equal(rig_await(&io), 0);
    for (int i = 0; i < count; i++)
        assert_int_equal(memcmp(segments[i].iov_base, subject->expected + offset + i * block, segments[i].iov_len), 0);
}

void subject_zero(struct subject *subject, size_t offset, size_t length, bool keep_allocated)
{
    struct rig_io io;
    rig_prepare(&subject->rig, &io, STORE_ZERO, offset, length, NULL);
    io.io.keep_allocated = keep_allocated;
    rig_submit(&io);
    memset(subject->expected + offset, 0, length);
    if (rig_await(&io) == -EOPNOTSUPP && (keep_allocated || !subject->store->zeroes_cheaply))
        subject_transfer_scattered(subject, STORE_WRITE, offset, length);
    else
        assert_int_equal(io.io.error, 0);
}

struct extent subject_extent(struct subject *subject, size_t offset, size_t length)
{
    struct rig_io io;
    rig_prepare(&subject->rig, &io, STORE_EXTENT, offset, length, NULL);
    rig_submit(&io);
    bool lacks_extents = subject->kind->sector_bytes || subject->kind->leaf == LEAF_RBD;
    if (rig_await(&io) == -EOPNOTSUPP && lacks_extents)
        return (struct extent){length, 0};
    assert_int_equal(io.io.error, 0);
    assert_in_range(io.io.extent.length, 1, length);
    for (size_t i = 0; io.io.extent.flags & EXTENT_ZERO && i < io.io.extent.length; i++)
        assert_int_equal(subject->expected[offset + i], 0);
    return io.io.extent;
}

int subject_run_cases(const char *group, const struct subject_case *cases, size_t case_count)
{
    enum { MOST_CASES = 20 };
    static struct CMUnitTest tests[COUNT_OF(kinds) * MOST_CASES];
    static char names[COUNT_OF(tests)][100];
    ASSERT(case_count <= MOST_CASES);
    size_t count = 0;
    for (const struct subject_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        for (const struct subject_case *one = cases; one < cases + case_count; one++) {
            if (one->applies && !one->applies(kind))
                continue;
            snprintf(names[count], sizeof names[count], "%s: %s", kind->name, one->name);
            tests[count] = (struct CMUnitTest){names[count], one->run, scratch_enter, scratch_leave, (void *)kind};
            count++;
        }
    }
    return _cmocka_run_group_tests(group, tests, count, NULL, NULL);
}

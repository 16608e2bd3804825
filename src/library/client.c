/* weir_connect makes a client, which reads the arena itself and asks the server for everything else. */
#include "core/arena/arena.h"
#include "library/connections.h"
#include "library/handle.h"
#include "library/thread_slots.h"
#include "library/windows.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

struct client {
    struct weir_disk handle;
    unsigned mapping;
    bool notes_use;              /* the disk evicts, so it wants to know which frames are used */
    uint32_t keeper;             /* who held the lease at the start */
    _Atomic uint64_t generation; /* the arena's generation under the worker that watches `references` */
    struct reference_map *references;
    struct arena arena;
    int arena_fd;

    struct thread_slots slots;
    struct windows windows;
    pthread_mutex_t join_lock;
    struct connections connections;
};

static struct client *client_of(struct weir_disk *handle)
{
    return CONTAINER_OF(handle, struct client, handle);
}

static bool has_stopped(const struct client *client)
{
    return client->mapping != WEIR_MAP_NONE && lease_holder(&client->arena) != client->keeper;
}

static int ask(struct client *client, const struct connection_call *call)
{
    if (has_stopped(client))
        return -ESHUTDOWN;
    int cancellation = cancellation_defer();
    int error = connections_call(&client->connections, call);
    cancellation_restore(cancellation);
    return error;
}

/* As much of the range as one request carries, ending on a page so that each page stays atomic. */
static size_t slice_bytes(uint64_t offset, uint64_t length)
{
    return (size_t)MIN(length, DIRECT_DATA_BYTES - offset % FRAME_BYTES);
}

/*
 * Asks a worker that is new to this client to watch its reference map. If the worker was still rebuilding, the request
 * waits for that, but the generation is left as it was, so that the next read asks again.
 */
static int join_worker(struct client *client)
{
    pthread_mutex_lock(&client->join_lock);
    uint64_t generation = arena_generation(&client->arena);
    int error = 0;
    if (generation != atomic_load(&client->generation))
        error = ask(client, &(struct connection_call){.request.op = DIRECT_WATCH, .references = client->references});
    if (!error && !(generation & 1))
        atomic_store(&client->generation, generation);
    pthread_mutex_unlock(&client->join_lock);
    return error;
}

/* Returns how much of the range's start it could copy. */
static size_t copy_cached(struct client *client, struct thread_slot *slot, char *buffer, size_t length, uint64_t offset)
{
    size_t done = 0;
    while (done < length) {
        struct frame_run run;
        size_t bytes =
            client->mapping == WEIR_MAP_DIRECT
                ? reader_copy_guessing(&client->arena, &slot->guesses, offset + done, length - done, buffer + done,
                                       &run)
                : windows_copy(&client->windows, &client->arena, offset + done, length - done, buffer + done, &run);
        if (!bytes)
            break;
        if (client->notes_use)
            thread_slot_note_use(slot, client->references, offset + done, run);
        done += bytes;
    }
    return done;
}

/* As copy_cached, but what was copied counts only if the arena was the disk throughout, and was not being rebuilt. */
static size_t read_cached(struct client *client, struct thread_slot *slot, char *buffer, size_t length, uint64_t offset)
{
    uint64_t generation = arena_generation(&client->arena);
    if (generation != atomic_load_explicit(&client->generation, memory_order_relaxed)) {
        (void)join_worker(client); /* whatever is wrong, asking the server for the bytes will say it too */
        return 0;
    }
    size_t done = copy_cached(client, slot, buffer, length, offset);
    /* The fence keeps the loads of the copy before those of the generation and the lease. */
    atomic_thread_fence(memory_order_acquire);
    if (arena_generation(&client->arena) != generation || has_stopped(client))
        return 0;
    thread_slot_count(slot, client->references, done);
    return done;
}

static int read_once(struct client *client, void *buffer, size_t length, uint64_t offset)
{
    struct thread_slot *slot = thread_slots_find(&client->slots);
    for (size_t done = 0; done < length;) {
        if (client->mapping != WEIR_MAP_NONE)
            done += read_cached(client, slot, (char *)buffer + done, length - done, offset + done);
        if (done == length)
            break;
        size_t bytes = slice_bytes(offset + done, length - done);
        int error =
            ask(client, &(struct connection_call){{DIRECT_READ, offset + done, bytes}, .to = (char *)buffer + done});
        if (error)
            return error;
        done += bytes;
    }
    thread_slot_pass(slot, offset + length);
    return 0;
}

/* A read that an overlay's reset overlaps is made again, so that it never mixes what was before with what is after. */
static int read_client(struct weir_disk *handle, void *buffer, size_t length, uint64_t offset)
{
    struct client *client = client_of(handle);
    bool is_mapped = client->mapping != WEIR_MAP_NONE;
    for (;;) {
        uint64_t resets = is_mapped ? arena_resets(&client->arena) : 0;
        int error = read_once(client, buffer, length, offset);
        if (error || !is_mapped || arena_resets_are_still(&client->arena, resets))
            return error;
    }
}

static int change_client(struct weir_disk *handle, struct direct_request request, const void *bytes)
{
    struct client *client = client_of(handle);
    if (request.op != DIRECT_WRITE)
        return ask(client, &(struct connection_call){.request = request});
    int error = 0;
    for (uint64_t done = 0, slice; done < request.length && !error; done += slice) {
        slice = slice_bytes(request.offset + done, request.length - done);
        error = ask(client, &(struct connection_call){{DIRECT_WRITE, request.offset + done, slice},
                                                      .from = (char *)bytes + done});
    }
    return error;
}

static int get_client_stats(struct weir_disk *handle, struct direct_stats *of_disk, struct weir_stats *stats)
{
    struct client *client = client_of(handle);
    stats->mapping = client->mapping;
    stats->mapped_read_bytes = thread_slots_total_bytes(&client->slots);
    return ask(client, &(struct connection_call){{.op = DIRECT_STATS, .length = sizeof *of_disk}, .to = of_disk});
}

static int close_client(struct weir_disk *handle)
{
    struct client *client = client_of(handle);
    if (client->references) {
        thread_slots_report_rest(&client->slots, client->references);
        munmap(client->references, DIRECT_REFERENCES_BYTES);
    }
    if (client->mapping == WEIR_MAP_WINDOW || client->mapping == WEIR_MAP_EPHEMERAL)
        windows_close(&client->windows);
    if (client->mapping != WEIR_MAP_NONE) {
        arena_unmap(&client->arena);
        close(client->arena_fd);
    }
    connections_close(&client->connections);
    pthread_mutex_destroy(&client->join_lock);
    return 0;
}

static const struct handle_ops client_ops = {read_client, change_client, get_client_stats, close_client};

/* Takes the descriptor. An arena of another format leaves the client with its socket alone. */
static int map_arena(struct client *client, int arena_fd, unsigned mapping)
{
    struct failure ignored;
    /* An arena has room for any later budget, so even a small disk's may be too large for this process to map. */
    if (mapping == WEIR_MAP_DIRECT && arena_map(&client->arena, arena_fd, false, &ignored) < 0)
        mapping = WEIR_MAP_WINDOW;
    int error = mapping == WEIR_MAP_DIRECT ? 0 : arena_map_header(&client->arena, arena_fd, false, &ignored);
    if (error) {
        close(arena_fd);
        return error == -EPROTO ? 0 : error;
    }
    client->mapping = mapping;
    client->arena_fd = arena_fd;
    if (mapping != WEIR_MAP_DIRECT)
        windows_open(&client->windows, arena_fd, mapping == WEIR_MAP_EPHEMERAL);
    client->keeper = lease_holder(&client->arena);
    if (!client->keeper)
        return -ESHUTDOWN;

    /* This only reserves the address, which join_worker fills. */
    void *references = mmap(NULL, DIRECT_REFERENCES_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (references == MAP_FAILED)
        return -errno;
    client->references = references;
    return join_worker(client);
}

static int open_client(struct client *client, const char *name, unsigned mapping)
{
    client->mapping = WEIR_MAP_NONE;
    client->generation = UINT64_MAX;
    pthread_mutex_init(&client->join_lock, NULL);
    int arena_fd;
    int error = connections_open(&client->connections, name, &arena_fd);
    if (error)
        return error;
    const struct direct_greeting *greeting = &client->connections.greeting;
    client->handle.size_bytes = greeting->size_bytes;
    client->handle.read_only = greeting->flags & DIRECT_READ_ONLY;
    client->notes_use = greeting->flags & DIRECT_EVICTS;
    if (arena_fd < 0)
        return 0;
    if (mapping != WEIR_MAP_NONE)
        return map_arena(client, arena_fd, mapping);
    close(arena_fd);
    return 0;
}

int weir_connect(const char *name, unsigned flags, struct weir_disk **disk)
{
    if (disk)
        *disk = NULL;
    if (!name || !disk || flags > WEIR_MAP_NONE)
        return -EINVAL;
    struct client *client = handle_allocate(sizeof *client, &client_ops);
    if (!client)
        return -ENOMEM;
    int cancellation = cancellation_defer();
    int error = open_client(client, name, flags);
    cancellation_restore(cancellation);
    if (error)
        (void)weir_close(&client->handle);
    else
        *disk = &client->handle;
    return error;
}

/* Serves one ring on one loop: takes requests in batches, submits them to the disk, and publishes the answers. */
#include "export/vhost/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    BATCH_REQUESTS = 8, /* answered together; few enough that the guest refills the ring while the next are served */
    TURN_BATCHES = 16,  /* then the loop's other work has its turn */
    LOOKS_PER_CLOCK = 16,
    /*
     * A spin in vain may have kept the guest from this very CPU. Each one in a row doubles how many pauses then go
     * without a spin, up to this many.
     */
    MOST_SKIPPED_SPINS = 32,
};

/*
 * How long an empty ring is polled: a few times what a kick and a wake-up cost. A longer time would suit slower guests,
 * but waste more each time a guest pauses.
 */
#define POLL_NS (50 * MICROSECOND_NS)
/* For the start of that time the ring is watched with no system call, each of which would delay an answer. */
#define SPIN_NS (10 * MICROSECOND_NS)
/* A turn that has lasted this long does not spin again, so that the loop's descriptors are not kept waiting. */
#define TURN_SPIN_NS (40 * MICROSECOND_NS)
#define LOOK_INTERVAL_NS MILLISECOND_NS

struct vhost_slot {
    struct vhost_block_request request;
    struct vhost_queue *queue;
    struct vhost_slot *next_ended;
    bool busy, for_disk;
};

void vhost_queue_notify(const atomic_int *notifier)
{
    int fd = *notifier;
    if (fd >= 0)
        (void)eventfd_write(fd, 1);
}

int vhost_queue_set_notifier(atomic_int *notifier, int fd)
{
    /* The number stays the same, so a queue that is using it meanwhile reaches either the old file or the new. */
    int copy = *notifier < 0 ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : dup3(fd, *notifier, O_CLOEXEC);
    if (copy < 0)
        return -errno;
    *notifier = copy;
    return 0;
}

static void ask_for_attention(struct vhost_queue *queue)
{
    loop_post(queue->shared->control_loop, &queue->shared->attention);
}

/*
 * Nothing more is taken or answered. What is unanswered stays in the in-flight log, for whoever serves the guest next.
 */
static bool is_cut_off(const struct vhost_queue *queue)
{
    return queue->shared->memory.lost || queue->shared->withdrawn;
}

/*
 * A broken request has no place for a status, so any answer to it could pass for success. Instead, the ring takes no
 * more requests until the guest sets it up anew.
 */
static void break_ring(struct vhost_queue *queue, const char *problem)
{
    if (queue->broken || is_cut_off(queue))
        return;
    queue->broken = true;
    queue->unreported = problem;
    vhost_queue_notify(&queue->error_fd);
    ask_for_attention(queue);
}

static void finish(struct vhost_queue *queue, struct vhost_slot *slot)
{
    ASSERT_SLOW(slot->busy && queue->busy_count > 0);
    if (!is_cut_off(queue)) {
        uint16_t head = (uint16_t)(slot - queue->slots);
        vhost_ring_put(&queue->ring, head, vhost_block_answer(&slot->request));
        if (queue->log)
            vhost_log_answer(queue->log, head);
    }
    vhost_block_release(&slot->request);
    slot->busy = false;
    queue->busy_count--;
}

/* Returns whether there was anything to publish. */
static bool publish(struct vhost_queue *queue)
{
    struct vhost_ring *ring = &queue->ring;
    if (ring->next_used == ring->published_used)
        return false;
    if (vhost_ring_publish(ring))
        vhost_queue_notify(&queue->call_fd);
    if (queue->log)
        vhost_log_settle(queue->log, ring->size, ring->next_used);
    return true;
}

/* On the disk thread. The slot may be gone as soon as it is on the list, but the queue stays. */
static void request_ended(struct disk_request *request)
{
    struct vhost_slot *slot = CONTAINER_OF(request, struct vhost_slot, request.disk);
    struct vhost_queue *queue = slot->queue;
    struct vhost_slot *newest = atomic_load(&queue->ended);
    do
        slot->next_ended = newest;
    while (!atomic_compare_exchange_weak(&queue->ended, &newest, slot));
    loop_post(queue->loop, &queue->turn);
}

static bool answer_ended(struct vhost_queue *queue)
{
    if (!atomic_load(&queue->ended))
        return false;
    for (struct vhost_slot *slot = atomic_exchange(&queue->ended, NULL); slot; slot = slot->next_ended)
        finish(queue, slot);
    return publish(queue);
}

/* Returns NULL if the chain breaks the ring. */
static struct vhost_slot *decode(struct vhost_queue *queue, uint16_t head)
{
    struct vhost_chain chain;
    const char *problem = "a request starts at a descriptor that is in use or does not exist";
    if (head < queue->ring.size && !queue->slots[head].busy)
        problem = vhost_ring_read_chain(&queue->ring, &queue->shared->memory, head, &chain);
    if (!problem && !chain.last_writable)
        problem = "a request has no place for its status";
    if (problem) {
        break_ring(queue, problem);
        return NULL;
    }
    struct vhost_slot *slot = &queue->slots[head];
    slot->for_disk = vhost_block_decode(&queue->shared->block, &chain, &slot->request);
    slot->request.disk.done = request_ended;
    slot->request.disk.guesses = queue->guesses;
    slot->queue = queue;
    slot->busy = true;
    queue->busy_count++;
    return slot;
}

static void submit(struct vhost_queue *queue, struct vhost_slot *slot)
{
    if (!slot->for_disk || is_cut_off(queue) || disk_submit(queue->shared->block.disk, &slot->request.disk))
        finish(queue, slot);
}

/* Returns whether there were any requests. */
static bool serve_batch(struct vhost_queue *queue)
{
    if (queue->broken || is_cut_off(queue))
        return false;
    uint16_t waiting = vhost_ring_waiting(&queue->ring);
    if (waiting > queue->ring.size) {
        break_ring(queue, "it offers more requests than it can hold");
        return false;
    }
    struct vhost_slot *batch[BATCH_REQUESTS];
    uint64_t offsets[BATCH_REQUESTS];
    size_t count = 0, offset_count = 0;
    while (count < waiting && count < BATCH_REQUESTS) {
        uint16_t head = vhost_ring_take(&queue->ring);
        struct vhost_slot *slot = decode(queue, head);
        if (!slot)
            break;
        if (queue->log && !is_cut_off(queue))
            vhost_log_take(queue->log, head, queue->next_order++);
        if (slot->for_disk && (slot->request.disk.op == DISK_READ || slot->request.disk.op == DISK_WRITE))
            offsets[offset_count++] = slot->request.disk.offset;
        batch[count++] = slot;
    }
    /* A write looks up its frames as a read does, so the same hint serves both. */
    if (offset_count > 1)
        disk_expect_reads(queue->shared->block.disk, offsets, offset_count);
    for (size_t i = 0; i < count; i++)
        submit(queue, batch[i]);
    publish(queue);
    return count;
}

/*
 * Does again what an earlier worker took and did not answer. The client's base is ignored: QEMU's predates those
 * requests, and Cloud Hypervisor's skips even the ones that were never taken.
 */
static void redo_unanswered(struct vhost_queue *queue)
{
    struct vhost_ring *ring = &queue->ring;
    struct vhost_taken *unanswered = malloc(ring->size * sizeof *unanswered);
    if (!unanswered) {
        break_ring(queue, "there is no memory to recover its requests");
        return;
    }
    int count = vhost_log_recover(queue->log, ring->size, ring->next_used, unanswered);
    ring->next_available = (uint16_t)(ring->next_used + count);
    for (int i = 0; i < count && !queue->broken; i++) {
        queue->next_order = unanswered[i].order + 1;
        struct vhost_slot *slot = decode(queue, unanswered[i].head);
        if (slot)
            submit(queue, slot);
    }
    free(unanswered);
}

static void recover(struct vhost_queue *queue)
{
    struct vhost_ring *ring = &queue->ring;
    ring->next_used = ring->published_used = vhost_ring_used_index(ring);
    if (queue->log)
        redo_unanswered(queue);
    publish(queue);
    vhost_queue_notify(&queue->call_fd); /* the last worker may have died between an answer and its interrupt */
    queue->recovered = true;
}

static void watch(struct vhost_queue *queue)
{
    queue->watching = true;
    if (queue->kick.fd >= 0 && loop_add(queue->loop, &queue->kick, EPOLLIN) < 0)
        break_ring(queue, "its kick descriptor cannot be watched");
}

static void unwatch(struct vhost_queue *queue)
{
    if (queue->watching && queue->kick.fd >= 0)
        loop_remove(queue->loop, &queue->kick);
    loop_set_timer(queue->loop, &queue->look, NEVER_NS);
    queue->watching = false;
}

/* Polls only if the last pause was short enough for that to have helped, so a quiet guest costs nothing. */
static void await_work(struct vhost_queue *queue)
{
    uint64_t now_ns = clock_now_ns();
    if (!queue->idle_since_ns)
        queue->idle_since_ns = now_ns;
    if (queue->polling_pays && now_ns - queue->idle_since_ns < POLL_NS) {
        sched_yield(); /* the guest may be waiting for this very CPU */
        loop_post(queue->loop, &queue->turn);
        return;
    }
    vhost_ring_ask_for_kicks(&queue->ring);
    if (vhost_ring_waiting(&queue->ring))
        loop_post(queue->loop, &queue->turn);
    else if (queue->kick.fd < 0)
        loop_set_timer(queue->loop, &queue->look, now_ns + LOOK_INTERVAL_NS);
}

/* Watches the empty ring while the loop has nothing else to do. Returns whether a request came. */
static bool spin(struct vhost_queue *queue, uint64_t turn_began_ns)
{
    /* The ring has to have been busy just now, and is not asking for kicks. */
    if (queue->idle_since_ns || !queue->polling_pays || queue->broken || is_cut_off(queue))
        return false;
    if (queue->spins_to_skip) {
        queue->spins_to_skip--;
        return false;
    }
    uint64_t began_ns = clock_now_ns();
    if (began_ns - turn_began_ns > TURN_SPIN_NS)
        return false;
    do {
        for (int looks = 0; looks < LOOKS_PER_CLOCK; looks++) {
            if (vhost_ring_waiting(&queue->ring)) {
                queue->next_spins_to_skip = 0;
                return true;
            }
            spin_pause();
        }
        if (loop_has_tasks(queue->loop))
            return false;
    } while (clock_now_ns() - began_ns < SPIN_NS);
    queue->spins_to_skip = queue->next_spins_to_skip;
    queue->next_spins_to_skip = MIN(MAX(2 * queue->next_spins_to_skip, 1), MOST_SKIPPED_SPINS);
    queue->idle_since_ns = began_ns;
    return false;
}

static void serve(struct vhost_queue *queue)
{
    uint64_t began_ns = clock_now_ns();
    if (answer_ended(queue))
        queue->idle_since_ns = 0;
    if (queue->idle_since_ns && vhost_ring_waiting(&queue->ring)) {
        queue->polling_pays = began_ns - queue->idle_since_ns < POLL_NS;
        queue->idle_since_ns = 0;
        vhost_ring_decline_kicks(&queue->ring);
    }
    int batches = 0;
    while (batches < TURN_BATCHES && (serve_batch(queue) || (spin(queue, began_ns) && serve_batch(queue))))
        batches++;
    if (batches == TURN_BATCHES)
        loop_post(queue->loop, &queue->turn);
    else if (!queue->broken && !is_cut_off(queue))
        await_work(queue);
    if (is_cut_off(queue))
        ask_for_attention(queue);
}

static void take_turn(struct loop_task *task)
{
    struct vhost_queue *queue = CONTAINER_OF(task, struct vhost_queue, turn);
    enum vhost_queue_state state = queue->state;
    if (state == VHOST_QUEUE_RESTING)
        return;
    if (!queue->recovered)
        recover(queue);
    if (state == VHOST_QUEUE_SERVING) {
        if (!queue->watching)
            watch(queue);
        serve(queue);
        return;
    }
    unwatch(queue);
    answer_ended(queue);
    if (queue->busy_count == 0) {
        vhost_ring_ask_for_kicks(&queue->ring);
        queue->state = VHOST_QUEUE_RESTING;
        ask_for_attention(queue);
    }
}

static void kicked(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct vhost_queue *queue = CONTAINER_OF(watch, struct vhost_queue, kick);
    eventfd_t count;
    ssize_t got = read(watch->fd, &count, sizeof count);
    if (got == 0 || (got < 0 && errno != EAGAIN)) {
        loop_remove(queue->loop, watch);
        break_ring(queue, "its kick descriptor cannot be read");
    }
    loop_post(queue->loop, &queue->turn);
}

static void time_to_look(struct loop_timer *timer)
{
    struct vhost_queue *queue = CONTAINER_OF(timer, struct vhost_queue, look);
    loop_post(queue->loop, &queue->turn);
}

void vhost_queue_init(struct vhost_queue *queue, struct vhost_shared *shared, struct loop *loop)
{
    *queue = (struct vhost_queue){
        .shared = shared,
        .loop = loop,
        .kick = {.ready = kicked, .fd = -1},
        .call_fd = -1,
        .error_fd = -1,
        .turn.run = take_turn,
        .look.expired = time_to_look,
    };
}

static void close_if_open(int fd)
{
    if (fd >= 0)
        close(fd);
}

int vhost_queue_start(struct vhost_queue *queue, int kick_fd)
{
    ASSERT(queue->state == VHOST_QUEUE_RESTING);
    close_if_open(queue->kick.fd);
    queue->kick.fd = kick_fd;
    if (!queue->slots)
        queue->slots = calloc(queue->ring.size, sizeof *queue->slots);
    if (!queue->guesses)
        queue->guesses = calloc(1, sizeof *queue->guesses);
    return queue->slots && queue->guesses ? 0 : -ENOMEM;
}

void vhost_queue_stop(struct vhost_queue *queue)
{
    close_if_open(queue->kick.fd);
    queue->kick.fd = -1;
    /* A large ring's slots are mostly pages that were never written, and should stay so. */
    for (unsigned head = 0; queue->slots && head < queue->ring.size; head++)
        if (queue->slots[head].busy)
            vhost_block_release(&queue->slots[head].request);
    free(queue->slots);
    queue->slots = NULL;
    free(queue->guesses);
    queue->guesses = NULL;
    queue->recovered = queue->broken = false;
}

void vhost_queue_serve(struct vhost_queue *queue)
{
    ASSERT(queue->state == VHOST_QUEUE_RESTING && queue->slots);
    queue->state = VHOST_QUEUE_SERVING;
    loop_post(queue->loop, &queue->turn);
}

bool vhost_queue_drain(struct vhost_queue *queue)
{
    if (queue->state == VHOST_QUEUE_SERVING) {
        queue->state = VHOST_QUEUE_DRAINING;
        loop_post(queue->loop, &queue->turn);
    }
    return queue->state == VHOST_QUEUE_RESTING;
}

void vhost_queue_reset(struct vhost_queue *queue)
{
    vhost_queue_stop(queue);
    close_if_open(atomic_exchange(&queue->call_fd, -1));
    close_if_open(atomic_exchange(&queue->error_fd, -1));
    queue->ring = (struct vhost_ring){0};
    queue->addresses = (struct vhost_ring_addresses){0};
    queue->enabled = false;
}

void vhost_queue_abandon(struct vhost_queue *queue)
{
    unwatch(queue);
    loop_cancel(queue->loop, &queue->turn);
}

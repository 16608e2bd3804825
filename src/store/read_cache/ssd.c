/*
 * Reads and writes the SSD, so that its troubles cost only time (rule 1).
 *
 * Reading and writing each have an *outage* of their own, since an SSD that is full can still be read. An outage
 * begins when an operation fails or is overdue. After a pause that grows, and once nothing is in flight any more, one
 * operation is tried, and its success ends the outage.
 */
#include "store/read_cache/ssd.h"

#include <stdlib.h>
#include <sys/mman.h>

#define FIRST_PAUSE_NS (100 * MILLISECOND_NS)
#define LONGEST_PAUSE_NS (10 * SECOND_NS)

/* More writes in flight would only make reads wait behind them. */
enum { MOST_WRITES_IN_FLIGHT = 4 };

struct outage {
    int error; /* 0 while there is no outage */
    uint64_t failed_ns, pause_ns;
    unsigned in_flight_count;
};

/* One read of adjacent slots of a segment. */
struct transfer {
    struct store_io io;
    struct iovec bytes;
    struct ssd *ssd;
    struct hit *hit; /* NULL once the hit has ended without it */
    uint64_t first_key, generation, sent_ns;
    uint32_t first_slot;
    SLIST_ENTRY(transfer) link;
};

/* The writing of one buffer, in as many operations as the SSD's max_io_bytes takes. */
struct buffer_write {
    struct store_io io;
    struct iovec bytes;
    struct ssd *ssd;
    bool is_in_flight, is_overdue;
    uint64_t done_bytes, sent_ns;
};

struct ssd {
    struct read_cache_host *host;
    struct index *index;
    struct store *store; /* or NULL */
    uint64_t timeout_ns, opened_ns;
    uint64_t poll_ns; /* when the host will poll */
    bool is_fenced;
    int absence_error; /* why the SSD cannot be used at all */
    struct outage reading, writing;
    struct ssd_counts counts;

    struct hits hits, ended_hits; /* the oldest first */
    SLIST_HEAD(, transfer) free_transfers;
    char *transfer_bytes;
    struct transfer transfers[SSD_TRANSFERS];
    struct buffer_write writes[INDEX_BUFFERS];
};

/* ---- Pages in an operation's segments ---- */

/* Returns the memory at that offset of the operation, as far as it is in one piece and at most `length`. */
static struct iovec find_bytes(const struct store_io *io, uint64_t offset, uint64_t length)
{
    const struct iovec *segment = io->segments;
    for (; offset >= segment->iov_len; segment++)
        offset -= segment->iov_len;
    return (struct iovec){(char *)segment->iov_base + offset, MIN(length, segment->iov_len - offset)};
}

void page_copy_from_io(char *page, const struct store_io *io, uint64_t skipped_bytes)
{
    for (uint64_t done = 0; done < CACHE_PAGE_BYTES;) {
        struct iovec bytes = find_bytes(io, skipped_bytes + done, CACHE_PAGE_BYTES - done);
        memcpy(page + done, bytes.iov_base, bytes.iov_len);
        done += bytes.iov_len;
    }
}

void page_copy_to_io(const struct store_io *io, uint64_t skipped_bytes, const char *page)
{
    for (uint64_t done = 0; done < CACHE_PAGE_BYTES;) {
        struct iovec bytes = find_bytes(io, skipped_bytes + done, CACHE_PAGE_BYTES - done);
        memcpy(bytes.iov_base, page + done, bytes.iov_len);
        done += bytes.iov_len;
    }
}

/* ---- Time and health ---- */

static uint64_t now_ns(const struct ssd *ssd)
{
    return ssd->host->now_ns(ssd->host);
}

static void poll_by(struct ssd *ssd, uint64_t due_ns)
{
    if (due_ns >= ssd->poll_ns)
        return;
    ssd->poll_ns = due_ns;
    ssd->host->poll_at(ssd->host, due_ns);
}

static void report_health(struct ssd *ssd)
{
    int error = ssd->absence_error ?: ssd->reading.error ?: ssd->writing.error;
    if (atomic_exchange(&ssd->counts.error, error) != error)
        ssd->host->health_changed(ssd->host, error);
}

/* Operations that were sent before an outage's latest failure say nothing new about it. */
static void note_result(struct ssd *ssd, struct outage *outage, int error, uint64_t sent_ns)
{
    ssd->counts.errors += error != 0;
    if (outage->error && sent_ns <= outage->failed_ns)
        return;
    outage->error = error;
    outage->pause_ns = error ? backoff_next_ns(outage->pause_ns, FIRST_PAUSE_NS, LONGEST_PAUSE_NS) : 0;
    if (error)
        outage->failed_ns = now_ns(ssd);
    report_health(ssd);
}

static uint64_t retry_ns(const struct outage *outage)
{
    return outage->failed_ns + outage->pause_ns;
}

static bool may_send(const struct ssd *ssd, const struct outage *outage)
{
    return ssd->is_fenced && (!outage->error || (!outage->in_flight_count && now_ns(ssd) >= retry_ns(outage)));
}

/* ---- Writing ---- */

static void send_write(struct buffer_write *write)
{
    struct ssd *ssd = write->ssd;
    const struct index *index = ssd->index;
    unsigned buffer = (unsigned)(write - ssd->writes);
    write->bytes = (struct iovec){index_buffer_bytes(index, buffer) + write->done_bytes,
                                  MIN(index_segment_bytes(index) - write->done_bytes, ssd->store->max_io_bytes)};
    write->io.offset = index_segment_offset(index, index->header->buffers[buffer].segment) + write->done_bytes;
    write->io.length = write->bytes.iov_len;
    write->sent_ns = now_ns(ssd);
    write->is_overdue = false;
    poll_by(ssd, write->sent_ns + ssd->timeout_ns);
    store_submit(ssd->store, &write->io);
}

static void write_ended(struct store_io *io)
{
    struct buffer_write *write = CONTAINER_OF(io, struct buffer_write, io);
    struct ssd *ssd = write->ssd;
    note_result(ssd, &ssd->writing, io->error, write->sent_ns);
    write->done_bytes += io->length;
    ssd->counts.written_bytes += io->error ? 0 : io->length;
    if (!io->error && write->done_bytes < index_segment_bytes(ssd->index)) {
        send_write(write);
        return;
    }
    write->is_in_flight = false;
    ssd->writing.in_flight_count--;
    index_release_buffer(ssd->index, (unsigned)(write - ssd->writes), !io->error);
    ssd_write_buffers(ssd);
}

/* Returns the write of the full buffer that has waited longest, or NULL. */
static struct buffer_write *next_write(struct ssd *ssd)
{
    struct buffer_write *oldest = NULL;
    uint64_t oldest_generation = NO_POSITION;
    for (unsigned number = 0; number < INDEX_BUFFERS; number++) {
        const struct buffer *buffer = &ssd->index->header->buffers[number];
        if (buffer->state != BUFFER_FULL || ssd->writes[number].is_in_flight ||
            ssd->index->segments[buffer->segment].generation > oldest_generation)
            continue;
        oldest = &ssd->writes[number];
        oldest_generation = ssd->index->segments[buffer->segment].generation;
    }
    return oldest;
}

void ssd_write_buffers(struct ssd *ssd)
{
    struct outage *writing = &ssd->writing;
    for (struct buffer_write *write; writing->in_flight_count < MOST_WRITES_IN_FLIGHT && (write = next_write(ssd));) {
        if (!may_send(ssd, writing)) {
            if (writing->error && !writing->in_flight_count)
                poll_by(ssd, retry_ns(writing));
            return;
        }
        *write = (struct buffer_write){
            .io = {.op = STORE_WRITE, .segments = &write->bytes, .segment_count = 1, .done = write_ended},
            .ssd = ssd,
            .is_in_flight = true,
        };
        writing->in_flight_count++;
        send_write(write);
    }
}

/* Nobody waits for a write, so one that is overdue only shows in the SSD's health. */
static void watch_writes(struct ssd *ssd)
{
    for (struct buffer_write *write = ssd->writes; write < ssd->writes + INDEX_BUFFERS; write++) {
        if (!write->is_in_flight || write->is_overdue)
            continue;
        write->is_overdue = now_ns(ssd) >= write->sent_ns + ssd->timeout_ns;
        if (write->is_overdue)
            note_result(ssd, &ssd->writing, -ETIMEDOUT, write->sent_ns);
        else
            poll_by(ssd, write->sent_ns + ssd->timeout_ns);
    }
}

/* ---- Reading ---- */

static void move_hit(struct hit *hit, struct hits *queue)
{
    if (hit->queue)
        TAILQ_REMOVE(hit->queue, hit, link);
    hit->queue = queue;
    if (queue)
        TAILQ_INSERT_TAIL(queue, hit, link);
}

void ssd_abandon(struct ssd *ssd, struct hit *hit)
{
    for (struct transfer *transfer = ssd->transfers; hit->transfer_count > 0; transfer++) {
        if (transfer->hit == hit) {
            transfer->hit = NULL;
            hit->transfer_count--;
        }
    }
    move_hit(hit, NULL);
}

static void end_hit(struct ssd *ssd, struct hit *hit, bool is_served)
{
    ssd_abandon(ssd, hit);
    hit->is_served = is_served;
    move_hit(hit, &ssd->ended_hits);
}

static void end_all_hits(struct ssd *ssd)
{
    while (!TAILQ_EMPTY(&ssd->hits))
        end_hit(ssd, TAILQ_FIRST(&ssd->hits), false);
}

static void deliver_ended_hits(struct ssd *ssd)
{
    for (struct hit *hit; (hit = TAILQ_FIRST(&ssd->ended_hits));) {
        move_hit(hit, NULL);
        hit->done(hit, hit->is_served);
    }
}

static void serve_page(struct ssd *ssd, const struct hit *hit, uint32_t slot, const char *page)
{
    page_copy_to_io(hit->io, (ssd->index->slots[slot].key - hit->first_key) * CACHE_PAGE_BYTES, page);
    index_note_hit(ssd->index, slot);
}

/* Gives a transfer's pages to its hit, drops those that are bad, and returns whether all were good. */
static bool take_pages(struct ssd *ssd, const struct transfer *transfer)
{
    struct index *index = ssd->index;
    if (index_segment_of(index, transfer->first_slot)->generation != transfer->generation)
        return false;
    bool are_all_good = true;
    for (uint32_t i = 0; i < transfer->io.length / CACHE_PAGE_BYTES; i++) {
        uint32_t slot = transfer->first_slot + i;
        const char *page = (char *)transfer->bytes.iov_base + i * CACHE_PAGE_BYTES;
        if (index->slots[slot].key != transfer->first_key + i) {
            are_all_good = false;
        } else if (transfer->io.error || !index_verifies(index, slot, page)) {
            ssd->counts.errors += !transfer->io.error;
            index_drop(index, slot);
            are_all_good = false;
        } else if (transfer->hit) {
            serve_page(ssd, transfer->hit, slot, page);
        }
    }
    return are_all_good;
}

static void advance_hits(struct ssd *ssd);

static void transfer_ended(struct store_io *io)
{
    struct transfer *transfer = CONTAINER_OF(io, struct transfer, io);
    struct ssd *ssd = transfer->ssd;
    struct hit *hit = transfer->hit;
    ssd->reading.in_flight_count--;
    ssd->counts.read_bytes += io->error ? 0 : io->length;
    note_result(ssd, &ssd->reading, io->error, transfer->sent_ns);
    bool is_good = take_pages(ssd, transfer);
    transfer->hit = NULL;
    SLIST_INSERT_HEAD(&ssd->free_transfers, transfer, link);
    if (hit)
        hit->transfer_count--;
    if (hit && !is_good)
        end_hit(ssd, hit, false);
    advance_hits(ssd);
    deliver_ended_hits(ssd);
}

/* Reads the hit's next page, which is in that slot, and as many more as follow it in the segment. */
static void send_transfer(struct ssd *ssd, struct hit *hit, uint32_t slot)
{
    const struct index *index = ssd->index;
    uint64_t most_pages = MIN(SSD_TRANSFER_PAGES, ssd->store->max_io_bytes / CACHE_PAGE_BYTES);
    most_pages = MIN(most_pages, hit->end_key - hit->next_key);
    most_pages = MIN(most_pages, index->geometry.segment_pages - slot % index->geometry.segment_pages);
    uint32_t pages = 1;
    while (pages < most_pages && index->slots[slot + pages].key == hit->next_key + pages)
        pages++;

    struct transfer *transfer = SLIST_FIRST(&ssd->free_transfers);
    SLIST_REMOVE_HEAD(&ssd->free_transfers, link);
    char *bytes = ssd->transfer_bytes + (size_t)(transfer - ssd->transfers) * SSD_TRANSFER_PAGES * CACHE_PAGE_BYTES;
    *transfer = (struct transfer){
        .io = {.op = STORE_READ,
               .offset = index_slot_offset(index, slot),
               .length = pages * CACHE_PAGE_BYTES,
               .segments = &transfer->bytes,
               .segment_count = 1,
               .done = transfer_ended},
        .bytes = {bytes, pages * CACHE_PAGE_BYTES},
        .ssd = ssd,
        .hit = hit,
        .first_key = hit->next_key,
        .generation = index_segment_of(index, slot)->generation,
        .sent_ns = now_ns(ssd),
        .first_slot = slot,
    };
    hit->next_key += pages;
    hit->transfer_count++;
    ssd->reading.in_flight_count++;
    store_submit(ssd->store, &transfer->io);
}

/* Asks for as many of the hit's pages as there are transfers for. A page may have been dropped while it waited. */
static void advance_hit(struct ssd *ssd, struct hit *hit)
{
    while (hit->next_key < hit->end_key && !SLIST_EMPTY(&ssd->free_transfers)) {
        uint32_t slot = index_find(ssd->index, hit->next_key);
        if (slot == NO_SLOT) {
            end_hit(ssd, hit, false);
            return;
        }
        const char *page = index_buffered_page(ssd->index, slot);
        if (page) {
            serve_page(ssd, hit, slot, page);
            hit->next_key++;
        } else {
            send_transfer(ssd, hit, slot);
        }
    }
    if (hit->next_key == hit->end_key && !hit->transfer_count)
        end_hit(ssd, hit, true);
}

static void advance_hits(struct ssd *ssd)
{
    for (struct hit *hit = TAILQ_FIRST(&ssd->hits), *next; hit; hit = next) {
        next = TAILQ_NEXT(hit, link);
        advance_hit(ssd, hit);
    }
}

bool ssd_read(struct ssd *ssd, struct hit *hit)
{
    if (!may_send(ssd, &ssd->reading))
        return false;
    hit->next_key = hit->first_key;
    hit->due_ns = now_ns(ssd) + ssd->timeout_ns;
    move_hit(hit, &ssd->hits);
    advance_hit(ssd, hit);
    poll_by(ssd, TAILQ_EMPTY(&ssd->ended_hits) ? hit->due_ns : 0);
    return true;
}

/* When one hit is overdue, the others would most likely wait as long, so all go to the store. */
static void watch_hits(struct ssd *ssd)
{
    const struct hit *oldest = TAILQ_FIRST(&ssd->hits);
    if (!oldest)
        return;
    if (now_ns(ssd) < oldest->due_ns) {
        poll_by(ssd, oldest->due_ns);
        return;
    }
    note_result(ssd, &ssd->reading, -ETIMEDOUT, now_ns(ssd));
    end_all_hits(ssd);
}

/* ---- The SSD as a whole ---- */

static void try_fence(struct ssd *ssd)
{
    int result = store_try_fence(ssd->store);
    bool is_late = now_ns(ssd) >= ssd->opened_ns + ssd->timeout_ns;
    ssd->is_fenced = result == 0;
    if (result == -EAGAIN)
        ssd->absence_error = is_late ? -EBUSY : 0;
    else
        ssd->absence_error = result;
    report_health(ssd);
    if (!ssd->is_fenced)
        poll_by(ssd, now_ns(ssd) + (is_late ? FIRST_PAUSE_NS : STORE_FENCE_PERIOD_NS));
}

void ssd_poll(struct ssd *ssd)
{
    ssd->poll_ns = NEVER_NS;
    if (ssd->store && !ssd->is_fenced)
        try_fence(ssd);
    watch_hits(ssd);
    watch_writes(ssd);
    ssd_write_buffers(ssd);
    deliver_ended_hits(ssd);
}

struct ssd *ssd_open(const struct read_cache_config *config, struct index *index)
{
    ASSERT(config->ssd || config->ssd_error);
    struct ssd *ssd = calloc(1, sizeof *ssd);
    if (!ssd)
        return NULL;
    ssd->transfer_bytes = mmap(NULL, SSD_TRANSFERS_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ssd->transfer_bytes == MAP_FAILED) {
        free(ssd);
        return NULL;
    }
    ssd->host = config->host;
    ssd->index = index;
    ssd->store = config->ssd;
    ssd->timeout_ns = config->timeout_ns;
    ssd->opened_ns = now_ns(ssd);
    ssd->poll_ns = NEVER_NS;
    ssd->absence_error = config->ssd ? 0 : config->ssd_error;
    TAILQ_INIT(&ssd->hits);
    TAILQ_INIT(&ssd->ended_hits);
    for (unsigned i = SSD_TRANSFERS; i-- > 0;)
        SLIST_INSERT_HEAD(&ssd->free_transfers, &ssd->transfers[i], link);
    report_health(ssd);
    ssd_poll(ssd);
    return ssd;
}

void ssd_set_timeout(struct ssd *ssd, uint64_t timeout_ns)
{
    ssd->timeout_ns = timeout_ns;
}

void ssd_close(struct ssd *ssd)
{
    if (ssd->store)
        store_close(ssd->store);
    ssd->host->poll_at(ssd->host, NEVER_NS);
    munmap(ssd->transfer_bytes, SSD_TRANSFERS_BYTES);
    free(ssd);
}

const struct ssd_counts *ssd_counts(const struct ssd *ssd)
{
    return &ssd->counts;
}

#include "traffic.h"

#include <inttypes.h>

static const char *const op_names[] = {"read", "write", "zero", "trim", "flush", "extent"};

void traffic_init(struct traffic *traffic, struct world *world, const struct store *store)
{
    *traffic = (struct traffic){.world = world, .store = store};
    TAILQ_INIT(&traffic->in_flight);
}

void traffic_trace(const struct traffic *traffic, const struct store_io *io, const char *what, int error)
{
    world_trace(traffic->world, "    %s %s %" PRIu64 "+%" PRIu64 " %s (%d)", traffic->store->name, op_names[io->op],
                io->offset, io->length, what, error);
}

void traffic_require(const struct traffic *traffic, const struct store_io *io, bool condition, const char *complaint)
{
    REQUIRE(traffic->world, condition, "store %s: %s %" PRIu64 "+%" PRIu64 " %s", traffic->store->name,
            op_names[io->op], io->offset, io->length, complaint);
}

static void check_segments(const struct traffic *traffic, const struct store_io *io)
{
    uint32_t block_bytes = traffic->store->block_bytes;
    traffic_require(traffic, io, io->length <= traffic->store->max_io_bytes, "is longer than max_io_bytes");
    traffic_require(traffic, io, io->segment_count > 0 && io->segment_count <= STORE_MAX_SEGMENTS,
                    "has a bad segment count");
    uint64_t end = io->offset;
    for (int i = 0; i < io->segment_count; i++) {
        end += io->segments[i].iov_len;
        traffic_require(traffic, io, (uintptr_t)io->segments[i].iov_base % block_bytes == 0, "has a misaligned buffer");
        traffic_require(traffic, io, end % block_bytes == 0 || end == traffic->store->size_bytes,
                        "has a misaligned segment");
    }
    traffic_require(traffic, io, end == io->offset + io->length, "differs in length from its segments");
}

static void check_submission(const struct traffic *traffic, const struct store_io *io)
{
    uint64_t end = io->offset + io->length, size_bytes = traffic->store->size_bytes;
    traffic_require(traffic, io, traffic->in_flight_count < STORE_MAX_IN_FLIGHT, "exceeds STORE_MAX_IN_FLIGHT");
    if (io->op == STORE_FLUSH)
        traffic_require(traffic, io, !io->offset && !io->length, "has a range");
    else
        traffic_require(traffic, io, io->offset < end && end <= size_bytes, "is empty or outside the store");
    if (io->op != STORE_EXTENT)
        traffic_require(traffic, io,
                        io->offset % traffic->store->block_bytes == 0 &&
                            (end % traffic->store->block_bytes == 0 || end == size_bytes),
                        "is misaligned");
    if (io->op == STORE_READ || io->op == STORE_WRITE)
        check_segments(traffic, io);

    for (struct traffic_entry *other = TAILQ_FIRST(&traffic->in_flight); other; other = TAILQ_NEXT(other, link)) {
        const struct store_io *asked = &other->asked;
        bool overlaps = asked->offset < end && io->offset < asked->offset + asked->length;
        traffic_require(traffic, io, other->io != io, "is already in flight");
        traffic_require(traffic, io, !(overlaps && store_op_changes(io->op) && store_op_changes(asked->op)),
                        "overlaps a write in flight");
    }
}

void traffic_check_unchanged(const struct traffic *traffic, const struct traffic_entry *entry)
{
    const struct store_io *io = entry->io, *asked = &entry->asked;
    traffic_require(traffic, asked,
                    io->op == asked->op && io->offset == asked->offset && io->length == asked->length &&
                        io->segments == asked->segments && io->segment_count == asked->segment_count,
                    "was reused in flight");
    const uint8_t *bytes = entry->bytes;
    for (int i = 0; bytes && i < io->segment_count; bytes += io->segments[i++].iov_len)
        traffic_require(traffic, asked, !memcmp(io->segments[i].iov_base, bytes, io->segments[i].iov_len),
                        "had its bytes changed in flight");
}

void traffic_begin(struct traffic *traffic, struct traffic_entry *entry, struct store_io *io)
{
    check_submission(traffic, io);
    *entry = (struct traffic_entry){.io = io, .asked = *io};
    traffic->submitted[io->op]++;
    traffic->last_op = io->op;
    if (io->op == STORE_WRITE) {
        uint8_t *end = entry->bytes = allocate(io->length);
        for (int i = 0; i < io->segment_count; i++)
            end = mempcpy(end, io->segments[i].iov_base, io->segments[i].iov_len);
        traffic->written_bytes += io->length;
    }
    TAILQ_INSERT_TAIL(&traffic->in_flight, entry, link);
    traffic->in_flight_count++;
}

void traffic_end(struct traffic *traffic, struct traffic_entry *entry)
{
    TAILQ_REMOVE(&traffic->in_flight, entry, link);
    traffic->in_flight_count--;
}

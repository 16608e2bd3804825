/* Creating and mapping an arena, giving its memory back, and holding its lease. */
#include "core/arena/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ARENA_MAGIC UINT64_C(0x4152415f52494557) /* "WEIR_ARA" */
/* The largest page size of any kernel, so that each part can be punched by itself. */
#define PART_ALIGNMENT_BYTES (64 * KIB)

struct geometry {
    uint32_t max_buckets;
    uint64_t buckets_at, descriptors_at, frames_at, total_bytes;
};

static struct geometry geometry_of(uint32_t capacity_frames)
{
    struct geometry parts = {.max_buckets = MAX(INDEX_MIN_BUCKETS, 2 * capacity_frames)};
    parts.buckets_at = round_up(sizeof(struct arena_header), PART_ALIGNMENT_BYTES);
    bool fill_huge_page = capacity_frames * sizeof(struct descriptor) >= HUGE_PAGE_BYTES;
    parts.descriptors_at = round_up(parts.buckets_at + parts.max_buckets * sizeof(uint32_t),
                                    fill_huge_page ? HUGE_PAGE_BYTES : PART_ALIGNMENT_BYTES);
    parts.frames_at = round_up(parts.descriptors_at + capacity_frames * sizeof(struct descriptor), HUGE_PAGE_BYTES);
    parts.total_bytes = parts.frames_at + (uint64_t)capacity_frames * FRAME_BYTES;
    return parts;
}

int arena_create(const char *name, uint64_t size_bytes, uint32_t memory_frames, struct failure *failure)
{
    const struct arena_header header = {
        .magic = ARENA_MAGIC,
        .format = ARENA_FORMAT,
        .capacity_frames = memory_frames + ARENA_RESERVE_FRAMES,
        .size_bytes = size_bytes,
    };
    const size_t header_bytes = offsetof(struct arena_header, generation);
    char label[128];
    (void)snprintf(label, sizeof label, "weir-%s", name);

    int fd = memfd_make_sealed(label, geometry_of(header.capacity_frames).total_bytes, &header, header_bytes);
    if (fd < 0)
        return fail(failure, -fd, "cannot create the memory of the disk \"%s\": %s", name, strerror(-fd));
    return fd;
}

/* Maps the file on a huge page boundary, without which the kernel cannot use huge pages for it. */
static char *map_aligned(int fd, uint64_t bytes, int protection)
{
    char *room = mmap(NULL, bytes + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    uint64_t lead = round_up((uintptr_t)room, HUGE_PAGE_BYTES) - (uintptr_t)room;
    /* In a process that has called mlockall, a mapping that could be read at once would allocate the whole arena. */
    if (mmap(room + lead, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED ||
        munlock(room + lead, bytes) < 0 || mprotect(room + lead, bytes, protection) < 0) {
        munmap(room, bytes + HUGE_PAGE_BYTES);
        return NULL;
    }
    if (lead)
        munmap(room, lead);
    munmap(room + lead + bytes, HUGE_PAGE_BYTES - lead);
    madvise(room + lead, bytes, MADV_DONTDUMP);
    return room + lead;
}

static int map_start(struct arena *arena, int fd, bool writable, bool whole, struct failure *failure)
{
    struct arena_header header = {0};
    if (pread(fd, &header, offsetof(struct arena_header, generation), 0) < 0)
        return fail(failure, errno, "cannot read the disk's memory: %m");
    if (header.magic != ARENA_MAGIC || header.format != ARENA_FORMAT)
        return fail(failure, EPROTO, "the disk's memory was laid out by another version of Weir");

    struct geometry parts = geometry_of(header.capacity_frames);
    uint64_t bytes = round_up(whole ? parts.total_bytes : sizeof header, PART_ALIGNMENT_BYTES);
    char *base = map_aligned(fd, bytes, PROT_READ | (writable ? PROT_WRITE : 0));
    if (!base)
        return fail(failure, errno, "cannot map the disk's memory: %m; lower --memory or raise \"ulimit -v\"");
    *arena = (struct arena){
        .header = (void *)base,
        .size_bytes = header.size_bytes,
        .mapped_bytes = bytes,
        .buckets_at = parts.buckets_at,
        .descriptors_at = parts.descriptors_at,
        .frames_at = parts.frames_at,
        .capacity_frames = header.capacity_frames,
        .max_buckets = parts.max_buckets,
        .fd = fd,
    };
    if (whole) {
        arena->buckets = (void *)(base + parts.buckets_at);
        arena->descriptors = (void *)(base + parts.descriptors_at);
        arena->frames = base + parts.frames_at;
    }
    return 0;
}

int arena_map(struct arena *arena, int fd, bool writable, struct failure *failure)
{
    return map_start(arena, fd, writable, true, failure);
}

int arena_map_header(struct arena *arena, int fd, bool writable, struct failure *failure)
{
    return map_start(arena, fd, writable, false, failure);
}

void arena_unmap(struct arena *arena)
{
    if (arena->header)
        munmap(arena->header, arena->mapped_bytes);
    arena->header = NULL;
}

void arena_discard(int fd)
{
    struct stat file;
    off_t start = (off_t)geometry_of(0).buckets_at;
    if (fstat(fd, &file) == 0)
        (void)fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, file.st_size - start);
}

void arena_punch(const struct arena *arena, const void *start, uint64_t bytes)
{
    ASSERT((const char *)start >= (const char *)arena->header + arena->buckets_at);
    /* A failure only leaves the memory in use. */
    (void)fallocate(arena->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                    (const char *)start - (const char *)arena->header, (off_t)bytes);
}

bool arena_needs_journal(int fd)
{
    uint64_t is_needed = true;
    return pread(fd, &is_needed, sizeof is_needed, offsetof(struct arena_header, journal_is_needed)) < 0 || is_needed;
}

static int lock_anew(pthread_mutex_t *lease)
{
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    int code = pthread_mutex_init(lease, &kind);
    pthread_mutexattr_destroy(&kind);
    return code ? code : pthread_mutex_trylock(lease);
}

/* The mutex is taken over as if its owner had died. That puts it on this program's robust list, under the same id. */
static int lock_again(pthread_mutex_t *lease)
{
    __atomic_fetch_or(&lease->__data.__lock, FUTEX_OWNER_DIED, __ATOMIC_RELAXED);
    int code = pthread_mutex_trylock(lease);
    return code == EOWNERDEAD ? pthread_mutex_consistent(lease) : code;
}

int lease_take(struct arena *header, int arena_fd, struct failure *failure)
{
    int error = arena_map_header(header, arena_fd, true, failure);
    if (error)
        return error;
    pthread_mutex_t *lease = &header->header->lease;
    int code = lease_holder(header) == (uint32_t)gettid() ? lock_again(lease) : lock_anew(lease);
    return code ? fail(failure, code, "cannot mark the disk's memory as in use: %s", strerror(code)) : 0;
}

/* At an exec the kernel marks every mutex on the thread's robust list, so the list is taken away from it first. */
int lease_keep_over_exec(int program_fd, char *const *arguments)
{
    struct robust_list_head *list;
    size_t list_bytes;
    if (syscall(SYS_get_robust_list, 0, &list, &list_bytes) < 0 || syscall(SYS_set_robust_list, NULL, list_bytes) < 0)
        return -errno;
    fexecve(program_fd, arguments, environ);
    int error = -errno;
    syscall(SYS_set_robust_list, list, list_bytes);
    return error;
}

void lease_release(struct arena *header)
{
    if (header->header && lease_holder(header) == (uint32_t)gettid())
        pthread_mutex_unlock(&header->header->lease);
    arena_unmap(header);
}

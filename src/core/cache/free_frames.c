#include "core/cache/pool.h"

#include "base/base.h"

#include <errno.h>
#include <linux/mman.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* Faulting frames in together is about twice as quick; a nearly empty disk holds this many that it may not need. */
    POPULATE_FRAMES = 64,
    HUGE_FRAMES = HUGE_PAGE_BYTES / FRAME_BYTES,
    /* A disk that holds this much takes whole huge pages, which are quicker to get and about twice as quick to read. */
    HUGE_FROM_FRAMES = 8 * HUGE_FRAMES,
    /* The kernel may search long for a huge page before it gives up, so after that it is not asked for a while. */
    HUGE_PAGES_AFTER_REFUSAL = 32,
    HUGE_DESCRIPTORS = HUGE_PAGE_BYTES / sizeof(struct descriptor),
    RELEASE_FRAMES = 1024,
    RELEASE_RUNS = 64,
    /* Less gives stray pages back sooner, and sweeps more often for tables that have merely grown. */
    STRAY_BYTES = 128 * KIB,
    SWEEP_FRAMES = 65536,
};

_Static_assert(sizeof(struct frame_use) == sizeof(struct descriptor), "one group must fill a page of each");

static size_t uses_bytes(const struct pool *pool)
{
    return pool->arena->capacity_frames * sizeof(struct frame_use);
}

/* Works although shmem's huge pages are off, and fills in the holes, provided that one page is there. */
static void make_huge(struct pool *pool, void *start)
{
    if (pool->huge_pages_to_skip)
        pool->huge_pages_to_skip--;
    else if (madvise(start, FRAME_BYTES, MADV_POPULATE_WRITE) || madvise(start, HUGE_PAGE_BYTES, MADV_COLLAPSE))
        pool->huge_pages_to_skip = HUGE_PAGES_AFTER_REFUSAL;
}

static bool wire_frames(struct pool *pool)
{
    const struct arena *arena = pool->arena;
    uint64_t bytes = (uint64_t)arena->capacity_frames * FRAME_BYTES;
    /* This meets any limit before memory is spent. */
    if (mlock2(arena->frames, bytes, MLOCK_ONFAULT))
        return false;
    for (uint32_t first = 0; first + HUGE_FRAMES <= arena->capacity_frames; first += HUGE_FRAMES)
        make_huge(pool, arena_frame(arena, first));
    for (uint32_t first = 0; first + HUGE_DESCRIPTORS <= arena->capacity_frames; first += HUGE_DESCRIPTORS)
        make_huge(pool, &arena->descriptors[first]);
    return !mlock(arena->frames, bytes);
}

static int wire(struct pool *pool, struct failure *failure)
{
    const struct arena *arena = pool->arena;
    uint64_t frames_bytes = (uint64_t)arena->capacity_frames * FRAME_BYTES;
    const char *tables_end = (const char *)&arena->descriptors[arena->capacity_frames];
    if (wire_frames(pool) && !mlock(arena->header, (size_t)(tables_end - (const char *)arena->header)) &&
        !mlock(pool->uses, uses_bytes(pool)))
        return 0;

    int code = errno;
    uint64_t needed = frames_bytes + (uint64_t)(tables_end - (const char *)arena->header) + uses_bytes(pool);
    struct rlimit limit;
    if (code != EAGAIN && !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
        return fail(failure, code,
                    "cannot lock %s for --wired: the limit on locked memory (RLIMIT_MEMLOCK) is %s; raise it with "
                    "\"ulimit -l\" or LimitMEMLOCK=, or leave out --wired",
                    units_format_size(needed).text, units_format_size(limit.rlim_cur).text);
    return fail(failure, code, "cannot lock %s for --wired: %s; lower --memory, or leave out --wired",
                units_format_size(needed).text, strerror(code));
}

int pool_open(struct pool *pool, const struct arena *arena, bool wired, struct failure *failure)
{
    uint32_t touched = (uint32_t)atomic_load(&arena->header->frames_touched);
    *pool = (struct pool){.arena = arena, .touched = touched, .used = touched, .wired = wired};
    void *uses =
        mmap(NULL, uses_bytes(pool), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (uses != MAP_FAILED) {
        pool->uses = uses;
        madvise(uses, uses_bytes(pool), MADV_NOHUGEPAGE);
    }
    if (!pool->uses || !bitset_init(&pool->spare, arena->capacity_frames) ||
        !bitset_init(&pool->holes, arena->capacity_frames))
        return fail(failure, ENOMEM, "cannot allocate the disk's tables: out of memory; lower --memory");
    return wired ? wire(pool, failure) : 0;
}

void pool_close(struct pool *pool)
{
    if (pool->uses)
        munmap(pool->uses, uses_bytes(pool));
    bitset_free(&pool->spare);
    bitset_free(&pool->holes);
}

/* How many frames from `first` on are holes, up to `most`. */
static uint32_t count_holes(const struct pool *pool, uint32_t first, uint32_t most)
{
    for (uint32_t frame = first; frame < MIN(first + most, pool->touched); frame++)
        if (!bitset_has(&pool->holes, frame))
            return frame - first;
    return most;
}

static void populate(struct pool *pool, uint32_t most)
{
    uint32_t first = pool->holes.count ? bitset_lowest(&pool->holes) : pool->touched;
    most = MIN(MIN(most, pool->arena->capacity_frames - first), HUGE_FRAMES - first % HUGE_FRAMES);
    uint32_t count = count_holes(pool, first, most);
    for (uint32_t frame = first; frame < first + count; frame++) {
        if (frame < pool->touched)
            bitset_remove(&pool->holes, frame);
        bitset_add(&pool->spare, frame);
    }
    if (first + count > pool->touched) {
        arena_store(pool->arena, &pool->arena->header->frames_touched, first + count);
        pool->touched = first + count;
    }
    if (pool->wired)
        return;
    if (count == HUGE_FRAMES)
        make_huge(pool, arena_frame(pool->arena, first));
    /* A random read waits longer for its descriptor than for its bytes, unless both are in huge pages. */
    if (count && (first + count) % HUGE_DESCRIPTORS == 0 &&
        (!pool->holes.count || bitset_lowest(&pool->holes) >= first + count))
        make_huge(pool, &pool->arena->descriptors[first + count - HUGE_DESCRIPTORS]);
    /* Where this fails, the frames fault in one by one. */
    madvise(arena_frame(pool->arena, first), (size_t)count * FRAME_BYTES, MADV_POPULATE_WRITE);
}

uint32_t pool_appetite(const struct pool *pool)
{
    return pool->used >= HUGE_FROM_FRAMES ? HUGE_FRAMES : POPULATE_FRAMES;
}

uint32_t pool_take(struct pool *pool, uint32_t most_frames)
{
    if (!pool->spare.count) {
        most_frames = MIN(most_frames, pool->arena->capacity_frames);
        if (pool->used >= most_frames)
            return NO_FRAME;
        populate(pool, MIN(pool_appetite(pool), most_frames - pool->used));
    }
    uint32_t frame;
    bitset_take_run(&pool->spare, 1, &frame);
    pool->used++;
    return frame;
}

void pool_put(struct pool *pool, uint32_t frame)
{
    struct frame_use *use = &pool->uses[frame];
    use->dirtied_ns = use->stage = use->queue = use->fill = 0;
    use->ahead_pages = 0;
    atomic_store_explicit(&use->references, 0, memory_order_relaxed);
    bitset_add(&pool->spare, frame);
    pool->used--;
}

static bool are_holes(const struct pool *pool, uint32_t first, uint32_t count)
{
    return count_holes(pool, first, count) == count;
}

/* Gives back each page of descriptors and uses that describes only holes, around the frames from first to end. */
static void release_tables(struct pool *pool, uint32_t first, uint32_t end)
{
    uint32_t group = (uint32_t)getpagesize() / sizeof(struct descriptor);
    first =
        (uint32_t)(are_holes(pool, first - first % group, group) ? round_down(first, group) : round_up(first, group));
    end = (uint32_t)(are_holes(pool, (end - 1) / group * group, group) ? round_up(end, group) : round_down(end, group));
    if (first >= end)
        return;
    arena_punch(pool->arena, &pool->arena->descriptors[first], (end - first) * sizeof(struct descriptor));
    madvise(&pool->uses[first], (end - first) * sizeof(struct frame_use), MADV_DONTNEED);
}

static void punch(struct pool *pool, uint32_t first, uint32_t count)
{
    arena_punch(pool->arena, arena_frame(pool->arena, first), (uint64_t)count * FRAME_BYTES);
    release_tables(pool, first, first + count);
}

static int64_t measure_surplus_bytes(const struct pool *pool)
{
    struct stat file;
    if (fstat(pool->arena->fd, &file) < 0)
        return pool->surplus_bytes;
    return file.st_blocks * S_BLKSIZE - (int64_t)(pool->used + pool->spare.count) * FRAME_BYTES;
}

bool pool_suspect_strays(struct pool *pool)
{
    if (pool->wired || pool->is_sweeping)
        return false;
    int64_t surplus_bytes = measure_surplus_bytes(pool);
    pool->surplus_bytes = MIN(pool->surplus_bytes, surplus_bytes);
    pool->is_sweeping = surplus_bytes - pool->surplus_bytes >= STRAY_BYTES;
    pool->sweep_frame = 0;
    return pool->is_sweeping;
}

static void sweep(struct pool *pool)
{
    uint32_t frame = pool->sweep_frame, end = MIN(frame + SWEEP_FRAMES, pool->touched);
    for (uint32_t runs = 0; frame < end && runs < RELEASE_RUNS;) {
        uint32_t count = count_holes(pool, frame, end - frame);
        if (count) {
            punch(pool, frame, count);
            runs++;
        }
        frame += MAX(count, 1);
    }
    pool->sweep_frame = frame;
    if (frame < pool->touched)
        return;
    if (frame < pool->arena->capacity_frames)
        punch(pool, frame, pool->arena->capacity_frames - frame);
    pool->is_sweeping = false;
    pool->surplus_bytes = measure_surplus_bytes(pool);
}

bool pool_release(struct pool *pool)
{
    if (pool->wired)
        return false;
    for (uint32_t runs = 0, frames = 0; pool->spare.count && runs < RELEASE_RUNS && frames < RELEASE_FRAMES; runs++) {
        uint32_t first, count = bitset_take_run(&pool->spare, RELEASE_FRAMES - frames, &first);
        for (uint32_t frame = first; frame < first + count; frame++)
            bitset_add(&pool->holes, frame);
        punch(pool, first, count);
        frames += count;
    }
    if (pool->is_sweeping)
        sweep(pool);
    return pool->spare.count || pool->is_sweeping;
}

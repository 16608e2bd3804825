/*
 * Keeps the free frames, and the memory behind them. A free frame is either *spare* (it still has its memory) or a
 * *hole*. The lowest is handed out first, which keeps the data dense, so that descriptors can be given back along with
 * their frames.
 */
#include "core/cache/state.h"

#include <errno.h>
#include <linux/mman.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /*
     * Frames are faulted in this many at a time, which is about twice as quick. A nearly empty disk may not need them.
     */
    POPULATE_FRAMES = 64,
    HUGE_FRAMES = HUGE_PAGE_BYTES / FRAME_BYTES,
    /* A disk that holds this much takes whole huge pages, which are quicker to get and about twice as quick to read. */
    HUGE_FROM_FRAMES = 8 * HUGE_FRAMES,
    /* The kernel may search long for a huge page before it gives up, so after that it is not asked for a while. */
    HUGE_PAGES_AFTER_REFUSAL = 32,
    HUGE_DESCRIPTORS = HUGE_PAGE_BYTES / sizeof(struct descriptor),
    RELEASE_FRAMES = 1024,
    RELEASE_RUNS = 64,
    /* The unexplained growth that starts a sweep. Less frees stray pages sooner, but sweeps more often in vain. */
    STRAY_BYTES = 128 * KIB,
    SWEEP_FRAMES = 65536,
};

_Static_assert(sizeof(struct frame_use) == sizeof(struct descriptor), "one group must fill a page of each");

/* ---- Sets of frames ---- */

static bool bitset_init(struct bitset *set, uint32_t size)
{
    size_t words = size / 64 + 1;
    *set = (struct bitset){.words = calloc(words + words / 64 + 1, sizeof(uint64_t))};
    set->summary = set->words ? set->words + words : NULL;
    return set->words;
}

static void bitset_free(struct bitset *set)
{
    free(set->words);
}

static void bitset_add(struct bitset *set, uint32_t member)
{
    uint32_t word = member / 64;
    set->words[word] |= UINT64_C(1) << member % 64;
    set->summary[word / 64] |= UINT64_C(1) << word % 64;
    set->first_summary = MIN(set->first_summary, word / 64);
    set->count++;
}

static void bitset_remove(struct bitset *set, uint32_t member)
{
    uint32_t word = member / 64;
    set->words[word] &= ~(UINT64_C(1) << member % 64);
    if (!set->words[word])
        set->summary[word / 64] &= ~(UINT64_C(1) << word % 64);
    set->count--;
}

/* The set is not empty. */
static uint32_t bitset_lowest(struct bitset *set)
{
    while (!set->summary[set->first_summary])
        set->first_summary++;
    uint32_t word = set->first_summary * 64 + (uint32_t)__builtin_ctzll(set->summary[set->first_summary]);
    return word * 64 + (uint32_t)__builtin_ctzll(set->words[word]);
}

/* Removes the lowest member and up to most - 1 that follow it without a gap. The set is not empty. */
static uint32_t bitset_take_run(struct bitset *set, uint32_t most, uint32_t *first)
{
    *first = bitset_lowest(set);
    uint32_t length = 0;
    while (length < most && bitset_has(set, *first + length))
        bitset_remove(set, *first + length++);
    return length;
}

/* ---- Taking and putting back frames ---- */

static size_t uses_bytes(const struct free_frames *frames)
{
    return frames->arena->capacity_frames * sizeof(struct frame_use);
}

/*
 * Makes one huge page, filling in any holes. MADV_COLLAPSE works even where huge pages are off for shared memory, but
 * it needs one page to be there already.
 */
static void make_huge(struct free_frames *frames, void *start)
{
    if (frames->huge_pages_to_skip)
        frames->huge_pages_to_skip--;
    else if (madvise(start, FRAME_BYTES, MADV_POPULATE_WRITE) || madvise(start, HUGE_PAGE_BYTES, MADV_COLLAPSE))
        frames->huge_pages_to_skip = HUGE_PAGES_AFTER_REFUSAL;
}

int free_frames_open(struct free_frames *frames, const struct arena *arena, struct failure *failure)
{
    uint32_t touched = (uint32_t)atomic_load(&arena->header->frames_touched);
    *frames = (struct free_frames){.arena = arena, .touched = touched, .used = touched};
    void *uses =
        mmap(NULL, uses_bytes(frames), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (uses != MAP_FAILED) {
        frames->uses = uses;
        madvise(uses, uses_bytes(frames), MADV_NOHUGEPAGE);
    }
    if (!frames->uses || !bitset_init(&frames->spare, arena->capacity_frames) ||
        !bitset_init(&frames->holes, arena->capacity_frames))
        return fail(failure, ENOMEM, "cannot allocate the disk's tables: out of memory; lower --memory");
    return 0;
}

void free_frames_close(struct free_frames *frames)
{
    if (frames->uses)
        munmap(frames->uses, uses_bytes(frames));
    bitset_free(&frames->spare);
    bitset_free(&frames->holes);
}

/* How many frames from `first` on are holes, up to `most`. */
static uint32_t count_holes(const struct free_frames *frames, uint32_t first, uint32_t most)
{
    for (uint32_t frame = first; frame < MIN(first + most, frames->touched); frame++)
        if (!bitset_has(&frames->holes, frame))
            return frame - first;
    return most;
}

void free_frames_populate(struct free_frames *frames, uint32_t most)
{
    uint32_t first = frames->holes.count ? bitset_lowest(&frames->holes) : frames->touched;
    most = MIN(MIN(most, frames->arena->capacity_frames - first), HUGE_FRAMES - first % HUGE_FRAMES);
    uint32_t count = count_holes(frames, first, most);
    for (uint32_t frame = first; frame < first + count; frame++) {
        if (frame < frames->touched)
            bitset_remove(&frames->holes, frame);
        bitset_add(&frames->spare, frame);
    }
    if (first + count > frames->touched) {
        arena_store(frames->arena, &frames->arena->header->frames_touched, first + count);
        frames->touched = first + count;
    }
    if (count == HUGE_FRAMES)
        make_huge(frames, arena_frame(frames->arena, first));
    /* A random read waits longer for its descriptor than for its bytes, unless both are in huge pages. */
    if (count && (first + count) % HUGE_DESCRIPTORS == 0 &&
        (!frames->holes.count || bitset_lowest(&frames->holes) >= first + count))
        make_huge(frames, &frames->arena->descriptors[first + count - HUGE_DESCRIPTORS]);
    /* Where this fails, the frames fault in one by one. */
    madvise(arena_frame(frames->arena, first), (size_t)count * FRAME_BYTES, MADV_POPULATE_WRITE);
}

uint32_t free_frames_batch(const struct free_frames *frames)
{
    return frames->used >= HUGE_FROM_FRAMES ? HUGE_FRAMES : POPULATE_FRAMES;
}

uint32_t free_frames_take(struct free_frames *frames, uint32_t most_frames)
{
    if (!frames->spare.count) {
        most_frames = MIN(most_frames, frames->arena->capacity_frames);
        if (frames->used >= most_frames)
            return NO_FRAME;
        free_frames_populate(frames, MIN(free_frames_batch(frames), most_frames - frames->used));
    }
    uint32_t frame;
    bitset_take_run(&frames->spare, 1, &frame);
    frames->used++;
    return frame;
}

void free_frames_put(struct free_frames *frames, uint32_t frame)
{
    struct frame_use *use = &frames->uses[frame];
    ASSERT(!use->pins && !bitset_has(&frames->spare, frame));
    use->dirtied_ns = use->stage = use->queue = use->fill = 0;
    use->ahead_pages = use->idle_passes = 0;
    atomic_store_explicit(&use->references, 0, memory_order_relaxed);
    bitset_add(&frames->spare, frame);
    frames->used--;
}

/* ---- Wired memory ---- */

static int refuse_wiring(uint32_t count, struct failure *failure)
{
    int code = errno;
    const size_t table_bytes = sizeof(struct descriptor) + sizeof(struct frame_use) + 2 * sizeof(uint32_t);
    uint64_t needed = (uint64_t)count * (FRAME_BYTES + table_bytes);
    struct rlimit limit;
    if (code != EAGAIN && !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
        return fail(failure, code,
                    "cannot lock %s for --wired: the limit on locked memory (RLIMIT_MEMLOCK) is %s; raise it with "
                    "\"ulimit -l\" or LimitMEMLOCK=, or leave out --wired",
                    units_format_size(needed).text, units_format_size(limit.rlim_cur).text);
    return fail(failure, code, "cannot lock %s for --wired: %s; lower --memory, or leave out --wired",
                units_format_size(needed).text, strerror(code));
}

/* Frames are locked as they are faulted in. That runs into any limit on locked memory before memory is spent. */
int free_frames_wire(struct free_frames *frames, uint32_t count, struct failure *failure)
{
    const struct arena *arena = frames->arena;
    size_t end = MAX(count, frames->touched);
    const char *buckets_end = (const char *)&arena->buckets[clamp(2 * end, INDEX_MIN_BUCKETS, arena->max_buckets)];
    if (mlock2(arena->frames, end * FRAME_BYTES, MLOCK_ONFAULT) ||
        mlock(arena->header, (size_t)(buckets_end - (const char *)arena->header)) ||
        mlock(arena->descriptors, end * sizeof(struct descriptor)) ||
        mlock(frames->uses, end * sizeof(struct frame_use)))
        return refuse_wiring(count, failure);
    frames->wired_frames = count;
    return 0;
}

int free_frames_lock_backed(struct free_frames *frames, struct failure *failure)
{
    for (uint32_t first = 0, end = 0; first < frames->touched; first = ++end) {
        while (end < frames->touched && !bitset_has(&frames->holes, end))
            end++;
        if (end > first &&
            madvise(arena_frame(frames->arena, first), (size_t)(end - first) * FRAME_BYTES, MADV_POPULATE_WRITE) &&
            mlock(arena_frame(frames->arena, first), (size_t)(end - first) * FRAME_BYTES))
            return refuse_wiring(frames->wired_frames, failure);
    }
    return 0;
}

/* ---- Giving memory back ---- */

static bool are_holes(const struct free_frames *frames, uint32_t first, uint32_t count)
{
    return count_holes(frames, first, count) == count;
}

/* Gives back each page of descriptors and uses that describes only holes, around the frames from first to end. */
static void release_tables(struct free_frames *frames, uint32_t first, uint32_t end)
{
    uint32_t group = (uint32_t)getpagesize() / sizeof(struct descriptor);
    first =
        (uint32_t)(are_holes(frames, first - first % group, group) ? round_down(first, group) : round_up(first, group));
    end =
        (uint32_t)(are_holes(frames, (end - 1) / group * group, group) ? round_up(end, group) : round_down(end, group));
    if (first >= end)
        return;
    arena_punch(frames->arena, &frames->arena->descriptors[first], (end - first) * sizeof(struct descriptor));
    madvise(&frames->uses[first], (end - first) * sizeof(struct frame_use), MADV_DONTNEED);
}

static void punch(struct free_frames *frames, uint32_t first, uint32_t count)
{
    arena_punch(frames->arena, arena_frame(frames->arena, first), (uint64_t)count * FRAME_BYTES);
    release_tables(frames, first, first + count);
}

static int64_t measure_surplus_bytes(const struct free_frames *frames)
{
    struct stat file;
    if (fstat(frames->arena->fd, &file) < 0)
        return frames->surplus_bytes;
    return file.st_blocks * S_BLKSIZE - (int64_t)(frames->used + frames->spare.count) * FRAME_BYTES;
}

bool free_frames_suspect_strays(struct free_frames *frames)
{
    if (frames->wired_frames || frames->is_sweeping)
        return false;
    int64_t surplus_bytes = measure_surplus_bytes(frames);
    frames->surplus_bytes = MIN(frames->surplus_bytes, surplus_bytes);
    frames->is_sweeping = surplus_bytes - frames->surplus_bytes >= STRAY_BYTES;
    frames->sweep_frame = 0;
    return frames->is_sweeping;
}

/* Punches some more of the holes again, in case a reader has touched them. */
static void sweep(struct free_frames *frames)
{
    uint32_t frame = frames->sweep_frame, end = MIN(frame + SWEEP_FRAMES, frames->touched);
    for (uint32_t runs = 0; frame < end && runs < RELEASE_RUNS;) {
        uint32_t count = count_holes(frames, frame, end - frame);
        if (count) {
            punch(frames, frame, count);
            runs++;
        }
        frame += MAX(count, 1);
    }
    frames->sweep_frame = frame;
    if (frame < frames->touched)
        return;
    if (frame < frames->arena->capacity_frames)
        punch(frames, frame, frames->arena->capacity_frames - frame);
    frames->is_sweeping = false;
    frames->surplus_bytes = measure_surplus_bytes(frames);
}

static uint32_t count_releasable(const struct free_frames *frames)
{
    uint32_t backed = frames->used + frames->spare.count;
    return MIN(frames->spare.count, backed - MIN(backed, frames->wired_frames));
}

bool free_frames_release(struct free_frames *frames)
{
    for (uint32_t runs = 0, released = 0; count_releasable(frames) && runs < RELEASE_RUNS && released < RELEASE_FRAMES;
         runs++) {
        uint32_t most = MIN(RELEASE_FRAMES - released, count_releasable(frames));
        uint32_t first, count = bitset_take_run(&frames->spare, most, &first);
        for (uint32_t frame = first; frame < first + count; frame++)
            bitset_add(&frames->holes, frame);
        punch(frames, first, count);
        released += count;
    }
    if (frames->is_sweeping)
        sweep(frames);
    return count_releasable(frames) || frames->is_sweeping;
}

#include "cache/reader.h"

#include "cache/index.h"

#include <string.h>

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define UNDER_THREAD_SANITIZER
#endif
#elif defined(__SANITIZE_THREAD__)
#define UNDER_THREAD_SANITIZER
#endif

#ifdef UNDER_THREAD_SANITIZER
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#else
#define AnnotateIgnoreReadsBegin(file, line)
#define AnnotateIgnoreReadsEnd(file, line)
#endif

/* The one race that is meant: the version check throws away whatever a writer disturbed. */
static void versioned_copy(void *to, const void *from, size_t length)
{
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    memcpy(to, from, length);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
}

/* The fence keeps the loads of the window before the second load of its version. */
static bool is_unchanged(const _Atomic uint64_t *version, uint64_t seen)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(version, memory_order_relaxed) == seen;
}

static bool is_surely_zero(const struct arena *arena, uint64_t page)
{
    uint64_t version = atomic_load_explicit(&arena->header->index_version, memory_order_acquire);
    uint32_t frame = index_first(arena, page);
    for (int probes = 0; frame != NO_FRAME; frame = index_next(arena, frame))
        if (frame >= arena->capacity_frames || ++probes > INDEX_MAX_PROBES || arena_tag(arena, frame).page == page)
            return false;
    return !(version & 1) && is_unchanged(&arena->header->index_version, version) &&
           !atomic_load_explicit(&arena->header->store_used, memory_order_relaxed);
}

bool reader_copy(const struct arena *arena, uint64_t offset, uint32_t length, void *buffer, uint32_t *frame)
{
    uint64_t page = offset / FRAME_BYTES;
    uint32_t within = offset % FRAME_BYTES, at = index_first(arena, page);
    for (int probes = 0; at < arena->capacity_frames && probes < INDEX_MAX_PROBES; probes++) {
        /* The first frame is nearly always the one, so its bytes can be on their way while the descriptor is. */
        const char *bytes = arena_frame(arena, at) + within;
        __builtin_prefetch(bytes);
        uint64_t version = atomic_load_explicit(&arena->descriptors[at].version, memory_order_acquire);
        struct tag tag = arena_tag(arena, at);
        if (tag.page == page && tag.flags & TAG_LIVE) {
            if (!version || version & 1 || tag.flags & TAG_AHEAD || sectors_touched(within, length) & ~tag.valid)
                return false;
            versioned_copy(buffer, bytes, length);
            *frame = at;
            return is_unchanged(&arena->descriptors[at].version, version);
        }
        at = index_next(arena, at);
    }
    if (!is_surely_zero(arena, page))
        return false;
    memset(buffer, 0, length);
    *frame = NO_FRAME;
    return true;
}

/*
 * Reference bits for a reader that may not store to the arena. It sets them in a small map of its own, and the server
 * takes them from there now and then.
 *
 * A word has a bit for each of 32 adjacent frames, under the number of that group. Groups that share a word displace
 * each other, and racing threads may lose a bit. Either only blurs the history, so setting one is a plain store.
 */
#pragma once

#include "core/arena/reader.h"

enum { REFERENCE_GROUP_FRAMES = 32, REFERENCE_WORDS = 4096 };

struct reference_map {
    _Atomic uint32_t round;                  /* the server adds one each time that it has taken the bits */
    _Alignas(64) _Atomic uint32_t has_bits;  /* the reader sets it, and the server clears it */
    _Alignas(64) _Atomic uint64_t hit_bytes; /* the reader adds to it, and the server takes it */
    _Alignas(64) _Atomic uint64_t words[REFERENCE_WORDS];
};

static inline void references_set(struct reference_map *map, struct frame_run run)
{
    for (uint32_t frame = run.first; frame < run.first + run.count; frame++) {
        uint64_t group = frame / REFERENCE_GROUP_FRAMES;
        _Atomic uint64_t *word = &map->words[group % REFERENCE_WORDS];
        uint64_t old = atomic_load_explicit(word, memory_order_relaxed);
        uint64_t new = (old >> 32 == group ? old : group << 32) | UINT64_C(1) << frame % REFERENCE_GROUP_FRAMES;
        if (new != old)
            atomic_store_explicit(word, new, memory_order_relaxed);
    }
    if (!atomic_load_explicit(&map->has_bits, memory_order_relaxed))
        atomic_store_explicit(&map->has_bits, 1, memory_order_relaxed);
}

/* A set of frames that finds its lowest member quickly. Untouched parts take no memory. */
#pragma once

#include "core/arena/arena.h"

#include <stdlib.h>

struct bitset {
    uint64_t *words, *summary; /* a summary bit is set for each word that is not 0 */
    uint32_t count, first_summary;
};

static inline bool bitset_init(struct bitset *set, uint32_t size)
{
    size_t words = size / 64 + 1;
    *set = (struct bitset){.words = calloc(words + words / 64 + 1, sizeof(uint64_t))};
    set->summary = set->words ? set->words + words : NULL;
    return set->words;
}

static inline void bitset_free(struct bitset *set)
{
    free(set->words);
}

static inline bool bitset_has(const struct bitset *set, uint32_t member)
{
    return set->words[member / 64] >> member % 64 & 1;
}

static inline void bitset_add(struct bitset *set, uint32_t member)
{
    uint32_t word = member / 64;
    set->words[word] |= UINT64_C(1) << member % 64;
    set->summary[word / 64] |= UINT64_C(1) << word % 64;
    set->first_summary = MIN(set->first_summary, word / 64);
    set->count++;
}

static inline void bitset_remove(struct bitset *set, uint32_t member)
{
    uint32_t word = member / 64;
    set->words[word] &= ~(UINT64_C(1) << member % 64);
    if (!set->words[word])
        set->summary[word / 64] &= ~(UINT64_C(1) << word % 64);
    set->count--;
}

/* The set is not empty. */
static inline uint32_t bitset_lowest(struct bitset *set)
{
    while (!set->summary[set->first_summary])
        set->first_summary++;
    uint32_t word = set->first_summary * 64 + (uint32_t)__builtin_ctzll(set->summary[set->first_summary]);
    return word * 64 + (uint32_t)__builtin_ctzll(set->words[word]);
}

/* Removes the lowest member and up to most - 1 that follow it without a gap. The set is not empty. */
static inline uint32_t bitset_take_run(struct bitset *set, uint32_t most, uint32_t *first)
{
    *first = bitset_lowest(set);
    uint32_t length = 0;
    while (length < most && bitset_has(set, *first + length))
        bitset_remove(set, *first + length++);
    return length;
}

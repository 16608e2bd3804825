/* What a disk's status means, in the words that `weir status` and `weir top` share. */
#pragma once

#include <jansson.h>

struct words {
    char text[1100];
};

/* How much is unwritten, and how long until it is safe. */
struct words words_for_unwritten(const json_t *status);
struct words words_for_memory(const json_t *status);

/* These are empty where there is nothing to say. */
struct words words_for_stop(const json_t *status);
struct words words_for_age(const json_t *status);
struct words words_for_hit_ratio(const json_t *status);
struct words words_for_preload(const json_t *status);
struct words words_for_latency(const json_t *status, const char *operation);

/* Of a store or a journal. */
struct words words_for_health(const json_t *store);
struct words words_for_window(const json_t *store);

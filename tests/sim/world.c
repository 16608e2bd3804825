#include "world.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void world_init(struct world *world, uint64_t seed, void (*failed)(const char *text))
{
    *world = (struct world){.now_ns = SECOND_NS, .random_state = seed, .failed = failed};
    TAILQ_INIT(&world->events);
}

void world_schedule(struct world *world, struct event *event, uint64_t due_ns)
{
    if (event->armed)
        TAILQ_REMOVE(&world->events, event, link);
    event->due_ns = MAX(due_ns, world->now_ns);
    event->armed = due_ns != NEVER_NS;
    if (!event->armed)
        return;
    struct event *before = TAILQ_LAST(&world->events, event_queue);
    while (before && before->due_ns > event->due_ns)
        before = TAILQ_PREV(before, event_queue, link);
    if (before)
        TAILQ_INSERT_AFTER(&world->events, before, event, link);
    else
        TAILQ_INSERT_HEAD(&world->events, event, link);
}

struct event *world_advance(struct world *world, uint64_t limit_ns)
{
    struct event *event = TAILQ_FIRST(&world->events);
    if (!event || event->due_ns > limit_ns)
        return NULL;
    world->now_ns = MAX(world->now_ns, event->due_ns);
    world_schedule(world, event, NEVER_NS);
    return event;
}

void world_trace(const struct world *world, const char *format, ...)
{
    if (!world->tracing)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%12.6f ", (double)world->now_ns / SECOND_NS);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void world_fail(const struct world *world, const char *format, ...)
{
    char text[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    world_trace(world, "FAILED: %s", text);
    world->failed(text);
    abort();
}

/* SplitMix64, whose streams from neighbouring seeds are unrelated. */
static uint64_t random_next(struct world *world)
{
    uint64_t value = world->random_state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

uint64_t random_below(struct world *world, uint64_t bound)
{
    return random_next(world) % bound;
}

uint64_t random_between(struct world *world, uint64_t least, uint64_t most)
{
    return least + random_below(world, most - least + 1);
}

uint64_t random_scale(struct world *world, uint64_t most)
{
    uint64_t least = UINT64_C(1) << random_below(world, 64 - __builtin_clzll(most));
    return random_between(world, least, MIN(most, 2 * least - 1));
}

bool random_chance(struct world *world, unsigned percent)
{
    return random_below(world, 100) < percent;
}

void random_fill(struct world *world, uint8_t *bytes, size_t length)
{
    uint64_t word;
    for (; length >= sizeof word; bytes += sizeof word, length -= sizeof word) {
        word = random_next(world);
        memcpy(bytes, &word, sizeof word);
    }
    word = random_next(world);
    memcpy(bytes, &word, length);
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, MAX(bytes, 1));
    if (!memory)
        abort();
    return memory;
}

void *duplicate(const void *bytes, size_t length)
{
    void *memory = malloc(MAX(length, 1));
    if (!memory)
        abort();
    return memcpy(memory, bytes, length);
}

/* Commits the fault that its argument names, so that CI can see each sanitizer at work before it trusts a silence. */
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct race {
    volatile int counter;
    atomic_bool counted; /* relaxed, so that it orders nothing */
};

static void *count(void *argument)
{
    struct race *race = argument;

    race->counter++;
    atomic_store_explicit(&race->counted, 1, memory_order_relaxed);
    return NULL;
}

static void race(void)
{
    struct race race = {0};
    pthread_t thread;

    if (pthread_create(&thread, NULL, count, &race))
        return;
    while (!atomic_load_explicit(&race.counted, memory_order_relaxed))
        sched_yield();
    race.counter++;
    pthread_join(thread, NULL);
}

int main(int argc, char **argv)
{
    volatile int largest = INT_MAX;
    volatile size_t length = 8;

    if (argc != 2)
        return 2;
    if (strcmp(argv[1], "race") == 0)
        race();
    if (strcmp(argv[1], "overflow") == 0)
        largest++;
    /* Several blocks, since a stale pointer on the stack can hide one from the leak checker. */
    for (int i = 0; i < 4; i++) {
        volatile char *block = malloc(length);

        if (block && strcmp(argv[1], "overrun") == 0)
            block[length] = 1;
        if (strcmp(argv[1], "leak") != 0) /* NOLINT(clang-analyzer-unix.Malloc): on purpose */
            free((void *)block);
    }
    return 0; /* NOLINT(clang-analyzer-unix.Malloc) */
}

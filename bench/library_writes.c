/*
 * library_writes ROUNDS SECONDS OPTION...
 *
 * Opens an embedded disk with those options and fills it. Then it writes to random places of the disk, and of as much
 * plain memory with memcpy, in turns. For each turn it prints: weir|memcpy BYTES THREADS GIB_PER_SECOND.
 */
#include "seconds.h"

#include <err.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <weir.h>

enum { BLOCK_BYTES = 65536, PAGE_BYTES = 4096, WRITES_PER_CLOCK = 64, MOST_THREADS = 2 };

/* Either a disk or plain memory. */
struct target {
    struct weir_disk *disk;
    char *memory;
    uint64_t size_bytes;
};

struct writer {
    const struct target *target;
    size_t length;
    double until_seconds;
    uint64_t seed, bytes;
    pthread_t thread;
};

static void write_once(const struct target *target, const char *buffer, size_t length, uint64_t offset)
{
    ssize_t put = (ssize_t)length;
    if (target->memory)
        memcpy(target->memory + offset, buffer, length);
    else
        put = weir_pwrite(target->disk, buffer, length, offset);
    if (put != (ssize_t)length)
        errx(1, "a write failed: %s", weir_strerror((int)put));
}

static void fill(const struct target *target)
{
    char buffer[BLOCK_BYTES];
    memset(buffer, 1, sizeof buffer);
    for (uint64_t offset = 0; offset + BLOCK_BYTES <= target->size_bytes; offset += BLOCK_BYTES)
        write_once(target, buffer, BLOCK_BYTES, offset);
}

static void *run_writer(void *argument)
{
    struct writer *writer = argument;
    _Alignas(PAGE_BYTES) char buffer[BLOCK_BYTES];
    memset(buffer, 2, sizeof buffer);
    uint64_t places = writer->target->size_bytes / writer->length, state = writer->seed, writes = 0;
    for (; writes % WRITES_PER_CLOCK || now_seconds() < writer->until_seconds; writes++) {
        state = state * UINT64_C(6364136223846793005) + 1;
        write_once(writer->target, buffer, writer->length, ((state >> 32) * places >> 32) * writer->length);
    }
    writer->bytes = writes * writer->length;
    return NULL;
}

static void take_turn(const struct target *target, size_t length, unsigned threads, double seconds)
{
    struct writer writers[MOST_THREADS];
    double start = now_seconds(), bytes = 0;
    for (unsigned at = 0; at < threads; at++) {
        writers[at] = (struct writer){target, length, start + seconds, .seed = (uint64_t)(start * 1e9) + at};
        if (pthread_create(&writers[at].thread, NULL, run_writer, &writers[at]))
            errx(1, "cannot start a thread");
    }
    for (unsigned at = 0; at < threads; at++) {
        pthread_join(writers[at].thread, NULL);
        bytes += (double)writers[at].bytes;
    }
    printf("%s %zu %u %f\n", target->disk ? "weir" : "memcpy", length, threads,
           bytes / (1 << 30) / (now_seconds() - start));
}

/* In huge pages, as a disk's frames are. */
static struct target open_memory(uint64_t size_bytes)
{
    char *memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        err(1, "cannot allocate the memory to compare with");
    madvise(memory, size_bytes, MADV_HUGEPAGE);
    return (struct target){.memory = memory, .size_bytes = size_bytes};
}

int main(int argc, char **argv)
{
    if (argc < 4)
        errx(2, "usage: library_writes ROUNDS SECONDS OPTION...");
    struct weir_disk *disk;
    char message[WEIR_MESSAGE_BYTES];
    if (weir_open((const char *const *)argv + 3, &disk, message, sizeof message) < 0)
        errx(1, "%s", message);
    uint64_t size_bytes = (uint64_t)weir_size(disk);
    const struct target targets[] = {{.disk = disk, .size_bytes = size_bytes}, open_memory(size_bytes)};
    fill(&targets[0]);
    fill(&targets[1]);

    for (unsigned long round = 0; round < strtoul(argv[1], NULL, 10); round++)
        for (size_t length = PAGE_BYTES; length <= BLOCK_BYTES; length *= BLOCK_BYTES / PAGE_BYTES)
            for (unsigned threads = 1; threads <= MOST_THREADS; threads++)
                for (unsigned side = 0; side < 2; side++)
                    take_turn(&targets[(round + side) % 2], length, threads, strtod(argv[2], NULL));
    return weir_close(disk) < 0;
}

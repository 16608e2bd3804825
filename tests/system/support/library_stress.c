/*
 * library_stress LEDGER ROLE TARGET...: one process of test_library_races.py.
 *
 * The disk is a row of blocks, each with one writer. Every word of a block names its page and the block's generation,
 * and each fourth generation is a trim. The ledger, a file that all share, says which generations have been begun and
 * acknowledged, so a reader knows exactly what it may see. All run until the ledger says stop, or a check fails.
 *
 *   read NAME MAPPING   two threads read        write NAME   two threads write two thirds of the blocks
 *   nbd URI             writes the other third  embedded ARGUMENT...   all of these in one process, with weir_open
 */
#include <err.h>
#include <fcntl.h>
#include <libnbd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <weir.h>

enum {
    PAGE_BYTES = 4096,
    PAGE_WORDS = PAGE_BYTES / 8,
    BLOCK_PAGES = 4,
    BLOCK_BYTES = BLOCK_PAGES * PAGE_BYTES,
    BLOCK_WORDS = BLOCK_PAGES * PAGE_WORDS,
    BLOCKS = 192,
    HOT_BLOCKS = 6,
    READ_BLOCKS = 3,
    WRITERS = 3,
    TRIM_EVERY = 4,
};

struct ledger {
    _Atomic uint64_t stop, workers_are_killed, writes[WRITERS], reads[WEIR_MAP_NONE + 1];
    _Atomic uint64_t begun[BLOCKS], acknowledged[BLOCKS];
};

struct actor {
    struct ledger *ledger;
    struct weir_disk *disk;
    const char *uri;
    struct nbd_handle *nbd;
    unsigned number, seed; /* a writer's number, or a reader's mapping */
    pthread_t thread;
};

/* Mostly a few blocks, so that readers and writers meet; the rest keep the cache evicting. */
static uint64_t pick_block(struct actor *actor)
{
    return (uint64_t)rand_r(&actor->seed) % (rand_r(&actor->seed) % 8 ? HOT_BLOCKS : BLOCKS);
}

static void write_by_nbd(struct actor *actor, const uint64_t *words, uint64_t offset)
{
    for (;;) {
        if (!actor->nbd && (!(actor->nbd = nbd_create()) || nbd_connect_uri(actor->nbd, actor->uri) < 0) &&
            !actor->ledger->workers_are_killed)
            errx(1, "%s", nbd_get_error());
        if ((words ? nbd_pwrite(actor->nbd, words, BLOCK_BYTES, offset, 0)
                   : nbd_zero(actor->nbd, BLOCK_BYTES, offset, 0)) == 0)
            return;
        if (!actor->ledger->workers_are_killed)
            errx(1, "%s", nbd_get_error());
        nbd_close(actor->nbd);
        actor->nbd = NULL;
    }
}

static void write_block(struct actor *actor, const uint64_t *words, uint64_t offset)
{
    ssize_t result = 0;
    if (actor->uri)
        write_by_nbd(actor, words, offset);
    else if (words)
        result = weir_pwrite(actor->disk, words, BLOCK_BYTES, offset);
    else
        result = weir_trim(actor->disk, BLOCK_BYTES, offset);
    if (result < 0)
        errx(1, "cannot write: %s", weir_strerror((int)result));
}

static void *run_writer(void *argument)
{
    struct actor *actor = argument;
    struct ledger *ledger = actor->ledger;
    uint64_t words[BLOCK_WORDS];
    while (!ledger->stop) {
        uint64_t block = pick_block(actor) / WRITERS * WRITERS + actor->number, generation = ++ledger->begun[block];
        for (uint64_t at = 0; at < BLOCK_WORDS; at++)
            words[at] = (block * BLOCK_PAGES + at / PAGE_WORDS) << 32 | generation;
        write_block(actor, generation % TRIM_EVERY ? words : NULL, block * BLOCK_BYTES);
        ledger->acknowledged[block] = generation;
        ledger->writes[actor->number]++;
    }
    nbd_close(actor->nbd);
    return NULL;
}

static void check_word(uint64_t word, uint64_t page, uint64_t oldest, uint64_t newest)
{
    bool is_right = word ? word >> 32 == page && (uint32_t)word >= oldest && (uint32_t)word <= newest
                         : newest - newest % TRIM_EVERY >= oldest;
    if (!is_right)
        errx(1, "page %ju holds %#jx, not a generation from %ju to %ju", page, word, oldest, newest);
}

static void check_page(const struct ledger *ledger, const uint64_t *words, size_t count, uint64_t page, uint64_t oldest)
{
    uint64_t newest = ledger->begun[page / BLOCK_PAGES];
    check_word(words[0], page, oldest, newest);
    if (memcmp(words, words + 1, (count - 1) * sizeof *words) == 0)
        return;
    /* A write that a worker's death cut short stays in part, until its client sends it again. */
    if (!ledger->workers_are_killed || oldest == newest)
        errx(1, "page %ju is torn", page);
    for (size_t at = 0; at < count; at++)
        check_word(words[at], page, oldest, newest);
}

static void *run_reader(void *argument)
{
    struct actor *actor = argument;
    struct ledger *ledger = actor->ledger;
    uint64_t words[READ_BLOCKS * BLOCK_WORDS], oldest[READ_BLOCKS];
    while (!ledger->stop) {
        uint64_t block = pick_block(actor) % (BLOCKS - READ_BLOCKS + 1);
        uint64_t start = block * BLOCK_WORDS + (uint64_t)rand_r(&actor->seed) % BLOCK_WORDS;
        uint64_t end = start + 1 + (uint64_t)rand_r(&actor->seed) % ((READ_BLOCKS - 1) * BLOCK_WORDS);
        for (int at = 0; at < READ_BLOCKS; at++)
            oldest[at] = ledger->acknowledged[block + at];
        ssize_t got = weir_pread(actor->disk, words, (end - start) * 8, start * 8);
        if (got != (ssize_t)(end - start) * 8)
            errx(1, "a read returned %zd", got);
        for (uint64_t at = start, next; at < end; at = next) {
            next = (at / PAGE_WORDS + 1) * PAGE_WORDS;
            check_page(ledger, &words[at - start], (next < end ? next : end) - at, at / PAGE_WORDS,
                       oldest[at / BLOCK_WORDS - block]);
        }
        ledger->reads[actor->number]++;
    }
    return NULL;
}

static struct weir_disk *reach_disk(const char *role, char **target, unsigned mapping)
{
    struct weir_disk *disk = NULL;
    char message[WEIR_MESSAGE_BYTES] = "";
    int error = 0;
    if (strcmp(role, "embedded") == 0)
        error = weir_open((const char *const *)target, &disk, message, sizeof message);
    else if (strcmp(role, "nbd") != 0)
        error = weir_connect(target[0], mapping, &disk);
    if (error)
        errx(1, "%s: %s", weir_strerror(error), message);
    return disk;
}

int main(int argc, char **argv)
{
    if (argc < 4)
        errx(2, "usage: library_stress LEDGER ROLE TARGET...");
    struct ledger *ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    if (ledger == MAP_FAILED)
        err(1, "%s", argv[1]);
    const char *role = argv[2];
    bool all = strcmp(role, "embedded") == 0, reads = strcmp(role, "read") == 0, nbd = strcmp(role, "nbd") == 0;
    unsigned mapping = reads ? (unsigned)strtoul(argv[argc - 1], NULL, 10) : WEIR_MAP_DIRECT;
    struct weir_disk *disk = reach_disk(role, &argv[3], mapping);

    struct actor actors[WRITERS + 2];
    size_t count = 0;
    for (unsigned at = 0; at < WRITERS + 2; at++) {
        bool is_writer = at < WRITERS;
        if (!all && (is_writer ? reads || nbd != (at == 0) : !reads))
            continue;
        struct actor *actor = &actors[count++];
        *actor = (struct actor){ledger, disk, nbd ? argv[3] : NULL, .number = is_writer ? at : mapping,
                                .seed = at + 16 * mapping};
        if (pthread_create(&actor->thread, NULL, is_writer ? run_writer : run_reader, actor))
            errx(1, "cannot start a thread");
    }
    while (count)
        pthread_join(actors[--count].thread, NULL);
    return weir_close(disk) < 0;
}

/*
 * Usage: vhost_driver MEMORY_FD KICK_FD CALL_FD DESCRIPTORS AVAILABLE USED BUFFERS DISK_BYTES HAS_EVENT_INDEX
 *                     REQUEST_BYTES DEPTH POLLS SECONDS read|write|fill
 *
 * The quick half of tests/system/support/vhost_client.py, which sets up an unused ring of 128 and hands it over. Keeps
 * DEPTH random requests outstanding and prints how many end in a second; "fill" writes the whole disk once, in order.
 * Like a guest's driver, it kicks only when asked to. While nothing has ended it sleeps, or else POLLS and declines
 * interrupts. Each page of the disk must begin with its own offset, and each write keeps that so.
 */
#include "seconds.h"

#include <err.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { RING_SIZE = 128, CHAIN = 3, MOST_DEPTH = RING_SIZE / CHAIN, PAGE_BYTES = 4096, SECTOR_BYTES = 512 };
enum { MOST_REQUEST_BYTES = 65536, TIMEOUT_SECONDS = 60, LOOKS_PER_CLOCK = 1 << 20, ANSWERS_PER_CLOCK = 64 };

enum word {
    MEMORY_FD = 1,
    KICK_FD,
    CALL_FD,
    DESCRIPTORS,
    AVAILABLE,
    USED,
    BUFFERS,
    DISK_BYTES,
    HAS_EVENT_INDEX,
    REQUEST_BYTES,
    DEPTH,
    POLLS,
    SECONDS,
    WORK,
    WORDS,
};

struct request {
    _Alignas(64) struct virtio_blk_outhdr header;
    uint8_t status;
};

/* What lies at BUFFERS in the guest's memory. */
struct buffers {
    struct request requests[MOST_DEPTH];
    _Alignas(PAGE_BYTES) char data[];
};

struct driver {
    struct vring ring;
    struct buffers *buffers;
    int kick_fd, call_fd;
    bool has_event_index, polls, writes, fills;
    uint32_t request_bytes;
    unsigned depth;
    uint16_t offered, announced, reaped;
    uint64_t places, next_place; /* the disk, in requests */
    unsigned short seed[3];
};

static _Atomic uint16_t *shared(void *word)
{
    return word;
}

static uint64_t *data_of(const struct driver *driver, unsigned number)
{
    return (void *)(driver->buffers->data + (size_t)number * driver->request_bytes);
}

static void offer(struct driver *driver, unsigned number)
{
    if (driver->fills && driver->next_place == driver->places)
        return;
    uint64_t place = driver->fills ? driver->next_place++ : (uint64_t)nrand48(driver->seed) % driver->places;
    uint64_t offset = place * driver->request_bytes;
    for (uint32_t at = 0; driver->writes && at < driver->request_bytes; at += PAGE_BYTES)
        data_of(driver, number)[at / sizeof(uint64_t)] = offset + at;
    driver->buffers->requests[number] = (struct request){
        .header = {.type = driver->writes ? VIRTIO_BLK_T_OUT : VIRTIO_BLK_T_IN, .sector = offset / SECTOR_BYTES},
        .status = UINT8_MAX,
    };
    driver->ring.avail->ring[driver->offered++ % RING_SIZE] = (uint16_t)(number * CHAIN);
}

static bool is_kick_wanted(const struct driver *driver)
{
    if (driver->has_event_index)
        return vring_need_event(*shared(&driver->ring.used->ring[RING_SIZE]), driver->offered, driver->announced);
    return !(*shared(&driver->ring.used->flags) & VRING_USED_F_NO_NOTIFY);
}

static void announce(struct driver *driver)
{
    *shared(&driver->ring.avail->idx) = driver->offered;
    if (is_kick_wanted(driver))
        eventfd_write(driver->kick_fd, 1);
    driver->announced = driver->offered;
}

static bool has_answers(const struct driver *driver)
{
    return *shared(&driver->ring.used->idx) != driver->reaped;
}

/* With an event index, a driver declines interrupts by leaving the index behind. */
static void want_interrupts(struct driver *driver, bool wants)
{
    if (!driver->has_event_index)
        *shared(&driver->ring.avail->flags) = wants ? 0 : VRING_AVAIL_F_NO_INTERRUPT;
    else if (wants)
        *shared(&driver->ring.avail->ring[RING_SIZE]) = driver->reaped;
}

static void sleep_for_answers(struct driver *driver)
{
    while (!has_answers(driver)) {
        want_interrupts(driver, true);
        if (!has_answers(driver)) {
            if (poll(&(struct pollfd){.fd = driver->call_fd, .events = POLLIN}, 1, TIMEOUT_SECONDS * 1000) != 1)
                errx(1, "the back end does not answer");
            eventfd_read(driver->call_fd, &(eventfd_t){0});
        }
        want_interrupts(driver, false);
    }
}

static void poll_for_answers(const struct driver *driver, double give_up_seconds)
{
    for (uint64_t looks = 1; !has_answers(driver); looks++)
        if (looks % LOOKS_PER_CLOCK == 0 && now_seconds() > give_up_seconds)
            errx(1, "the back end does not answer");
}

static unsigned reap(struct driver *driver)
{
    unsigned number = driver->ring.used->ring[driver->reaped++ % RING_SIZE].id / CHAIN;
    if (number >= driver->depth)
        errx(1, "the back end answered a request that was never made");
    const struct request *request = &driver->buffers->requests[number];
    uint32_t last_page = driver->request_bytes - PAGE_BYTES;
    uint64_t found = data_of(driver, number)[last_page / sizeof(uint64_t)];
    if (request->status != VIRTIO_BLK_S_OK || found != request->header.sector * SECTOR_BYTES + last_page)
        errx(1, "a request for sector %llu failed, or brought the wrong data", request->header.sector);
    return number;
}

static void describe(struct driver *driver, unsigned number, const char *memory)
{
    uint16_t head = (uint16_t)(number * CHAIN), direction = driver->writes ? 0 : VRING_DESC_F_WRITE;
    uint64_t request = (uint64_t)((char *)&driver->buffers->requests[number] - memory);
    char *data = memset(data_of(driver, number), 0xa5, driver->request_bytes);
    struct vring_desc *chain = &driver->ring.desc[head];
    chain[0] = (struct vring_desc){request, sizeof(struct virtio_blk_outhdr), VRING_DESC_F_NEXT, head + 1};
    chain[1] =
        (struct vring_desc){(uint64_t)(data - memory), driver->request_bytes, direction | VRING_DESC_F_NEXT, head + 2};
    chain[2] = (struct vring_desc){request + offsetof(struct request, status), 1, VRING_DESC_F_WRITE, 0};
}

static double drive(struct driver *driver, double seconds)
{
    double start = now_seconds(), elapsed = 0;
    uint64_t ended = 0;
    want_interrupts(driver, false);
    while (driver->reaped != driver->offered) {
        announce(driver);
        if (driver->polls)
            poll_for_answers(driver, start + elapsed + TIMEOUT_SECONDS);
        else
            sleep_for_answers(driver);
        for (uint16_t used = *shared(&driver->ring.used->idx); driver->reaped != used;) {
            unsigned number = reap(driver);
            if (++ended % ANSWERS_PER_CLOCK == 0)
                elapsed = now_seconds() - start;
            if (driver->fills || elapsed < seconds)
                offer(driver, number);
        }
    }
    return (double)ended / (now_seconds() - start);
}

static char *map_memory(int fd)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        err(1, "cannot examine the guest's memory");
    char *memory = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        err(1, "cannot map the guest's memory");
    return memory;
}

int main(int count, char **words)
{
    if (count != WORDS)
        errx(2, "this is run by tests/system/support/vhost_client.py");
    uint64_t given[SECONDS];
    for (int i = MEMORY_FD; i < SECONDS; i++)
        given[i] = strtoull(words[i], NULL, 10);
    if (given[DEPTH] == 0 || given[DEPTH] > MOST_DEPTH)
        errx(2, "the depth is from 1 to %d", MOST_DEPTH);
    uint64_t bytes = given[REQUEST_BYTES];
    if (bytes == 0 || bytes % PAGE_BYTES || bytes > MOST_REQUEST_BYTES || bytes > given[DISK_BYTES])
        errx(2, "a request is whole pages, and no more than %d bytes or the disk", MOST_REQUEST_BYTES);

    char *memory = map_memory((int)given[MEMORY_FD]);
    struct driver driver = {
        .ring = {RING_SIZE, (void *)(memory + given[DESCRIPTORS]), (void *)(memory + given[AVAILABLE]),
                 (void *)(memory + given[USED])},
        .buffers = (void *)(memory + given[BUFFERS]),
        .kick_fd = (int)given[KICK_FD],
        .call_fd = (int)given[CALL_FD],
        .has_event_index = given[HAS_EVENT_INDEX],
        .polls = given[POLLS],
        .writes = strcmp(words[WORK], "read") != 0,
        .fills = strcmp(words[WORK], "fill") == 0,
        .request_bytes = (uint32_t)bytes,
        .depth = (unsigned)given[DEPTH],
        .places = given[DISK_BYTES] / bytes,
    };
    for (unsigned number = 0; number < driver.depth; number++) {
        describe(&driver, number, memory);
        offer(&driver, number);
    }
    printf("%.0f\n", drive(&driver, strtod(words[SECONDS], NULL)));
    return 0;
}

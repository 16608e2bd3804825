/*
 * Usage: vhost_driver MEMORY_FD KICK_FD CALL_FD DESCRIPTORS AVAILABLE USED BUFFERS DISK_BYTES DEPTH SECONDS
 *
 * The quick half of tests/system/support/vhost_client.py, which sets up an unused ring of 128 with the event index and
 * hands it over. Keeps DEPTH random 4 KiB reads outstanding and prints how many end in a second. Like a guest's driver,
 * it kicks only when asked to, and sleeps when nothing has ended. Each page of the disk must begin with its own offset.
 */
#include "seconds.h"

#include <err.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <poll.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { RING_SIZE = 128, CHAIN = 3, PAGE_BYTES = 4096, SECTOR_BYTES = 512, TIMEOUT_MS = 60000 };
enum { MEMORY_FD = 1, KICK_FD, CALL_FD, DESCRIPTORS, AVAILABLE, USED, BUFFERS, DISK_BYTES, DEPTH, SECONDS, WORDS };

struct request {
    _Alignas(PAGE_BYTES) uint64_t data[PAGE_BYTES / sizeof(uint64_t)];
    struct virtio_blk_outhdr header;
    uint8_t status;
};

struct driver {
    struct vring ring;
    struct request *requests;
    int kick_fd, call_fd;
    uint16_t offered, announced, reaped;
    uint64_t pages;
    unsigned short seed[3];
};

static _Atomic uint16_t *shared(void *word)
{
    return word;
}

static void offer(struct driver *driver, unsigned number)
{
    struct request *request = &driver->requests[number];
    request->header.sector = (uint64_t)nrand48(driver->seed) % driver->pages * (PAGE_BYTES / SECTOR_BYTES);
    request->status = UINT8_MAX;
    driver->ring.avail->ring[driver->offered++ % RING_SIZE] = (uint16_t)(number * CHAIN);
}

static void announce(struct driver *driver)
{
    *shared(&driver->ring.avail->idx) = driver->offered;
    if (vring_need_event(*shared(&driver->ring.used->ring[RING_SIZE]), driver->offered, driver->announced))
        eventfd_write(driver->kick_fd, 1);
    driver->announced = driver->offered;
}

/* Returns the used index once it has moved. */
static uint16_t await_answers(struct driver *driver)
{
    while (*shared(&driver->ring.used->idx) == driver->reaped) {
        *shared(&driver->ring.avail->ring[RING_SIZE]) = driver->reaped;
        if (*shared(&driver->ring.used->idx) != driver->reaped)
            break;
        if (poll(&(struct pollfd){.fd = driver->call_fd, .events = POLLIN}, 1, TIMEOUT_MS) != 1)
            errx(1, "the back end does not answer");
        eventfd_read(driver->call_fd, &(eventfd_t){0});
    }
    return *shared(&driver->ring.used->idx);
}

static unsigned reap(struct driver *driver, unsigned depth)
{
    unsigned number = driver->ring.used->ring[driver->reaped++ % RING_SIZE].id / CHAIN;
    if (number >= depth)
        errx(1, "the back end answered a request that was never made");
    const struct request *request = &driver->requests[number];
    if (request->status != VIRTIO_BLK_S_OK || request->data[0] != request->header.sector * SECTOR_BYTES)
        errx(1, "a read of sector %llu failed, or brought the wrong data", request->header.sector);
    return number;
}

static void describe(struct driver *driver, unsigned number, uint64_t buffers)
{
    uint16_t head = (uint16_t)(number * CHAIN);
    uint64_t start = buffers + number * sizeof(struct request);
    struct vring_desc *chain = &driver->ring.desc[head];
    chain[0] = (struct vring_desc){start + offsetof(struct request, header), sizeof(struct virtio_blk_outhdr),
                                   VRING_DESC_F_NEXT, head + 1};
    chain[1] = (struct vring_desc){start, PAGE_BYTES, VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, head + 2};
    chain[2] = (struct vring_desc){start + offsetof(struct request, status), 1, VRING_DESC_F_WRITE, 0};
}

static double drive(struct driver *driver, unsigned depth, double seconds)
{
    double start = now_seconds(), elapsed = 0;
    uint64_t ended = 0;
    while (driver->reaped != driver->offered) {
        announce(driver);
        for (uint16_t used = await_answers(driver); driver->reaped != used; ended++) {
            unsigned number = reap(driver, depth);
            if (elapsed < seconds)
                offer(driver, number);
        }
        elapsed = now_seconds() - start;
    }
    return (double)ended / elapsed;
}

int main(int count, char **words)
{
    if (count != WORDS)
        errx(2, "this is run by bench/groups/vhost_speed.py");
    uint64_t given[SECONDS];
    for (int i = MEMORY_FD; i < SECONDS; i++)
        given[i] = strtoull(words[i], NULL, 10);
    if (given[DEPTH] == 0 || given[DEPTH] > RING_SIZE / CHAIN || given[DISK_BYTES] < PAGE_BYTES)
        errx(2, "the depth is from 1 to %d, and the disk has at least a page", RING_SIZE / CHAIN);
    struct stat file;
    if (fstat((int)given[MEMORY_FD], &file) < 0)
        err(1, "cannot examine the guest's memory");
    char *memory = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, (int)given[MEMORY_FD], 0);
    if (memory == MAP_FAILED)
        err(1, "cannot map the guest's memory");

    struct driver driver = {
        .ring = {RING_SIZE, (void *)(memory + given[DESCRIPTORS]), (void *)(memory + given[AVAILABLE]),
                 (void *)(memory + given[USED])},
        .requests = (void *)(memory + given[BUFFERS]),
        .kick_fd = (int)given[KICK_FD],
        .call_fd = (int)given[CALL_FD],
        .pages = given[DISK_BYTES] / PAGE_BYTES,
    };
    for (unsigned number = 0; number < given[DEPTH]; number++) {
        describe(&driver, number, given[BUFFERS]);
        offer(&driver, number);
    }
    printf("%.0f\n", drive(&driver, (unsigned)given[DEPTH], strtod(words[SECONDS], NULL)));
    return 0;
}

#include "load.h"

#include <stdlib.h>

/* What a request costs its client even when it hits. */
#define REQUEST_NS (5 * MICROSECOND_NS)
#define COPY_BYTES_PER_NS 8

static struct world *world_of(const struct load *load)
{
    return &load->disk->bed->world;
}

static void finish(struct disk_request *request)
{
    struct load *load = CONTAINER_OF(request, struct load, request);
    struct world *world = world_of(load);
    REQUIRE(world, !request->error, "a request failed with %d", request->error);
    if (load->commits && request->op != DISK_FLUSH) {
        *request = (struct disk_request){.op = DISK_FLUSH, .done = finish};
        if (!disk_submit(load->disk->disk, request))
            return;
    }
    if (load->wait_count < LOAD_MAX_WAITS)
        load->waits_us[load->wait_count++] = (uint32_t)((world->now_ns - load->sent_ns) / MICROSECOND_NS);
    load->done_bytes += load->request_bytes;
    if (load->flush_period && load->done_bytes / load->request_bytes % load->flush_period == 0)
        REQUIRE(world, disk_submit(load->disk->disk, &(struct disk_request){.op = DISK_FLUSH}), "a flush had to wait");
    bool copies = load->op == DISK_READ || load->op == DISK_WRITE;
    world_schedule(world, &load->next,
                   world->now_ns + REQUEST_NS + (copies ? load->request_bytes / COPY_BYTES_PER_NS : 0) +
                       load->pause_ns);
}

static void send_next(struct event *event)
{
    struct load *load = CONTAINER_OF(event, struct load, next);
    load->is_over = load->total_bytes && load->done_bytes >= load->total_bytes;
    if (load->is_over)
        return;
    uint64_t offset = load->done_bytes;
    if (load->random_bytes)
        offset = round_down(random_below(world_of(load), load->random_bytes), load->request_bytes);
    load->request = (struct disk_request){load->op,
                                          load->flags,
                                          .offset = load->start + offset,
                                          .length = load->request_bytes,
                                          .segments = &load->disk->bed->buffer,
                                          .done = finish};
    load->sent_ns = world_of(load)->now_ns;
    if (disk_submit(load->disk->disk, &load->request))
        finish(&load->request);
}

void load_start(struct load *load)
{
    load->waits_us = allocate(LOAD_MAX_WAITS * sizeof *load->waits_us);
    load->next.run = send_next;
    load_begin_window(load);
    world_schedule(world_of(load), &load->next, 0);
}

void load_stop(struct load *load)
{
    load->total_bytes = 1;
    while (!load->is_over)
        testbed_step(load->disk->bed);
    free(load->waits_us);
}

void load_begin_window(struct load *load)
{
    load->window_began_ns = world_of(load)->now_ns;
    load->window_began_bytes = load->done_bytes;
    load->wait_count = 0;
}

double load_bytes_per_second(const struct load *load)
{
    return (double)(load->done_bytes - load->window_began_bytes) * SECOND_NS /
           (double)(world_of(load)->now_ns - load->window_began_ns);
}

static int compare_waits(const void *one, const void *other)
{
    uint32_t left = *(const uint32_t *)one, right = *(const uint32_t *)other;
    return (left > right) - (left < right);
}

uint64_t load_wait_ns(struct load *load, double quantile)
{
    REQUIRE(world_of(load), load->wait_count, "no request has ended");
    qsort(load->waits_us, load->wait_count, sizeof *load->waits_us, compare_waits);
    return load->waits_us[(size_t)(quantile * (load->wait_count - 1))] * MICROSECOND_NS;
}

/* Maps the files that a client shares, and translates the guest's addresses into them. */
#include "export/vhost/memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int vhost_mapping_open(struct vhost_mapping *mapping, int fd, uint64_t offset, uint64_t size, struct failure *failure)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        return fail(failure, errno, "cannot examine its memory: %s", strerror(errno));
    uint64_t file_bytes = S_ISREG(file.st_mode) ? (uint64_t)file.st_size : SIZE_MAX / 2;
    if (size == 0 || offset > file_bytes || size > file_bytes - offset)
        return fail(failure, EINVAL, "it shared a region that is empty or runs past the end of its file");

    /* On hugetlbfs the block size is the page size, and only whole pages can be mapped or replaced. */
    uint64_t page = MAX((uint64_t)file.st_blksize, (uint64_t)getpagesize());
    uint64_t start = round_down(offset, page);
    size_t mapped_bytes = round_up(offset + size, page) - start;
    char *pages = mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, (off_t)start);
    if (pages == MAP_FAILED)
        return fail(failure, errno, "cannot map its memory: %s", strerror(errno));
    (void)madvise(pages, mapped_bytes, MADV_DONTDUMP);
    mapping->bytes = pages + (offset - start);
    mapping->page_bytes = page;
    mapping->pages = pages;
    mapping->mapped_bytes = mapped_bytes;
    return 0;
}

void vhost_mapping_close(struct vhost_mapping *mapping)
{
    size_t mapped_bytes = atomic_exchange(&mapping->mapped_bytes, 0);
    if (mapped_bytes)
        munmap(mapping->pages, mapped_bytes);
    mapping->bytes = NULL;
}

static bool replace_with_zeroes(char *start, size_t length)
{
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(start, length, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
}

bool vhost_mapping_absorb_fault(struct vhost_mapping *mapping, const void *address, atomic_bool *lost)
{
    size_t mapped_bytes = mapping->mapped_bytes;
    char *pages = mapping->pages;
    size_t within = (uintptr_t)address - (uintptr_t)pages;
    if (within >= mapped_bytes)
        return false;
    *lost = true; /* first, so that whoever reads the zeroes also finds this */
    /*
     * Replace only this page, since writes in flight still need the others. The whole mapping is replaced only if the
     * kernel refuses to split it any further.
     */
    return replace_with_zeroes(pages + round_down(within, mapping->page_bytes), mapping->page_bytes) ||
           replace_with_zeroes(pages, mapped_bytes);
}

int vhost_memory_add(struct vhost_memory *memory, const struct vhost_region_description *description, int fd,
                     struct failure *failure)
{
    if (description->size > UINT64_MAX - MAX(description->guest_address, description->front_end_address))
        return fail(failure, EINVAL, "it shared a region that runs past the last address");
    unsigned slot = 0;
    while (slot < VHOST_MAX_REGIONS && memory->regions[slot].is.size)
        slot++;
    if (slot == VHOST_MAX_REGIONS)
        return fail(failure, ENOSPC, "it shared more than %d regions of memory", VHOST_MAX_REGIONS);
    struct vhost_region *region = &memory->regions[slot];
    int error = vhost_mapping_open(&region->mapping, fd, description->file_offset, description->size, failure);
    if (error)
        return error;
    region->is = *description;
    memory->slots_used = MAX(memory->slots_used, slot + 1);
    return 0;
}

static void free_slot(struct vhost_region *region)
{
    vhost_mapping_close(&region->mapping);
    region->is.size = 0;
}

int vhost_memory_remove(struct vhost_memory *memory, const struct vhost_region_description *description,
                        struct failure *failure)
{
    for (struct vhost_region *region = memory->regions; region < memory->regions + memory->slots_used; region++) {
        if (region->is.size && region->is.size == description->size &&
            region->is.guest_address == description->guest_address &&
            region->is.front_end_address == description->front_end_address) {
            free_slot(region);
            return 0;
        }
    }
    return fail(failure, ENOENT, "it withdrew a region that it had not shared");
}

void vhost_memory_clear(struct vhost_memory *memory)
{
    while (memory->slots_used)
        free_slot(&memory->regions[--memory->slots_used]);
}

void *vhost_memory_find(const struct vhost_memory *memory, uint64_t guest_address, uint64_t *length)
{
    for (unsigned slot = 0; slot < memory->slots_used; slot++) {
        const struct vhost_region *region = &memory->regions[slot];
        uint64_t within = guest_address - region->is.guest_address;
        if (within < region->is.size) {
            *length = MIN(*length, region->is.size - within);
            return region->mapping.bytes + within;
        }
    }
    return NULL;
}

bool vhost_memory_read(const struct vhost_memory *memory, uint64_t guest_address, void *to, size_t length)
{
    for (uint64_t done = 0, part; done < length; done += part) {
        part = length - done;
        const void *from = vhost_memory_find(memory, guest_address + done, &part);
        if (!from)
            return false;
        memcpy((char *)to + done, from, part);
    }
    return true;
}

void *vhost_memory_find_ring(const struct vhost_memory *memory, uint64_t front_end_address, size_t length,
                             size_t alignment)
{
    for (unsigned slot = 0; slot < memory->slots_used; slot++) {
        const struct vhost_region *region = &memory->regions[slot];
        uint64_t within = front_end_address - region->is.front_end_address;
        if (within < region->is.size && length <= region->is.size - within) {
            char *bytes = region->mapping.bytes + within;
            return (uintptr_t)bytes % alignment ? NULL : bytes;
        }
    }
    return NULL;
}

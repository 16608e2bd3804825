/* The rules that involve more than one option, or the machine. */
#include "base/macros.h"
#include "base/memory_limit.h"
#include "base/units.h"
#include "engine/settings.h"

#include <errno.h>
#include <netinet/in.h>

#define PAGE_BYTES (4 * KIB)

/* Room beside the budget for the program, its stacks and its clients' buffers. */
#define PROCESS_BYTES (48 * MIB)

/* Descriptors, the index and the kernel's page tables take under one part in this many of the data. */
enum { DATA_PER_BOOKKEEPING = 40 };

static int check_disk(const struct disk_settings *disk, struct failure *failure)
{
    if (disk->store_count == 0 && disk->size_bytes == 0)
        return fail(failure, EINVAL, "nothing to serve; name a file or device, or give --size for a memory disk");
    if (disk->store_count > 1)
        return fail(failure, EINVAL, "a disk has one store, but both %s and %s were given", disk->stores[0],
                    disk->stores[1]);
    if (disk->store_count == 0 && disk->durability != DURABILITY_SAFE)
        return fail(failure, EINVAL, "--durability %s needs a store, as nothing on a memory disk is durable; name one",
                    durability_name(disk->durability));
    return 0;
}

static bool is_loopback(const struct addrinfo *address)
{
    const void *socket_address = address->ai_addr;
    if (address->ai_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)socket_address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return address->ai_family == AF_INET6 &&
           IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)socket_address)->sin6_addr);
}

static int check_listen(const struct settings *settings, struct failure *failure)
{
    for (const struct addrinfo *address = settings->listen_addresses; address; address = address->ai_next)
        if (!settings->insecure && !is_loopback(address))
            return fail(failure, EINVAL,
                        "--listen: anyone who can reach %s could use the disk; listen on 127.0.0.1, or add --insecure",
                        settings->listen_text);
    return 0;
}

/* What the disks could ever hold, if all are memory disks; otherwise 0. */
static uint64_t memory_disk_bytes(const struct settings *settings)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < settings->disk_count; i++) {
        if (settings->disks[i].store_count > 0)
            return 0;
        uint64_t bytes = MAX(round_up(settings->disks[i].size_bytes, PAGE_BYTES), DISK_MIN_MEMORY_BYTES);
        total = MIN(total + bytes, DISK_MAX_MEMORY_BYTES);
    }
    return total;
}

static uint64_t largest_budget(uint64_t limit_bytes)
{
    uint64_t spare_bytes = limit_bytes - MIN(limit_bytes, PROCESS_BYTES);
    return MIN(round_down(spare_bytes / (DATA_PER_BOOKKEEPING + 1) * DATA_PER_BOOKKEEPING, MIB), DISK_MAX_MEMORY_BYTES);
}

static int choose_budget(struct settings *settings, struct failure *failure)
{
    struct memory_limit limit = memory_limit_find();
    uint64_t least = settings->disk_count * DISK_MIN_MEMORY_BYTES;
    uint64_t most = largest_budget(limit.bytes);
    if (most < least)
        return fail(failure, ENOMEM, "%s is %s, and a server needs more than %s; raise it", limit.source,
                    units_format_size(limit.bytes).text, units_format_size(PROCESS_BYTES + MIB).text);

    uint64_t useful = memory_disk_bytes(settings);
    uint64_t budget = settings->memory_bytes;
    if (budget == 0)
        budget = clamp(limit.bytes / (useful ? 2 : 4), least, most);
    if (useful)
        budget = MIN(budget, useful);
    if (budget < least)
        return fail(failure, EINVAL, "--memory: %s is too small for %u disks; give at least %s",
                    units_format_size(budget).text, settings->disk_count, units_format_size(least).text);
    if (budget > most)
        return fail(failure, ENOMEM, "--memory: %s and the server itself do not fit in %s of %s; give at most %juM",
                    units_format_size(budget).text, limit.source, units_format_size(limit.bytes).text,
                    (uintmax_t)(most / MIB));
    settings->memory_bytes = round_down(budget, PAGE_BYTES);
    return 0;
}

int settings_finish(struct settings *settings, struct failure *failure)
{
    int error = check_listen(settings, failure);
    for (unsigned i = 0; i < settings->disk_count && !error; i++)
        error = check_disk(&settings->disks[i], failure);
    return error ? error : choose_budget(settings, failure);
}

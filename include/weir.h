/*
 * libweir: a Weir disk inside your process (weir_open), or a client of one that is running (weir_connect).
 *
 *     cc program.c $(pkg-config --cflags --libs weir)
 *
 * A failure is a negative errno value; errno itself means nothing after a call. The library never prints, exits or
 * installs a signal handler, and causes no SIGPIPE. Signals do not interrupt a call, and no call is a cancellation
 * point.
 *
 * A handle is safe to share between threads, until weir_close. It belongs to the process that made it: in the child of
 * a fork every call on it returns -EBADF.
 *
 * A read returns the latest acknowledged write, whichever client or frontend made it. Reads and writes are atomic for
 * each aligned 4 KiB page, not for the whole request. Any offset, length and buffer alignment will do.
 */
#ifndef WEIR_H
#define WEIR_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct weir_disk;

/* Room for any message of weir_open. */
#define WEIR_MESSAGE_BYTES 1024

/*
 * Runs a disk inside this process. `arguments` are those of `weir serve`, and end with NULL:
 *
 *     const char *arguments[] = {"disk.img", "--memory", "1G", NULL};
 *
 * Only the caller can reach the disk, so options that ask for a frontend, such as --socket, are refused. A cached
 * read or write runs on the calling thread; the library's own threads do the rest, with every signal blocked.
 *
 * After a failure `message`, unless it is NULL, holds one line that names the cause and the way out. -EINVAL is a
 * mistake in the arguments, and -EBUSY a store that somebody else has.
 */
int weir_open(const char *const *arguments, struct weir_disk **disk, char *message, size_t message_bytes);

/* How a client reaches the disk's memory. Give one of these to weir_connect. */
#define WEIR_MAP_DIRECT 0U    /* all of it, mapped once: a cached read makes no system call */
#define WEIR_MAP_WINDOW 1U    /* a few small mappings, least recently used, that the copy faults in */
#define WEIR_MAP_EPHEMERAL 2U /* one window for each reading thread, mapped in advance of each copy */
#define WEIR_MAP_NONE 3U      /* not at all: every read goes to the server */

/*
 * Connects to the running disk of this name, as `weir list` shows it. Cached reads are copied straight from the disk's
 * memory; all else goes to the server. A client that cannot read the server's memory layout gets WEIR_MAP_NONE,
 * and one that lacks the address space for WEIR_MAP_DIRECT gets WEIR_MAP_WINDOW.
 *
 * Calls wait while the server's worker restarts, and return -ESHUTDOWN for good once the disk has stopped.
 *
 * -ENOENT: no such disk is running. -EPERM: the run folder is not private to this user. -ENOMEM: no memory or address
 * space. -EUSERS: the disk has too many clients. -EPROTO: the server speaks another protocol.
 */
int weir_connect(const char *name, unsigned flags, struct weir_disk **disk);

/*
 * Frees the handle, whatever it returns; NULL is allowed. No other call on it may be running.
 *
 * A disk from weir_open is first made durable, and a failure means that writes were lost; to be able to try again, call
 * weir_sync beforehand. A client only disconnects: the server keeps its writes.
 */
int weir_close(struct weir_disk *disk);

/* Returns `length`, or less only where the disk ends. After a failure the buffer may hold anything. */
ssize_t weir_pread(struct weir_disk *disk, void *buffer, size_t length, uint64_t offset);

/*
 * Returns `length`. A range that passes the end of the disk is refused whole, with -ENOSPC; that is also the answer of
 * a memory disk that has used up its --memory. A write that fails otherwise may have changed any part of its range.
 */
ssize_t weir_pwrite(struct weir_disk *disk, const void *buffer, size_t length, uint64_t offset);

/* Makes the range read as zeroes, and frees its memory. -EINVAL if it passes the end of the disk. */
int weir_zero(struct weir_disk *disk, uint64_t length, uint64_t offset);

/* As weir_zero, except that a store which cannot zero cheaply may later show other bytes there. */
int weir_trim(struct weir_disk *disk, uint64_t length, uint64_t offset);

/* Like fsync: what the disk's --durability promises, for every write that was acknowledged before the call. */
int weir_flush(struct weir_disk *disk);

/* Like `weir sync`: returns when those writes are durable, whatever the mode. */
int weir_sync(struct weir_disk *disk);

/* In bytes. It never changes: if the disk grows, only handles that are opened later have the new size. */
int64_t weir_size(const struct weir_disk *disk);

/* Later versions add fields only at the end. */
struct weir_stats {
    uint64_t size_bytes;
    uint64_t memory_bytes;    /* the most data that the disk may hold in memory */
    uint64_t resident_bytes;  /* what it holds now */
    uint64_t dirty_bytes;     /* data that is not yet durable */
    uint64_t in_flight_bytes; /* on their way to a store */
    uint64_t oldest_dirty_ns; /* an age */
    /* By all clients, since the disk or its worker started. Direct reads are counted a little late. */
    uint64_t hit_bytes, miss_bytes, written_bytes;
    uint64_t mapped_read_bytes; /* what this handle, if it is a client, has read without the server */
    uint32_t mapping;           /* the WEIR_MAP_ value in effect */
    uint32_t read_only;
};

/* Pass sizeof *stats. Fields that this version of the library does not know are set to 0. */
int weir_get_stats(struct weir_disk *disk, struct weir_stats *stats, size_t stats_bytes);

/* What a failure of any call above means. The text is constant. */
const char *weir_strerror(int error);

#ifdef __cplusplus
}
#endif

#endif

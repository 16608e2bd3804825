libweir(3)

# NAME

libweir - read and write a Weir disk with no block device in between

# SYNOPSIS

```
#include <weir.h>

int weir_open(const char *const *arguments, struct weir_disk **disk,
              char *message, size_t message_bytes);
int weir_connect(const char *name, unsigned flags,
                 struct weir_disk **disk);
int weir_close(struct weir_disk *disk);

ssize_t weir_pread(struct weir_disk *disk, void *buffer,
                   size_t length, uint64_t offset);
ssize_t weir_pwrite(struct weir_disk *disk, const void *buffer,
                    size_t length, uint64_t offset);
int weir_zero(struct weir_disk *disk, uint64_t length, uint64_t offset);
int weir_trim(struct weir_disk *disk, uint64_t length, uint64_t offset);
int weir_flush(struct weir_disk *disk);
int weir_sync(struct weir_disk *disk);

int64_t weir_size(const struct weir_disk *disk);
int weir_get_stats(struct weir_disk *disk, struct weir_stats *stats,
                   size_t stats_bytes);
const char *weir_strerror(int error);
```

Compile and link with *pkg-config --cflags --libs weir*.

# DESCRIPTION

*weir_open* runs a disk inside this process. The _arguments_ are those of *weir
serve*, without those of a server such as *--socket*, and end with NULL. After a
failure _message_, unless it is NULL, holds one line that says why.

*weir_connect* connects to a running disk. Cached reads are copied straight from
its memory, and all else goes to the server. The _flags_ say how that memory is
mapped:

*WEIR_MAP_DIRECT* (0)
	All of it, once. A cached read makes no system call.

*WEIR_MAP_WINDOW*
	A few small mappings, which the copy faults in.

*WEIR_MAP_EPHEMERAL*
	One window for each reading thread, mapped before each copy.

*WEIR_MAP_NONE*
	Not at all: every read goes to the server.

*weir_close* frees the handle, whatever it returns. It first makes a disk from
*weir_open* durable, and a failure then means that writes were lost.

*weir_pread* and *weir_pwrite* take any offset, length and alignment, and are
atomic for each aligned 4 KiB page. They return _length_; a read returns less
only where the disk ends.

*weir_zero* makes a range read as zeroes, and frees its memory. *weir_trim* does
the same, but a store that cannot zero cheaply may later show other bytes there.

*weir_flush* does what the disk's durability promises. *weir_sync* returns when
earlier writes are durable, whatever the mode.

*weir_size* returns the size in bytes. *weir_get_stats* fills in the structure
that weir.h describes; pass its size. *weir_strerror* explains any failure.

A handle is safe to share between threads, but does not survive *fork*(2). The
library never prints, exits or installs a signal handler.

# ERRORS

A failure is a negative errno value.

*-EINVAL*
	A mistake in the arguments.

*-EBUSY*
	Somebody else has the store.

*-ENOENT*
	No disk of that name is running.

*-ENOSPC*
	A write passes the end of the disk, or a memory disk has used up its budget.

*-ESHUTDOWN*
	The disk has stopped. Close the handle.

*-EUSERS*
	The disk has too many clients.

*-EBADF*
	The handle belongs to the parent of a fork.

# SEE ALSO

*weir*(1)

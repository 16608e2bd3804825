/* All I/O to the SSD of a running cache: it writes full buffers, reads hits, and does without an SSD that fails. */
#pragma once

#include "store/read_cache/index.h"

/* The SSD is read into buffers of the cache's own, so that a read which it does not answer can be left behind. */
enum { SSD_TRANSFERS = 128, SSD_TRANSFER_PAGES = 16 };
#define SSD_TRANSFERS_BYTES (CACHE_PAGE_BYTES * SSD_TRANSFER_PAGES * SSD_TRANSFERS)

TAILQ_HEAD(hits, hit);

/* A read whose pages are all in the index. */
struct hit {
    /* The caller sets these and zeroes the rest. */
    const struct store_io *io;
    uint64_t first_key, end_key;
    /* It is never called from inside ssd_read. If the hit was not served, the read's memory holds anything. */
    void (*done)(struct hit *hit, bool is_served);

    uint64_t next_key; /* the first that has not been asked for */
    uint64_t due_ns;
    unsigned transfer_count;
    bool is_served;
    struct hits *queue; /* the one that it is in, or NULL */
    TAILQ_ENTRY(hit) link;
};

/* Any thread may read these. */
struct ssd_counts {
    _Atomic uint64_t read_bytes, written_bytes, errors;
    atomic_int error;
};

struct ssd;

/* Returns NULL if memory is short. It takes over the config's SSD only if it succeeds. */
struct ssd *ssd_open(const struct read_cache_config *config, struct index *index);
void ssd_close(struct ssd *ssd);
void ssd_set_timeout(struct ssd *ssd, uint64_t timeout_ns);

const struct ssd_counts *ssd_counts(const struct ssd *ssd);

/* Returns false, and takes nothing, while the SSD is not being read. */
bool ssd_read(struct ssd *ssd, struct hit *hit);

/* Its `done` is not called after this. It takes a hit that has ended, or that is only zeroed, too. */
void ssd_abandon(struct ssd *ssd, struct hit *hit);

/* Writes the buffers that have become full. */
void ssd_write_buffers(struct ssd *ssd);

void ssd_poll(struct ssd *ssd);

/* These copy one page, which starts that many bytes into the operation's segments. */
void page_copy_from_io(char *page, const struct store_io *io, uint64_t skipped_bytes);
void page_copy_to_io(const struct store_io *io, uint64_t skipped_bytes, const char *page);

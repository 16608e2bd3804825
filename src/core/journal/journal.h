/*
 * The journal lets a deferred disk put a whole epoch into its stores or none of it. This module has the journal's
 * format and the recovery from it; write-back does the writing. docs/reference/formats.md describes the bytes.
 *
 *   block 0: header | block 1: state | from block 2: the segments of one epoch
 *
 * The header and the state each lie in one sector, so a power cut leaves them old or new. The state alternates between
 * a *commit*, which says that the segments are complete and must be replayed, and the *retirement*, which says that
 * there is nothing to replay and is always the same bytes. All numbers are little-endian.
 */
#pragma once

#include "base/base.h"
#include "core/arena/arena.h"
#include "store/store.h"

#define JOURNAL_BLOCK_BYTES UINT64_C(4096)
#define JOURNAL_STATE_AT JOURNAL_BLOCK_BYTES
#define JOURNAL_SEGMENTS_AT (2 * JOURNAL_BLOCK_BYTES)
#define JOURNAL_SEGMENT_MAX_BYTES ((JOURNAL_SEGMENT_MAX_PAGES + 1) * JOURNAL_BLOCK_BYTES)
#define JOURNAL_MIN_BYTES (256 * KIB)

enum {
    JOURNAL_VERSION = 1,
    JOURNAL_NAME_BYTES = 464,
    JOURNAL_SEGMENT_MAX_PAGES = 31,
    JOURNAL_SEGMENT_MAX_RANGES = 128,
    JOURNAL_MAX_WITNESSES = 8,
    SECTORS_PER_PAGE = FRAME_BYTES / SECTOR_BYTES,
};

struct journal_header {
    uint32_t version, member_count;
    uint64_t size_bytes, stripe_bytes;
    uint64_t identity;             /* a hash of the stores' whole name */
    char name[JOURNAL_NAME_BYTES]; /* the start of that name, for messages; terminated */
};

enum journal_header_status { HEADER_VALID, HEADER_FOREIGN, HEADER_NEWER, HEADER_DAMAGED };

void journal_encode_header(void *block, const struct journal_header *header);
enum journal_header_status journal_decode_header(const void *block, struct journal_header *header);
uint64_t journal_identity_of(const char *name);

/*
 * Names one attempt at writing one epoch. Every checksum covers it, so what another attempt left cannot pass as valid.
 */

struct journal_record_id {
    uint64_t run_id, epoch, attempt;
};

struct journal_commit {
    struct journal_record_id id;
    uint64_t end_bytes; /* where its segments end */
};

/* Encodes the commit, or the retirement if `commit` is NULL. */
void journal_encode_state(void *block, const struct journal_commit *commit);

enum journal_state {
    STATE_UNWRITTEN, /* all zeroes, as it is until the first disk has started on the journal */
    STATE_RETIRED,   /* also a tear between the retirement and a commit: the stores hold whole epochs then */
    STATE_COMMITTED,
    STATE_DAMAGED, /* no crash leaves these bytes, and they may have been a commit */
};

/* `commit` is meaningful only for STATE_COMMITTED. */
enum journal_state journal_decode_state(const void *block, struct journal_commit *commit);

enum segment_kind { SEGMENT_WITNESSES = 1, SEGMENT_RANGES, SEGMENT_PAGES };

struct journal_range {
    uint64_t first_page, end_page;
    enum range_kind kind;
    uint32_t spared_members; /* a bit for each store that has it already, and perhaps later writes over it */
};

struct journal_page {
    uint64_t page;
    uint8_t sectors; /* a bit for each sector that the journal holds */
};

/*
 * A *witness* records what one page of the store held before the epoch, and will hold after it, as a hash of each
 * sector. Recovery compares these with the store, to notice that another program has written to it since the crash.
 */
struct journal_witness {
    uint64_t page;
    uint32_t before[SECTORS_PER_PAGE], after[SECTORS_PER_PAGE];
};

/* A segment is one block of entries. In a SEGMENT_PAGES, a block of data follows for each entry. */
struct journal_segment {
    enum segment_kind kind;
    uint32_t count;
    union {
        struct journal_witness witnesses[JOURNAL_MAX_WITNESSES];
        struct journal_range ranges[JOURNAL_SEGMENT_MAX_RANGES];
        struct journal_page pages[JOURNAL_SEGMENT_MAX_PAGES];
    };
};

static inline uint64_t journal_segment_bytes(const struct journal_segment *segment)
{
    return (1 + (segment->kind == SEGMENT_PAGES ? segment->count : 0)) * JOURNAL_BLOCK_BYTES;
}

/* Encodes a segment that will go at this offset of the journal. Any data blocks are already in place in `bytes`. */
void journal_encode_segment(void *bytes, const struct journal_segment *segment, const struct journal_record_id *id,
                            uint64_t offset);

/* Returns false unless `bytes` starts with a whole, valid segment that stays inside a disk of disk_pages. */
bool journal_decode_segment(const void *bytes, uint64_t length, struct journal_segment *segment,
                            const struct journal_record_id *id, uint64_t offset, uint64_t disk_pages);

/* A witness's hashes of a page. The disk's last page may be short: the bytes after `length` are set to zero first. */
void journal_hash_page(char *page, uint64_t length, uint32_t hashes[SECTORS_PER_PAGE]);

/* Recovery runs before a disk is opened on a new arena. A worker that takes over an arena skips it. */

enum journal_contents { JOURNAL_IS_BLANK, JOURNAL_IS_RETIRED, JOURNAL_IS_COMMITTED };

struct recovery_config {
    struct store_waiter *waiter;
    struct store *journal;
    struct store *const *stores;
    unsigned store_count;
    uint64_t stripe_bytes;

    const char *identity; /* names the stores in a way that outlasts a reboot */
    bool may_have_moved;  /* something else shows that the journal is theirs, so it may know them by another name */
    bool force;           /* replay although the journal names other stores, or they have been written to since */
    bool read_only;       /* refuse, with -EROFS, if there is anything to replay */
    bool adopt;           /* leave the journal ready for a disk to write to; it may be blank */

    /* Optional: hears what the journal holds before anything is written, and may refuse it with a negative errno. */
    int (*approve)(const struct recovery_config *config, enum journal_contents contents, struct failure *failure);
    void *context;
};

struct recovery_report {
    bool replayed;
    uint64_t data_bytes, zeroed_bytes;
};

/*
 * Replays the committed epoch, if there is one, makes it durable and retires it. It is safe to interrupt and repeat.
 * Nothing is written until the whole epoch has been checked. The refusals are -EMEDIUMTYPE (not a journal, another
 * disk's, or a store that has shrunk), -EPROTO (a newer version), -EBADMSG (damage), -ESTALE (the stores have been
 * written to since, or may have been) and -ENOSPC (too small).
 */
int journal_recover(const struct recovery_config *config, struct recovery_report *report, struct failure *failure);

/* The size of a journal that never makes a disk with this much memory close an epoch early. */
uint64_t journal_ample_bytes(uint64_t memory_bytes);

/*
 * Tells whether a disk's stores may have changed since its read cache was saved.
 *
 * A clean stop leaves a note for each store, with a random *token* and with what the kernel knows of the store's
 * changes. The stores' stamp is made of the tokens, and is void once a note is gone or no longer fits its store. Every
 * start that may write takes the tokens away first, so a use by Weir is noticed on any kind of store.
 */
#include "runtime/note.h"
#include "runtime/read_caching.h"

#include <inttypes.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <xxhash.h>

#define NOTE_KIND "read-cache"

enum { NOTE_VERSION = 1, HEXADECIMAL = 16, DECIMAL = 10 };

/* The places of "sectors written" and "sectors discarded" in a block device's statistics, counted from 0. */
enum { STAT_WRITTEN = 6, STAT_DISCARDED = 13 };

/* The numbers of a note, in their order. */
enum field {
    FIELD_VERSION,
    FIELD_CACHE,    /* the checksum of the read cache's name */
    FIELD_TOKEN,    /* 0 while the store is in use */
    FIELD_STATE,    /* the checksum of the store's size, and of a file's inode and times */
    FIELD_BOOT,     /* the rest are for a block device: the checksum of the kernel's boot id, */
    FIELD_SEQUENCE, /* the number that the kernel gave its medium, */
    FIELD_SECTORS,  /* and the sectors that were written or discarded in this boot */
    FIELD_COUNT,
};

struct stamp_note {
    uint64_t fields[FIELD_COUNT];
};

struct line {
    char text[512];
};

static uint64_t checksum_of_text(const char *text)
{
    return XXH3_64bits(text, strlen(text));
}

/* The line is empty if the file cannot be read. */
static struct line first_line_of(const char *path)
{
    struct line line = {""};
    FILE *file = fopen(path, "re");
    if (file && !fgets(line.text, sizeof line.text, file))
        line.text[0] = '\0';
    if (file)
        (void)fclose(file);
    return line;
}

static void observe_device(struct stamp_note *note, int fd, dev_t device)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/sys/dev/block/%u:%u/stat", major(device), minor(device));
    struct line statistics = first_line_of(path);
    char *rest = statistics.text;
    for (int place = 0; place <= STAT_DISCARDED; place++) {
        uint64_t count = strtoull(rest, &rest, DECIMAL);
        if (place == STAT_WRITTEN || place == STAT_DISCARDED)
            note->fields[FIELD_SECTORS] += count;
    }
    note->fields[FIELD_BOOT] = checksum_of_text(first_line_of("/proc/sys/kernel/random/boot_id").text);
    (void)ioctl(fd, BLKGETDISKSEQ, &note->fields[FIELD_SEQUENCE]);
}

/* The note that describes the store as it is now. */
static struct stamp_note observe(const struct disk_settings *settings, const struct source *store, uint64_t token)
{
    struct stamp_note note = {{NOTE_VERSION, checksum_of_text(settings->read_cache), token, store->size_bytes}};
    struct stat status;
    if (fstat(store->fd, &status) < 0) {
        note.fields[FIELD_TOKEN] = 0;
    } else if (S_ISBLK(status.st_mode)) {
        observe_device(&note, store->fd, status.st_rdev);
    } else if (S_ISREG(status.st_mode) && !source_is_rbd(store->options.text)) {
        const uint64_t state[] = {(uint64_t)status.st_size, status.st_ino, clock_ns_of(status.st_mtim),
                                  clock_ns_of(status.st_ctim)};
        note.fields[FIELD_STATE] = XXH3_64bits(state, sizeof state);
    }
    return note;
}

/* A note that is missing or of another version is all zeroes. */
static struct stamp_note read_stamp_note(const struct source *store)
{
    struct stamp_note note = {0};
    struct journal_name path, line;
    if (note_find(store, NOTE_KIND, &path, &line) != 1)
        return note;
    char *rest = line.text;
    for (enum field field = 0; field < FIELD_COUNT; field++)
        note.fields[field] = strtoull(rest, &rest, HEXADECIMAL);
    return note.fields[FIELD_VERSION] == NOTE_VERSION ? note : (struct stamp_note){0};
}

/* A note that cannot be written only makes the next start cold. */
static void write_stamp_note(const struct source *store, struct stamp_note note)
{
    struct line line;
    size_t length = 0;
    for (enum field field = 0; field < FIELD_COUNT; field++)
        length += (size_t)snprintf(line.text + length, sizeof line.text - length, "%s%" PRIx64, field ? " " : "",
                                   note.fields[field]);
    (void)note_write(note_path(journal_identity_of_source(store), NOTE_KIND), line.text);
}

/* The store's token, or 0 if it has none or has changed since it got it. */
static uint64_t find_token(const struct disk_settings *settings, const struct source *store)
{
    const struct stamp_note noted = read_stamp_note(store), observed = observe(settings, store, 1);
    const uint64_t *then = noted.fields, *now = observed.fields;
    bool is_unwritten = now[FIELD_BOOT] == then[FIELD_BOOT]
                            ? now[FIELD_SEQUENCE] == then[FIELD_SEQUENCE] && now[FIELD_SECTORS] == then[FIELD_SECTORS]
                            : now[FIELD_SECTORS] == 0;
    return now[FIELD_TOKEN] && now[FIELD_STATE] == then[FIELD_STATE] && is_unwritten ? then[FIELD_TOKEN] : 0;
}

/* A stamp is the sum of these, so that the members of a stripe may be given in any order. */
static uint64_t part_of_stamp(uint64_t token)
{
    return XXH3_64bits(&token, sizeof token);
}

void stamps_find(struct store_stamps *stamps, const struct disk_settings *settings, const struct source *stores)
{
    *stamps = (struct store_stamps){0};
    bool have_all_tokens = true;
    for (const struct source *store = stores; store < stores + settings->store_count; store++) {
        uint64_t token = find_token(settings, store);
        have_all_tokens &= token != 0;
        stamps->found += part_of_stamp(token);
        stamps->knows_cache |= read_stamp_note(store).fields[FIELD_CACHE] == checksum_of_text(settings->read_cache);
    }
    if (!have_all_tokens)
        stamps->found = 0;
}

static int take_token_away(const struct source *store, struct failure *failure)
{
    struct journal_name path;
    if (note_find(store, NOTE_KIND, &path, &(struct journal_name){""}) != 1)
        return 0;
    int error = note_clear(store, NOTE_KIND, &path);
    if (error)
        return fail(failure, EIO,
                    "cannot remove %.400s, which says that a read cache is up to date with %s: %s; make that folder "
                    "writable",
                    path.text, store->options.text, strerror(-error));
    return 0;
}

/*
 * A store that is only read keeps its token, or gets one now. So servers may share it, each with a cache of its own,
 * and a writer that comes while they run still voids the stamp.
 */
int stamps_begin_run(struct store_stamps *stamps, const struct disk_settings *settings, const struct source *stores,
                     struct failure *failure)
{
    bool is_read_only = settings_policy(settings).store_is_read_only;
    arc4random_buf(&stamps->token, sizeof stamps->token);
    for (const struct source *store = stores; store < stores + settings->store_count; store++) {
        int error = is_read_only ? 0 : take_token_away(store, failure);
        if (error)
            return error;
        if (!settings->read_cache)
            continue;
        uint64_t token = (is_read_only ? find_token(settings, store) : 0) ?: stamps->token;
        stamps->next += part_of_stamp(token);
        write_stamp_note(store, observe(settings, store, is_read_only ? token : 0));
    }
    return 0;
}

void stamps_end_run(const struct store_stamps *stamps, const struct disk_settings *settings,
                    const struct source *stores)
{
    if (settings_policy(settings).store_is_read_only)
        return;
    for (const struct source *store = stores; store < stores + settings->store_count; store++)
        write_stamp_note(store, observe(settings, store, stamps->token));
    /* A file's times go by a coarse clock. Once that has ticked, the next write is sure to change them. */
    struct timespec tick;
    clock_getres(CLOCK_REALTIME_COARSE, &tick);
    nanosleep(&tick, NULL);
}

void stamps_forget(const struct source *store)
{
    (void)note_clear(store, NOTE_KIND, &(struct journal_name){""});
}

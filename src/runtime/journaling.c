/* Finds a disk's journal, checks that it belongs to the stores, replays it, and removes it when it is not needed. */
#include "runtime/private.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_SUFFIX ".weir-journal"

static bool needs_journal(const struct disk_settings *settings)
{
    return settings_policy(settings).orders_writes;
}

static bool is_file(const struct source *store)
{
    struct stat file;
    return source_path_of(store->options.text) && !fstat(store->fd, &file) && S_ISREG(file.st_mode);
}

/*
 * A path that cannot be looked up, or a link that leads nowhere, may still stand for a journal. It counts as existing,
 * so that the attempt to claim it reports what is wrong.
 */
static bool may_exist(const char *path)
{
    struct stat file;
    return !lstat(path, &file) || (errno != ENOENT && errno != ENAMETOOLONG);
}

int runtime_check_replaceable(const char *path, const struct source *old, struct failure *failure)
{
    if (old && journal_mark_find(old, 1, &(struct journal_name){""}))
        return fail(failure, EBUSY,
                    "it was not stopped cleanly; run \"weir recover\" on it first, or name another file");
    char journal[PATH_MAX + sizeof DEFAULT_SUFFIX];
    (void)snprintf(journal, sizeof journal, "%s" DEFAULT_SUFFIX, path);
    if (may_exist(journal))
        return fail(failure, EEXIST, "the journal %.600s would be taken for its own; remove that, or name another file",
                    journal);
    return 0;
}

/* Sets `text` to the journal to claim, or to NULL if there is none. */
static int choose(struct journaling *journaling, const char **text, struct failure *failure)
{
    const struct disk_settings *settings = journaling->settings;
    *text = settings->journal;
    if (*text)
        return 0;
    if (is_file(journaling->stores)) {
        if (asprintf(&journaling->default_path, "%s" DEFAULT_SUFFIX, source_path_of(journaling->stores->identity)) <
            0) {
            journaling->default_path = NULL;
            return fail_out_of_memory(failure);
        }
        journaling->is_default = true;
        if (needs_journal(settings) || may_exist(journaling->default_path))
            *text = journaling->default_path;
    } else if (needs_journal(settings)) {
        return fail(failure, EINVAL,
                    "--durability deferred needs a journal, and %s is not a file that one could lie "
                    "beside; add --journal STORE",
                    settings->stores[0]);
    }
    return 0;
}

/*
 * The journal that a mark names is only reported, and never opened. Otherwise whoever made an image could have Weir
 * open any path or call any host.
 */
static int refuse_marked(const struct journaling *journaling, struct failure *failure)
{
    struct journal_name name;
    const struct source *store = journal_mark_find(journaling->stores, journaling->settings->store_count, &name);
    int marked = store ? journal_mark_read(store, &name, failure) : 0;
    if (marked <= 0)
        return marked;
    return fail(failure, ENOMEDIUM,
                "cannot open %s without its journal, %.400s: it was not stopped cleanly; give that journal "
                "with --journal, or if it is lost, run \"weir recover --force\" and check the file system",
                store->options.text, name.text);
}

int journaling_claim(struct journaling *journaling, const struct disk_settings *settings, const struct source *stores,
                     uint64_t memory_bytes, struct failure *failure)
{
    *journaling = (struct journaling){.settings = settings, .stores = stores};
    const char *text;
    int error = choose(journaling, &text, failure);
    if (error)
        return error;
    if (!text) {
        journaling->is_recovered = settings->forces_recovery;
        return settings->forces_recovery ? 0 : refuse_marked(journaling, failure);
    }

    const struct source_options options = {
        .text = text,
        .disk_name = settings->name,
        .read_only = settings_policy(settings).store_is_read_only,
        .create_bytes = needs_journal(settings) ? journal_ample_bytes(memory_bytes) : 0,
    };
    error = source_claim(&journaling->source, &options, failure);
    journaling->is_held = !error;
    /* The journal holds the disk's data, which may be private, so only its owner may read it. */
    if (!error && journaling->source.created)
        (void)fchmod(journaling->source.fd, 0600);
    return error;
}

/* Whether the stores last used this journal. Their marks tell; without marks, a default journal is taken as theirs. */
static bool is_paired(const struct journaling *journaling)
{
    struct journal_name marked;
    if (!journal_mark_find(journaling->stores, journaling->settings->store_count, &marked))
        return journaling->is_default;
    size_t suffix_at = strlen(marked.text) - MIN(strlen(marked.text), strlen(DEFAULT_SUFFIX));
    return !strcmp(marked.text, journal_identity_of_source(&journaling->source)) ||
           (journaling->is_default && !strcmp(marked.text + suffix_at, DEFAULT_SUFFIX));
}

/* Refuses a journal that cannot be this disk's, for reasons that recovery does not know: a new store, or a mark. */
static int check_pairing(const struct recovery_config *config, enum journal_contents contents, struct failure *failure)
{
    const struct journaling *journaling = config->context;
    if (contents == JOURNAL_IS_COMMITTED && journaling->stores->created)
        return fail(failure, EMEDIUMTYPE,
                    "cannot create %s: the journal %s holds writes for an earlier disk of that "
                    "name; put that disk back, or remove the journal",
                    journaling->stores->options.text, journaling->source.options.text);
    /* An empty journal, even one that the disk once used, must not be taken for the one that a mark asks for. */
    if (contents == JOURNAL_IS_BLANK || (contents == JOURNAL_IS_RETIRED && !config->may_have_moved))
        return refuse_marked(journaling, failure);
    return 0;
}

int journaling_mark_stores(const struct journaling *journaling, struct failure *failure)
{
    int error = 0;
    for (unsigned member = 0; member < journaling->settings->store_count && !error; member++)
        error = journal_mark_set(&journaling->stores[member], journal_identity_of_source(&journaling->source), failure);
    return error;
}

static void clear_marks(const struct journaling *journaling)
{
    for (unsigned member = 0; member < journaling->settings->store_count; member++)
        (void)journal_mark_clear(&journaling->stores[member]);
}

int journaling_recover(struct journaling *journaling, struct recovery_config *config, struct failure *failure)
{
    const struct disk_settings *settings = journaling->settings;
    struct journal_name identity = journal_identity_of_stores(journaling->stores, settings->store_count);
    config->identity = identity.text;
    config->may_have_moved = is_paired(journaling);
    config->force = settings->forces_recovery;
    config->read_only = settings_policy(settings).store_is_read_only;
    config->adopt = needs_journal(settings);
    config->approve = config->force ? NULL : check_pairing;
    config->context = journaling;
    int error = journal_recover(config, &journaling->report, failure);
    config->identity = NULL;
    journaling->is_recovered = !error;
    if (error || !config->adopt)
        return error;
    /* Nothing needs the journal yet, but this is the time to hear that the stores cannot be marked. */
    error = journaling_mark_stores(journaling, failure);
    clear_marks(journaling);
    return error;
}

void journaling_release(struct journaling *journaling, bool may_hold_commit)
{
    bool is_unneeded =
        journaling->is_recovered && !may_hold_commit && !settings_policy(journaling->settings).store_is_read_only;
    if (is_unneeded)
        clear_marks(journaling);
    if (journaling->is_held && is_unneeded && journaling->is_default)
        source_remove(&journaling->source);
    if (journaling->is_held)
        source_release(&journaling->source, !journaling->is_recovered);
    free(journaling->default_path);
    *journaling = (struct journaling){.report = journaling->report};
}

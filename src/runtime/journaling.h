/* Finding, replaying, holding and clearing away a disk's journal. */
#pragma once

#include "config/config.h"
#include "core/journal/journal.h"
#include "runtime/journal_mark.h"

struct journaling {
    const struct disk_settings *settings;
    const struct source *stores;
    struct source source; /* claimed while `is_held` */
    bool is_held, is_default;
    bool is_recovered;
    char *default_path;
    struct recovery_report report;
};

static inline bool journaling_is_wanted(const struct disk_settings *settings)
{
    return settings->durability == DURABILITY_DEFERRED && settings->store_count && !settings->read_only;
}

/*
 * Claims the journal that the settings name or that lies beside the first store, creating it if the disk will write to
 * one. In any mode it refuses stores that are marked as needing another. Whatever it returns, call journaling_release.
 */
int journaling_claim(struct journaling *journaling, const struct disk_settings *settings, const struct source *stores,
                     uint64_t memory_bytes, struct failure *failure);

/* The caller has opened the stores and the journal into `config`. Afterwards only a deferred disk needs the journal. */
int journaling_recover(struct journaling *journaling, struct recovery_config *config, struct failure *failure);

/* No commit may be sent until this has succeeded. It blocks. */
int journaling_mark_stores(const struct journaling *journaling, struct failure *failure);

/* Unless it may hold a commit, the journal is no longer needed: the marks go, and so does a default journal's file. */
void journaling_release(struct journaling *journaling, bool may_hold_commit);

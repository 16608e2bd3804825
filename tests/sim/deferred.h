/* A disk with a journal: recovery with its own faults, and what a power cut may leave. */
#pragma once

#include "core/journal/journal.h"
#include "host.h"

extern const char *const cut_point_names[CUT_POINT_COUNT];

/* Where a power cut would find the open disk. */
enum cut_point deferred_cut_point(const struct host *host);

/* One uninterrupted journal_recover. `config` has the options; the stores and the waiter are filled in. */
int deferred_try_recovery(struct host *host, struct recovery_config config, struct recovery_report *report);

/* Recovers, through any failures and further cuts, until the journal is ready for a disk. No refusal is allowed. */
void deferred_recover(struct host *host);

/* Checks that the stores alone hold a state that `safe` could have left, with all acknowledged before since_ns. */
void deferred_check_image(struct host *host, uint64_t since_ns);

/* Whether the journal shows a commit, or would after a power cut. */
bool deferred_is_committed(const struct host *host);

/* After each poll, checks that the journal is as safe as the step needs. `has_sent_changes` is of the disk's stores. */
void deferred_check_journal(struct host *host, bool has_sent_changes);

/* The time from which the open disk admits that a power cut would lose writes. */
uint64_t deferred_safe_before_ns(struct host *host);

/* Checks that a disk that nothing hinders is not far behind. */
void deferred_check_lag(struct host *host);

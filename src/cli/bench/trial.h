/*
 * Measuring one subject. A child process does it, so that each subject starts with no mappings and no threads of an
 * earlier one, and so that an interrupt need not wait for a call that may never return.
 */
#pragma once

#include "cli/bench/phases.h"

enum trial_state { TRIAL_SKIPPED, TRIAL_FAILED, TRIAL_MEASURED };

struct trial {
    enum trial_state state;
    struct failure reason; /* unless it was measured */
    const char *method;    /* NULL if it was skipped */
    struct measurements measurements;
};

/*
 * The trial is zeroed, and in memory that children share. A signal that would end the process does so, once the
 * temporary disk is gone. It fails only if that disk is left behind.
 */
int trial_run(const struct plan *plan, size_t subject_index, struct trial *trial, struct failure *failure);

/* The pauses between workers that keep failing. */
#include "server/keeper/backoff.h"

#include "base/base.h"

#include <errno.h>
#include <string.h>
#include <sys/wait.h>

/* A worker that has served this long ends a run of failures. */
#define STEADY_NS (2 * SECOND_NS)

#define FIRST_PAUSE_NS (25 * MILLISECOND_NS)
#define LONGEST_PAUSE_NS (8 * SECOND_NS)

/* A worker that served until it was killed did not crash, so the next one will probably serve too. */
#define LONGEST_PAUSE_AFTER_KILL_NS (200 * MILLISECOND_NS)

enum { FAILURES_WITHOUT_PAUSE = 3 };

static void describe(struct failure *trouble, const struct outcome *start, int status)
{
    if (start->error)
        *trouble = start->failure;
    else if (status == STATUS_UNKNOWN)
        fail(trouble, EIO, "the worker died while a store kept it waiting");
    else if (WIFSIGNALED(status))
        fail(trouble, EIO, "the worker died (%s)", strsignal(WTERMSIG(status)));
    else
        fail(trouble, EIO, "the worker ended with status %d", WEXITSTATUS(status));
}

bool backoff_has_begun(const struct backoff *backoff)
{
    return backoff->count > FAILURES_WITHOUT_PAUSE;
}

uint64_t backoff_add_failure(struct backoff *backoff, const struct outcome *start, int status, uint64_t served_ns)
{
    describe(&backoff->trouble, start, status);
    backoff->count = served_ns >= STEADY_NS ? 1 : backoff->count + 1;
    if (!backoff_has_begun(backoff))
        return 0;
    bool killed = served_ns && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    unsigned doublings = MIN(backoff->count - FAILURES_WITHOUT_PAUSE - 1, 16);
    return MIN(FIRST_PAUSE_NS << doublings, killed ? LONGEST_PAUSE_AFTER_KILL_NS : LONGEST_PAUSE_NS);
}

#include "server/server.h"

#include "base/log.h"
#include "engine/spill.h"
#include "server/worker.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* No signal that arrives in ordinary use may end the process while it holds unwritten data. Returns a signalfd. */
static int take_signals(void)
{
    static const int ignored[] = {SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2, SIGALRM};
    for (size_t at = 0; at < sizeof ignored / sizeof *ignored; at++)
        (void)signal(ignored[at], SIG_IGN);

    sigset_t stopping;
    sigemptyset(&stopping);
    sigaddset(&stopping, SIGTERM);
    sigaddset(&stopping, SIGINT);
    sigaddset(&stopping, SIGQUIT);
    sigaddset(&stopping, SIGXCPU);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not under nohup */
        sigaddset(&stopping, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &stopping, NULL);
    return signalfd(-1, &stopping, SFD_NONBLOCK | SFD_CLOEXEC);
}

/* At the usual soft limit, NBD clients could take the descriptors that `weir stop` needs. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static void warn_of_spills(const struct holdings *holdings)
{
    for (unsigned i = 0; i < holdings->disk_count; i++) {
        const struct backing *backing = &holdings->disks[i].backing;
        struct failure warning;
        if (backing->spill_fd >= 0 && spill_is_doubtful(backing->settings, backing->spill_fd, &warning))
            log_line("%s", warning.text);
    }
}

int server_run(const struct settings *settings, struct failure *failure)
{
    raise_descriptor_limit();
    int signal_fd = take_signals();
    if (signal_fd < 0)
        return fail(failure, errno, "cannot watch for signals: %s", strerror(errno));

    struct holdings holdings;
    int error = holdings_take(&holdings, settings, failure);
    if (!error) {
        warn_of_spills(&holdings);
        struct ways ways;
        error = ways_take(&ways, &holdings, NULL, failure);
        if (!error)
            error = worker_run(&holdings, &ways, signal_fd, failure);
        ways_release(&ways);
        holdings_release(&holdings, error != 0);
    }
    close(signal_fd);
    return error;
}

#include "server/server.h"

#include "base/base.h"
#include "runtime/runtime.h"
#include "server/daemon/daemon.h"
#include "server/keeper/keeper.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

/*
 * No signal that arrives in ordinary use may end the process while it holds unwritten data. Returns a signalfd for
 * those in `watched`, which the caller blocks.
 */
static int take_signals(sigset_t *watched)
{
    static const int ignored[] = {SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2, SIGALRM};
    for (size_t at = 0; at < COUNT_OF(ignored); at++)
        (void)signal(ignored[at], SIG_IGN);

    (void)signal(SIGCHLD, SIG_DFL); /* if it is ignored, a child leaves no status */

    sigemptyset(watched);
    sigaddset(watched, SIGCHLD);
    sigaddset(watched, SIGTERM);
    sigaddset(watched, SIGINT);
    sigaddset(watched, SIGQUIT);
    sigaddset(watched, SIGXCPU);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not under nohup */
        sigaddset(watched, SIGHUP);
    return signalfd(-1, watched, SFD_NONBLOCK | SFD_CLOEXEC);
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

static void report_on_resources(const struct disk_table *disk_table)
{
    for (unsigned i = 0; i < disk_table->disk_count; i++) {
        const struct resources *resources = &disk_table->disks[i].resources;
        struct failure warning;
        if (resources->spill_fd >= 0 && spill_is_doubtful(resources->settings, resources->spill_fd, &warning))
            log_line("%s", warning.text);
        if (resources->journaling.report.replayed)
            log_line("%s was not stopped cleanly; replayed %s from its journal", resources->settings->stores[0],
                     units_format_size(resources->journaling.report.data_bytes).text);
    }
}

static int serve_disk_table(struct keeper_config *config, struct failure *failure)
{
    int error = deposits_open(config->deposits, failure);
    if (!error)
        error = frontends_take(config->disk_table, &config->ways, failure);
    if (!error)
        error = keeper_run(config, failure);
    frontends_release(config->ways);
    deposits_close(config->deposits);
    return error;
}

/* *report_fd is -1 in the foreground, and becomes -1 once a success has been reported. */
static int serve(const struct settings *settings, int *report_fd, struct failure *failure)
{
    raise_descriptor_limit();
    sigset_t watched;
    int signal_fd = take_signals(&watched);
    if (signal_fd < 0)
        return fail(failure, errno, "cannot watch for signals: %s", strerror(errno));

    struct disk_table disk_table;
    int error = disk_table_take(&disk_table, settings, failure);
    /* Only now: a store may hold a recovery up for ever, and until here a death loses nothing. */
    pthread_sigmask(SIG_BLOCK, &watched, NULL);
    if (!error) {
        struct deposits deposits;
        struct keeper_config config = {&disk_table, NULL, &deposits, signal_fd, *report_fd};
        report_on_resources(&disk_table);
        scopes_enter(&disk_table, *report_fd >= 0);
        struct run_path log = {""};
        if (*report_fd >= 0) {
            log = background_open_log(&disk_table);
            report_on_resources(&disk_table); /* the first went to whoever ran the command */
        }
        error = serve_disk_table(&config, failure);
        *report_fd = config.report_fd;
        background_close_log(&log);
        disk_table_release(&disk_table, error != 0);
    }
    close(signal_fd);
    return error;
}

int server_run(const struct settings *settings, struct failure *failure)
{
    return serve(settings, &(int){-1}, failure);
}

int server_start_in_background(const struct settings *settings, struct failure *failure)
{
    int report_fd;
    int error = background_fork(settings, &report_fd, failure);
    if (report_fd < 0)
        return error;
    struct verdict verdict = {0};
    verdict.error = serve(settings, &report_fd, &verdict.failure);
    if (verdict.error)
        (void)background_report(&report_fd, &verdict, NULL);
    exit(verdict.error ? EXIT_FAILURE : EXIT_SUCCESS); /* NOLINT(concurrency-mt-unsafe): a keeper has one thread */
}

/* The start and the end of a server: signals, adding each disk to the table, and handing the table to the keeper. */
#include "server/server.h"

#include "base/base.h"
#include "server/daemon/daemon.h"
#include "server/disk_table/disk_table.h"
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

static int add_disks(struct disk_table *table, struct failure *failure)
{
    const struct settings *settings = disk_table_settings(table);
    for (unsigned i = 0; i < settings->disk_count; i++) {
        int error = disk_table_add(table, &settings->disks[i], failure);
        if (error) {
            config_blame_disk(settings, &settings->disks[i], error, failure);
            return error;
        }
    }
    return 0;
}

static void report_on_resources(const struct disk_table *table)
{
    DISK_TABLE_FOREACH (entry, table) {
        struct failure warning;
        if (resources_spill_is_doubtful(disk_entry_resources(entry), &warning))
            log_warning(disk_entry_name(entry), "%s", warning.text);
        const char *cache_warning = resources_read_cache_warning(disk_entry_resources(entry));
        if (cache_warning)
            log_warning(disk_entry_name(entry), "%s", cache_warning);
        struct recovery_report recovery = resources_recovery_report(disk_entry_resources(entry));
        if (recovery.replayed)
            log_warning(disk_entry_name(entry), "%s was not stopped cleanly; replayed %s from its %s",
                        disk_entry_settings(entry)->stores[0], units_format_size(recovery.data_bytes).text,
                        resources_replayed_write_log(disk_entry_resources(entry)) ? "write log" : "journal");
    }
}

static void enter_scopes(const struct disk_table *table, bool in_background)
{
    struct disk_name names[SETTINGS_MAX_DISKS], *name = names;
    ASSERT(disk_table_count(table) <= COUNT_OF(names));
    DISK_TABLE_FOREACH (entry, table)
        (void)snprintf((name++)->text, sizeof name->text, "%s", disk_entry_name(entry));
    daemon_enter_scopes(disk_table_settings(table), disk_table_folder(table), names, in_background);
}

static int serve_table(struct disk_table *table, int signal_fd, int *report_fd, struct failure *failure)
{
    bool in_background = *report_fd >= 0;
    report_on_resources(table);
    enter_scopes(table, in_background);
    struct run_path log = {""};
    if (in_background) {
        log = daemon_open_log(disk_table_folder(table), disk_table_server_name(table));
        report_on_resources(table); /* for the log, since the first report went to whoever ran the command */
    }
    int error = keeper_run(table, signal_fd, report_fd, failure);
    daemon_close_log(&log);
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

    struct disk_table *table;
    int error = disk_table_create(settings, &table, failure);
    if (!error)
        error = add_disks(table, failure);
    if (!error) {
        /*
         * Signals are blocked only now. A store can hold up the replay of a journal for ever, so a signal must be able
         * to end the process until here, and a death until here loses nothing.
         */
        pthread_sigmask(SIG_BLOCK, &watched, NULL);
        error = serve_table(table, signal_fd, report_fd, failure);
    }
    disk_table_destroy(table, error != 0);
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
    int error = daemon_fork(settings, &report_fd, failure);
    if (report_fd < 0)
        return error;
    error = serve(settings, &report_fd, failure);
    if (error)
        daemon_report_failure(&report_fd, error, failure);
    exit(error ? EXIT_FAILURE : EXIT_SUCCESS); /* NOLINT(concurrency-mt-unsafe): a keeper has one thread */
}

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
#include <sys/auxv.h>
#include <sys/prctl.h>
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

static void report_on_resources(const struct disk_table *table)
{
    DISK_TABLE_FOREACH (entry, table)
        disk_entry_log_findings(entry);
}

/* The path by which this program was run. Links are not followed, since an upgrade may point one elsewhere. */
static char *find_program(const struct settings *settings)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return strdup(settings_path_from_start(settings, (const char *)getauxval(AT_EXECFN)).text);
}

static int enter_scopes(const struct disk_table *table, bool in_background)
{
    struct disk_name names[SETTINGS_MAX_DISKS], *name = names;
    ASSERT(disk_table_count(table) <= COUNT_OF(names));
    DISK_TABLE_FOREACH (entry, table)
        (void)snprintf((name++)->text, sizeof name->text, "%s", disk_entry_name(entry));
    return daemon_enter_scopes(disk_table_settings(table), disk_table_folder(table), names, in_background);
}

static int serve_table(struct disk_table *table, int signal_fd, int *report_fd, struct failure *failure)
{
    struct keeper_process process = {
        .signal_fd = signal_fd, .report_fd = *report_fd, .program = find_program(disk_table_settings(table))};
    if (!process.program)
        return fail_out_of_memory(failure);
    bool in_background = *report_fd >= 0;
    report_on_resources(table);
    process.guard_fd = enter_scopes(table, in_background);
    if (in_background) {
        process.log = daemon_open_log(disk_table_folder(table), disk_table_server_name(table));
        report_on_resources(table); /* for the log, since the first report went to whoever ran the command */
    }
    int error = keeper_run(table, &process, failure);
    *report_fd = process.report_fd;
    daemon_close_log(&process.log);
    free(process.program);
    return error;
}

/* *report_fd is -1 in the foreground, and becomes -1 once a success has been reported. */
static int serve(struct settings *settings, int *report_fd, struct failure *failure)
{
    raise_descriptor_limit();
    sigset_t watched;
    int signal_fd = take_signals(&watched);
    if (signal_fd < 0)
        return fail(failure, errno, "cannot watch for signals: %s", strerror(errno));

    struct disk_table *table;
    int error = disk_table_create(settings, &table, failure);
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

int server_run(struct settings *settings, struct failure *failure)
{
    return serve(settings, &(int){-1}, failure);
}

int server_start_in_background(struct settings *settings, struct failure *failure)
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

/* The signals are still blocked, so those that came during the exec are waiting. */
static int take_over(int socket_fd, bool is_rehearsal, struct failure *failure)
{
    (void)prctl(PR_SET_NAME, "weir"); /* an exec through a descriptor names the process after its number */
    sigset_t watched;
    struct keeper_process process = {.signal_fd = take_signals(&watched), .report_fd = -1};
    if (process.signal_fd < 0)
        return fail(failure, errno, "cannot watch for signals: %s", strerror(errno));
    struct disk_table *table = NULL;
    int error = keeper_take_over(socket_fd, is_rehearsal, &process, &table, failure);
    if (error || is_rehearsal)
        return error;
    daemon_close_log(&process.log);
    disk_table_destroy(table, false);
    return 0;
}

bool server_is_to_take_over(int argc, char **argv)
{
    return argc >= 4 && strcmp(argv[1], KEEPER_TAKE_OVER_COMMAND) == 0;
}

_Noreturn void server_take_over(int argc, char **argv)
{
    struct failure failure;
    bool is_rehearsal = argc > 4 && strcmp(argv[4], KEEPER_REHEARSAL_OPTION) == 0;
    int error = take_over((int)strtol(argv[2], NULL, 10), is_rehearsal, &failure);
    if (error)
        (void)dprintf(STDERR_FILENO, "%s\n", failure.text);
    _exit(error ? EXIT_FAILURE : EXIT_SUCCESS);
}

#include "server/keeper/keeper.h"

#include "base/base.h"
#include "core/arena/arena.h"
#include "server/daemon/daemon.h"
#include "server/frontend/frontend.h"
#include "server/keeper/backoff.h"
#include "server/keeper/fallback_control.h"
#include "server/worker/worker.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

/* How long control clients wait for a worker before the keeper answers them. */
#define STAND_IN_DELAY_NS (1500 * MILLISECOND_NS)
/* A dead worker that is stuck in the kernel is noticed within one period, and given up after another. */
#define PULSE_PERIOD_NS (400 * MILLISECOND_NS)

struct keeper {
    struct keeper_config *config;
    struct loop *loop;
    struct loop_watch signals, news, deposits;
    struct lifeline lifeline;

    pid_t worker_pid;  /* 0 when there is none */
    uint64_t ready_ns; /* when it began to serve; 0 until then */
    bool pulse_has_stopped;
    struct loop_timer pulse_timer;

    struct backoff backoff;
    struct loop_timer start_timer, stand_in_timer;
    uint64_t stand_in_ns; /* when the stand-in is due; NEVER_NS while a worker serves */
    struct stand_in stand_in;

    struct helper helper;
    bool has_served, announced, owes_detach, finished;
    struct verdict verdict;
};

static const char *name_of(const struct keeper *keeper)
{
    return keeper->config->disk_table->disks[ledger_first_staying(keeper->lifeline.ledger)].claim.name.text;
}

static void finish(struct keeper *keeper)
{
    keeper->finished = true;
    loop_stop(keeper->loop);
}

/* Ends the server without a drain, once the worker has gone. */
static void give_up(struct keeper *keeper)
{
    keeper->finished = true;
    if (keeper->worker_pid)
        kill(keeper->worker_pid, SIGKILL);
    else
        finish(keeper);
}

/* Closes a child's copies of what would otherwise hide the keeper's death. */
static void leave_keeper(struct keeper *keeper)
{
    deposits_leave_keeper(keeper->config->deposits);
    if (keeper->config->report_fd >= 0)
        close(keeper->config->report_fd);
    loop_destroy(keeper->loop);
}

static void prepare_helper(struct helper *helper)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    lifeline_cut(&keeper->lifeline);
    leave_keeper(keeper);
}

static void detached(struct helper *helper, const struct verdict *verdict)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    if (!keeper->owes_detach)
        return;
    keeper->owes_detach = false;
    keeper->lifeline.ledger->detached = *verdict;
    lifeline_tell(&keeper->lifeline, NEWS_DETACHED);
}

static void detach_if_owed(struct keeper *keeper)
{
    if (keeper->owes_detach && !keeper->helper.pid)
        helper_start(&keeper->helper, keeper->lifeline.ledger->stop_is_pending ? frontends_detach_for_good : frontends_detach, detached);
}

static void ask_for_stop(struct keeper *keeper)
{
    keeper->lifeline.ledger->stop_is_pending = true;
    lifeline_tell(&keeper->lifeline, NEWS_STOP);
}

static void attached(struct helper *helper, const struct verdict *verdict)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    struct keeper_config *config = keeper->config;
    if (verdict->error) {
        keeper->verdict = *verdict;
        give_up(keeper);
        return;
    }
    keeper->announced = true;
    if (config->report_fd < 0) {
        frontends_announce(config->ways, stdout);
        (void)fflush(stdout);
        clearerr(stdout); /* a reader that has gone is no failure of the server's */
    } else {
        background_leave_folder(config->disk_table);
        if (!background_report(&config->report_fd, verdict, config->ways))
            ask_for_stop(keeper);
    }
    (void)sd_notify(false, "READY=1");
    detach_if_owed(keeper);
}

static void worker_is_ready(struct keeper *keeper)
{
    keeper->ready_ns = clock_now_ns();
    keeper->stand_in_ns = NEVER_NS;
    loop_set_timer(keeper->loop, &keeper->stand_in_timer, NEVER_NS);
    stand_in_close(&keeper->stand_in);
    if (keeper->has_served)
        return;
    keeper->has_served = true;
    for (unsigned i = 0; i < keeper->config->disk_table->disk_count; i++)
        keeper->config->disk_table->disks[i].resources.inherited = true;
    helper_start(&keeper->helper, frontends_attach, attached);
}

/* Lets go of the disks that have left. Those that are still closing are a live worker's, if there is one. */
static void release_departed(struct keeper *keeper)
{
    const struct keeper_config *config = keeper->config;
    stand_in_close(&keeper->stand_in);
    deposits_receive(config->deposits);
    for (unsigned i = 0; i < config->disk_table->disk_count; i++) {
        const struct disk_entry *disk = &config->disk_table->disks[i];
        enum fate fate = keeper->lifeline.ledger->fates[i];
        if (disk->claim.fd < 0 || fate == FATE_STAYING || (fate == FATE_CLOSING && keeper->worker_pid))
            continue;
        control_disinherit(disk->control.fd, config->deposits);
        frontends_release_disk(config->ways, i + 1);
        if (fate == FATE_QUIET)
            arena_discard(disk->resources.arena_fd);
        disk_table_release_disk(config->disk_table, i);
    }
}

static void stop_listening(struct keeper *keeper)
{
    if (keeper->lifeline.fd >= 0)
        loop_remove(keeper->loop, &keeper->news);
    lifeline_cut(&keeper->lifeline);
}

static void hear_news(struct keeper *keeper)
{
    for (enum news news; (news = lifeline_hear(&keeper->lifeline)) != NEWS_NONE;) {
        if (news == NEWS_GONE) {
            stop_listening(keeper);
            return;
        }
        if (news == NEWS_READY)
            worker_is_ready(keeper);
        if (news == NEWS_LEFT)
            release_departed(keeper);
        keeper->owes_detach |= news == NEWS_DETACH;
        detach_if_owed(keeper);
    }
}

static void news_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    hear_news(CONTAINER_OF(watch, struct keeper, news));
}

static void plan_successor(struct keeper *keeper, int status)
{
    struct ledger *ledger = keeper->lifeline.ledger;
    uint64_t pause_ns = 0;
    if (ledger->end == END_RESTART) {
        keeper->backoff.count = 0;
    } else {
        uint64_t served_ns = keeper->ready_ns ? clock_now_ns() - keeper->ready_ns : 0;
        pause_ns = backoff_add_failure(&keeper->backoff, ledger, status, served_ns);
        if (!keeper->has_served) {
            keeper->verdict =
                (struct verdict){ledger->opened.error ? ledger->opened.error : -EIO, keeper->backoff.trouble};
            finish(keeper);
            return;
        }
        log_line("\"%s\": %s; the data is kept for a new worker", name_of(keeper), keeper->backoff.trouble.text);
    }
    ledger->restart_count++;
    deposits_receive(keeper->config->deposits);
    keeper->stand_in_ns = MIN(keeper->stand_in_ns, clock_now_ns() + STAND_IN_DELAY_NS);
    loop_set_timer(keeper->loop, &keeper->stand_in_timer, keeper->stand_in_ns);
    loop_set_timer(keeper->loop, &keeper->start_timer, clock_now_ns() + pause_ns);
}

static void worker_ended(struct keeper *keeper, int status)
{
    keeper->worker_pid = 0;
    hear_news(keeper);
    stop_listening(keeper);
    loop_set_timer(keeper->loop, &keeper->pulse_timer, NEVER_NS);
    keeper->owes_detach = false;
    if (keeper->finished || keeper->lifeline.ledger->end == END_STOP)
        finish(keeper);
    else
        plan_successor(keeper, status);
}

static void check_pulse(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, pulse_timer);
    if (keeper->pulse_has_stopped) {
        /* What is left of it never runs its own code again, and the fence keeps its successor from the store. */
        worker_ended(keeper, STATUS_UNKNOWN);
        return;
    }
    keeper->pulse_has_stopped = lifeline_pulse_has_stopped(&keeper->lifeline);
    loop_set_timer(keeper->loop, timer, clock_now_ns() + PULSE_PERIOD_NS);
}

static _Noreturn void become_worker(struct keeper *keeper)
{
    const struct keeper_config *config = keeper->config;
    leave_keeper(keeper);
    const struct worker_config worker = {
        .disk_table = config->disk_table,
        .ways = config->ways,
        .deposits = config->deposits,
        .lifeline = &keeper->lifeline,
        .signal_fd = config->signal_fd,
        .successor = keeper->has_served,
        .in_background = config->report_fd >= 0,
    };
    bool halted = worker_run(&worker);
    if (lifeline_hear(&keeper->lifeline) == NEWS_GONE) {
        frontends_release(config->ways);
        disk_table_release(config->disk_table, false);
    }
    if (!halted)
        _exit(EXIT_SUCCESS); /* an exit handler might wait for the stuck thread */
    exit(EXIT_SUCCESS);      /* NOLINT(concurrency-mt-unsafe): its other threads have ended */
}

static void start_worker(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, start_timer);
    if (keeper->finished)
        return;
    release_departed(keeper); /* this also takes in the deposits, and closes the stand-in */
    loop_set_timer(keeper->loop, &keeper->stand_in_timer, keeper->stand_in_ns);
    keeper->ready_ns = 0;
    keeper->pulse_has_stopped = false;

    pid_t pid = lifeline_fork(&keeper->lifeline);
    if (pid == 0)
        become_worker(keeper);
    if (pid < 0) {
        struct ledger *ledger = keeper->lifeline.ledger;
        ledger->opened.error = fail(&ledger->opened.failure, EIO, "cannot start a worker: %s", strerror(-pid));
        ledger->end = END_UNOPENED;
        plan_successor(keeper, STATUS_UNKNOWN);
        return;
    }
    keeper->worker_pid = pid;
    keeper->news.fd = keeper->lifeline.fd;
    if (loop_add(keeper->loop, &keeper->news, EPOLLIN) < 0)
        kill(pid, SIGKILL);
    loop_set_timer(keeper->loop, &keeper->pulse_timer, clock_now_ns() + PULSE_PERIOD_NS);
}

static void open_stand_in(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, stand_in_timer);
    /* A worker that is opening has copies of the waiting clients, so only in a pause may they be refused. */
    bool refuses = backoff_has_begun(&keeper->backoff) && !keeper->worker_pid;
    /* Whoever began a stop is about to be told that it failed, so no later worker may carry it on. */
    if (refuses)
        keeper->lifeline.ledger->stopping = false;
    stand_in_close(&keeper->stand_in);
    stand_in_open(&keeper->stand_in, refuses ? keeper->backoff.trouble.text : NULL);
}

static void cut_pause_short(struct stand_in *stand_in)
{
    struct keeper *keeper = CONTAINER_OF(stand_in, struct keeper, stand_in);
    if (keeper->worker_pid)
        return;
    keeper->stand_in_ns = clock_now_ns() + STAND_IN_DELAY_NS;
    loop_set_timer(keeper->loop, &keeper->start_timer, clock_now_ns());
}

static void force_stop(struct stand_in *stand_in, unsigned disk_index)
{
    struct keeper *keeper = CONTAINER_OF(stand_in, struct keeper, stand_in);
    const struct disk_table *disk_table = keeper->config->disk_table;
    struct ledger *ledger = keeper->lifeline.ledger;
    if (ledger->fates[disk_index] != FATE_STAYING)
        return;
    log_line("\"%s\" was stopped by force, discarding whatever was not yet written",
             disk_table->disks[disk_index].claim.name.text);
    if (ledger_count_staying(ledger, disk_table->disk_count) == 1) {
        give_up(keeper);
        return;
    }
    /* It may be this disk that keeps a worker from opening the others. */
    if (keeper->worker_pid)
        kill(keeper->worker_pid, SIGKILL);
    ledger->fates[disk_index] = FATE_CLOSING;
    keeper->backoff.count = 0;
    cut_pause_short(stand_in);
}

static void reap(struct keeper *keeper)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (pid == keeper->worker_pid)
            worker_ended(keeper, status);
}

static void signal_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct keeper *keeper = CONTAINER_OF(watch, struct keeper, signals);
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo == SIGCHLD) {
        reap(keeper);
        return;
    }
    ask_for_stop(keeper);
    if (!keeper->worker_pid && backoff_has_begun(&keeper->backoff))
        log_line("\"%s\" stops once a worker can write its data; to discard that, run \"weir stop --force %s\"",
                 name_of(keeper), name_of(keeper));
}

static void deposit_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    deposits_receive(CONTAINER_OF(watch, struct keeper, deposits)->config->deposits);
}

static void keep(struct keeper *keeper)
{
    const struct keeper_config *config = keeper->config;
    keeper->helper = (struct helper){.loop = keeper->loop, .frontends = config->ways, .prepare = prepare_helper};
    keeper->stand_in = (struct stand_in){
        .loop = keeper->loop,
        .disk_table = config->disk_table,
        .ledger = keeper->lifeline.ledger,
        .deposits = config->deposits,
        .force_stop = force_stop,
        .restart = cut_pause_short,
    };
    loop_set_timer(keeper->loop, &keeper->start_timer, clock_now_ns());
    loop_run(keeper->loop);

    stand_in_close(&keeper->stand_in);
    helper_abandon(&keeper->helper);
    if (keeper->announced)
        (void)sd_notify(false, "STOPPING=1");
    else if (!keeper->verdict.error)
        keeper->verdict.error =
            fail(&keeper->verdict.failure, ECANCELED, "\"%s\" was stopped before it was ready", name_of(keeper));
}

int keeper_run(struct keeper_config *config, struct failure *failure)
{
    struct keeper keeper = {
        .config = config,
        .signals = {.ready = signal_arrived, .fd = config->signal_fd},
        .news.ready = news_arrived,
        .deposits = {.ready = deposit_arrived, .fd = config->deposits->receive_fd},
        .pulse_timer.expired = check_pulse,
        .start_timer.expired = start_worker,
        .stand_in_timer.expired = open_stand_in,
        .stand_in_ns = NEVER_NS,
    };
    int error = lifeline_create(&keeper.lifeline, failure);
    if (error)
        return error;
    error = loop_create(&keeper.loop);
    if (!error)
        error = loop_add(keeper.loop, &keeper.signals, EPOLLIN);
    if (!error)
        error = loop_add(keeper.loop, &keeper.deposits, EPOLLIN);
    if (error)
        keeper.verdict.error = fail(&keeper.verdict.failure, EIO, "cannot make an event loop: %s", strerror(-error));
    else
        keep(&keeper);
    loop_destroy(keeper.loop);
    lifeline_destroy(&keeper.lifeline);
    *failure = keeper.verdict.failure;
    return keeper.verdict.error;
}

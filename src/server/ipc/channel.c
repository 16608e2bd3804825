#include "server/ipc/channel.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

unsigned ledger_count_staying(const struct ledger *ledger, unsigned disk_count)
{
    unsigned count = 0;
    for (unsigned i = 0; i < disk_count; i++)
        count += ledger->fates[i] == FATE_STAYING;
    return count;
}

unsigned ledger_first_staying(const struct ledger *ledger)
{
    unsigned index = 0;
    while (ledger->fates[index] != FATE_STAYING)
        index++;
    return index;
}

int lifeline_create(struct lifeline *lifeline, struct failure *failure)
{
    *lifeline = (struct lifeline){.fd = -1};
    struct ledger *ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (ledger == MAP_FAILED)
        return fail_out_of_memory(failure);
    ledger->keeper_pid = getpid();
    lifeline->ledger = ledger;
    return 0;
}

void lifeline_destroy(struct lifeline *lifeline)
{
    lifeline_cut(lifeline);
    munmap(lifeline->ledger, sizeof *lifeline->ledger);
}

static void renew_pulse(pthread_mutex_t *pulse)
{
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(pulse, &kind);
    pthread_mutexattr_destroy(&kind);
}

pid_t lifeline_fork(struct lifeline *lifeline)
{
    int ends[2];
    lifeline->ledger->end = END_UNPLANNED;
    renew_pulse(&lifeline->ledger->pulse);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    pid_t pid = fork();
    if (pid < 0)
        pid = -errno;
    close(ends[pid != 0]);
    lifeline->fd = ends[pid == 0];
    if (pid < 0)
        lifeline_cut(lifeline);
    if (pid == 0)
        pthread_mutex_lock(&lifeline->ledger->pulse);
    return pid;
}

void lifeline_cut(struct lifeline *lifeline)
{
    if (lifeline->fd >= 0)
        close(lifeline->fd);
    lifeline->fd = -1;
}

void lifeline_tell(const struct lifeline *lifeline, enum news news)
{
    const unsigned char byte = (unsigned char)news;
    if (lifeline->fd >= 0)
        (void)send(lifeline->fd, &byte, 1, MSG_NOSIGNAL);
}

enum news lifeline_hear(const struct lifeline *lifeline)
{
    unsigned char byte;
    if (lifeline->fd < 0)
        return NEWS_GONE;
    ssize_t got = recv(lifeline->fd, &byte, 1, 0);
    if (got == 1)
        return (enum news)byte;
    return got < 0 && errno == EAGAIN ? NEWS_NONE : NEWS_GONE;
}

bool lifeline_pulse_has_stopped(const struct lifeline *lifeline)
{
    pthread_mutex_t *pulse = &lifeline->ledger->pulse;
    int code = pthread_mutex_trylock(pulse);
    if (code == 0 || code == EOWNERDEAD)
        pthread_mutex_unlock(pulse);
    return code == EOWNERDEAD;
}

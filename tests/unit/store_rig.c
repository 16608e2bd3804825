#include "store_rig.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

struct opening {
    struct rig *rig;
    const struct file_options *options;
    long forbidden_call;
    struct failure failure;
};

static bool forbid(long call)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT_OF(steps), steps};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

/* On a thread of its own, because a filter cannot be taken off again. */
static void *open_store(void *argument)
{
    struct opening *opening = argument;
    struct rig *rig = opening->rig;
    if (opening->forbidden_call && !forbid(opening->forbidden_call))
        fail(&opening->failure, errno, "cannot install a seccomp filter");
    else
        file_open(opening->options, rig->claim_fd, rig->loop, &rig->store, &opening->failure);
    return NULL;
}

void rig_open(struct rig *rig, const struct file_options *options, long forbidden_call)
{
    *rig = (struct rig){0};
    assert_int_equal(loop_create(&rig->loop), 0);
    struct opening opening = {.rig = rig, .options = options, .forbidden_call = forbidden_call};
    bool created;
    rig->claim_fd = file_claim(options, &created, &opening.failure);
    assert_string_equal(opening.failure.text, "");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, open_store, &opening), 0);
    pthread_join(thread, NULL);
    assert_string_equal(opening.failure.text, "");
}

void rig_close(struct rig *rig)
{
    if (rig->store)
        store_close(rig->store);
    close(rig->claim_fd);
    loop_destroy(rig->loop);
}

static void count_completion(struct store_io *completed)
{
    struct rig_io *io = CONTAINER_OF(completed, struct rig_io, io);
    assert_int_equal(++io->completions, 1);
    io->rig->in_flight--;
    loop_stop(io->rig->loop);
}

void rig_prepare(struct rig *rig, struct rig_io *io, enum store_op op, uint64_t offset, uint64_t length, void *buffer)
{
    *io = (struct rig_io){
        .io = {.op = op, .offset = offset, .length = length, .done = count_completion},
        .rig = rig,
        .segment = {buffer, length},
    };
    if (buffer) {
        io->io.segments = &io->segment;
        io->io.segment_count = 1;
    }
}

void rig_submit(struct rig_io *io)
{
    io->rig->in_flight++;
    store_submit(io->rig->store, &io->io);
    assert_int_equal(io->completions, 0);
}

int rig_await(struct rig_io *io)
{
    while (!io->completions)
        loop_run(io->rig->loop);
    return io->io.error;
}

int rig_do(struct rig *rig, enum store_op op, uint64_t offset, uint64_t length, void *buffer)
{
    struct rig_io io;
    rig_prepare(rig, &io, op, offset, length, buffer);
    rig_submit(&io);
    return rig_await(&io);
}

/* The opener's side of an RBD store, with the test as its client, so that it chooses when that dies. */
#include "store_rig.h"

#include "base/base.h"
#include "store/rbd/rbd.h"
#include "store/rbd/wire.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct scene {
    struct rig rig;
    struct source source;
    struct rbd_claim claim;
    int control[2], session_fd;
    struct rig_io first, flush;
};

static int set_up(void **state)
{
    struct scene *scene = *state = calloc(1, sizeof *scene);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, scene->control) < 0 || loop_create(&scene->rig.loop))
        return -1;
    scene->rig.claim_fd = scene->control[0];
    scene->claim.remote = calloc(1, sizeof *scene->claim.remote);
    scene->source = (struct source){.fd = scene->control[0], .state = &scene->claim};
    return rbd_store_open(&scene->source, scene->rig.loop, &scene->rig.store, &(struct failure){""});
}

static int tear_down(void **state)
{
    struct scene *scene = *state;
    rig_close(&scene->rig);
    close(scene->control[1]);
    close(scene->session_fd);
    free(scene->claim.remote);
    free(scene);
    return 0;
}

static void turn(struct scene *scene)
{
    loop_stop(scene->rig.loop);
    loop_run(scene->rig.loop);
}

static void reply(struct scene *scene, uint32_t slot)
{
    struct rbd_reply message = {.slot = slot};
    assert_int_equal(send(scene->session_fd, &message, sizeof message, 0), sizeof message);
}

static void greet(struct scene *scene)
{
    turn(scene);
    struct passed_fds session = {0};
    assert_int_equal(passing_receive(scene->control[1], &(char){0}, 1, MSG_DONTWAIT, &session), 1);
    scene->session_fd = passing_take(&session, 0);
    reply(scene, 0);
}

/* Says that all which has been sent succeeded, and returns how many operations that was. */
static unsigned answer_all(struct scene *scene)
{
    turn(scene);
    unsigned count = 0;
    for (struct rbd_request request; recv(scene->session_fd, &request, sizeof request, MSG_DONTWAIT) > 0; count++)
        reply(scene, request.slot);
    return count;
}

static int flush(struct scene *scene)
{
    rig_prepare(&scene->rig, &scene->flush, STORE_FLUSH, 0, 0, NULL);
    rig_submit(&scene->flush);
    answer_all(scene);
    return rig_await(&scene->flush);
}

static void submit_flush(struct store_io *io)
{
    rig_submit(&CONTAINER_OF(io, struct scene, first.io)->flush);
}

/* The flush that hears of the death is submitted before the second write completes, and so does not cover it. */
static void a_dead_clients_last_answer_fails_the_flush_that_covers_it(void **state)
{
    struct scene *scene = *state;
    char sector[512] = {1};
    struct rig_io second;
    rig_prepare(&scene->rig, &scene->first, STORE_WRITE, 0, sizeof sector, sector);
    rig_prepare(&scene->rig, &second, STORE_WRITE, sizeof sector, sizeof sector, sector);
    rig_prepare(&scene->rig, &scene->flush, STORE_FLUSH, 0, 0, NULL);
    scene->first.io.done = submit_flush;
    rig_submit(&scene->first);
    rig_submit(&second);
    greet(scene);
    assert_int_equal(answer_all(scene), 2);
    close(scene->session_fd);
    assert_int_equal(rig_await(&second), 0);
    assert_int_equal(rig_await(&scene->flush), -ENOTCONN);

    greet(scene);
    assert_int_equal(flush(scene), -ENOTCONN);
    assert_int_equal(flush(scene), 0);
}

static void writes_wait_for_slots_and_reads_pass_them(void **state)
{
    enum { SLOTS_EACH = 3, FITTING = RBD_QUEUE_SLOTS / SLOTS_EACH };
    struct scene *scene = *state;
    char *data = calloc(SLOTS_EACH, RBD_SLOT_BYTES);
    struct rig_io ios[FITTING + 2];
    for (size_t i = 0; i < COUNT_OF(ios); i++) {
        rig_prepare(&scene->rig, &ios[i], i > FITTING ? STORE_READ : STORE_WRITE, i * MIB, SLOTS_EACH * RBD_SLOT_BYTES,
                    data);
        rig_submit(&ios[i]);
    }
    greet(scene);
    assert_int_equal(answer_all(scene), FITTING + 1);
    assert_int_equal(answer_all(scene), 1);
    assert_int_equal(ios[FITTING + 1].completions, 1);
    assert_int_equal(rig_await(&ios[FITTING]), 0);
    free(data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_dead_clients_last_answer_fails_the_flush_that_covers_it, set_up, tear_down),
        cmocka_unit_test_setup_teardown(writes_wait_for_slots_and_reads_pass_them, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

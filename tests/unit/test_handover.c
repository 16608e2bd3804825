/* A hand-over between two versions: what each does with keys that the other does not know. */
#include "base/base.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Sends and frees a writer, and returns its reader. */
static struct handover *deliver(struct handover *writer)
{
    struct failure failure;
    struct handover *reader;
    int fd = handover_send(writer, &failure);
    assert_true(fd >= 0);
    handover_free(writer);
    assert_int_equal(handover_receive(fd, &reader, &failure), 0);
    return reader;
}

/* `complaint` is a part of the failure's text, or NULL for none. */
static void finish(struct handover *reader, const char *complaint)
{
    struct failure failure;
    int error = handover_finish(reader, &failure);
    handover_free(reader);
    assert_int_equal(error != 0, complaint != NULL);
    if (complaint)
        assert_non_null(strstr(failure.text, complaint));
}

static struct handover *deliver_number(uint32_t number)
{
    struct handover *writer = handover_create();
    HANDOVER_VALUE(writer, "number", number);
    return deliver(writer);
}

static void a_key_that_the_writer_lacks_leaves_the_default(void **state)
{
    (void)state;
    struct handover *reader = deliver(handover_create());
    uint32_t number = 7;
    int fd = 99;
    HANDOVER_VALUE(reader, "number", number);
    handover_fd(reader, "file", &fd);
    assert_int_equal(number, 7);
    assert_int_equal(fd, -1);
    finish(reader, NULL);
}

static void a_key_that_the_reader_lacks_is_refused_unless_it_is_zero(void **state)
{
    (void)state;
    finish(deliver_number(0), NULL);
    finish(deliver_number(1), "number");
}

static void a_value_of_another_size_is_refused(void **state)
{
    (void)state;
    struct handover *reader = deliver_number(1);
    uint64_t number = 0;
    HANDOVER_VALUE(reader, "number", number);
    finish(reader, "another size");
}

static void more_descriptors_than_fit_in_a_packet_arrive_in_any_order(void **state)
{
    (void)state;
    int fds[300];
    struct handover *writer = handover_create();
    for (unsigned i = 0; i < COUNT_OF(fds); i++) {
        fds[i] = eventfd(i + 1, EFD_CLOEXEC);
        handover_enter(writer, "%u", i);
        handover_fd(writer, "counter", &fds[i]);
        handover_leave(writer);
    }
    struct handover *reader = deliver(writer);
    for (unsigned i = COUNT_OF(fds); i-- > 0;) {
        close(fds[i]);
        handover_enter(reader, "%u", i);
        handover_fd(reader, "counter", &fds[i]);
        handover_leave(reader);
        eventfd_t count;
        assert_int_equal(eventfd_read(fds[i], &count), 0);
        assert_int_equal(count, i + 1);
        assert_true(fcntl(fds[i], F_GETFD) & FD_CLOEXEC);
        close(fds[i]);
    }
    finish(reader, NULL);
}

static void shared_memory_stays_shared_and_must_keep_its_size(void **state)
{
    (void)state;
    uint64_t *ours = shared_memory_create(sizeof *ours);
    for (size_t bytes = sizeof *ours; bytes <= 2 * sizeof *ours; bytes += sizeof *ours) {
        struct handover *writer = handover_create();
        handover_shared(writer, "word", ours, sizeof *ours);
        struct handover *reader = deliver(writer);
        uint64_t *theirs = handover_shared(reader, "word", NULL, bytes);
        if (theirs)
            *theirs = bytes;
        shared_memory_free(theirs);
        finish(reader, bytes == sizeof *ours ? NULL : "word");
    }
    assert_int_equal(*ours, sizeof *ours);
    shared_memory_free(ours);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_that_the_writer_lacks_leaves_the_default),
        cmocka_unit_test(a_key_that_the_reader_lacks_is_refused_unless_it_is_zero),
        cmocka_unit_test(a_value_of_another_size_is_refused),
        cmocka_unit_test(more_descriptors_than_fit_in_a_packet_arrive_in_any_order),
        cmocka_unit_test(shared_memory_stays_shared_and_must_keep_its_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Which replies of a dead worker's NBD connection are waited for, and how they are found in what is left of it. */
#include "scratch.h"

#include "store/nbd/tracker.h"

/* The end of a read's data, an error chunk for cookie 7 that is not its last, and last replies for cookies 5 and 7. */
static const uint8_t stream[] = "\x67\x44\x66\x00 data"
                                "\x66\x8e\x33\xef\0\0\x80\x01\0\0\0\0\0\0\0\x07\0\0\0\x06\0\0\0\x05\0\0"
                                "\x67\x44\x66\x98\0\0\0\0\0\0\0\0\0\0\0\x05"
                                "\x66\x8e\x33\xef\0\x01\0\0\0\0\0\0\0\0\0\x07";

static void replies_are_found_however_the_stream_is_cut(void **state)
{
    (void)state;
    const size_t last = sizeof stream - 2;
    for (size_t cut = 0; cut <= last; cut++) {
        struct nbd_tracker tracker = {.changes = {{.cookie = 5}, {.cookie = 7}}, .sent_cookie = 7};
        nbd_tracker_scan(&tracker, stream, cut);
        nbd_tracker_scan(&tracker, stream + cut, last - cut);
        assert_int_equal(tracker.changes[0].cookie, 0);
        assert_true(nbd_tracker_has_reply_due(&tracker));
        nbd_tracker_scan(&tracker, stream + last, 1);
        assert_false(nbd_tracker_has_unanswered(&tracker));
    }
}

static void a_reply_that_may_never_come_is_unanswered_but_not_due(void **state)
{
    (void)state;
    const struct nbd_tracker doubtful[] = {
        {.changes = {{.cookie = NBD_UNKNOWN_COOKIE}}, .sent_cookie = 7},
        {.changes = {{.cookie = 8}, {.cookie = 9}}, .sent_cookie = 7},
        {.changes = {{.cookie = 7}, {.cookie = 8}}, .sent_cookie = 7, .mid_reply = true},
        {.changes = {{.cookie = 5}, {.cookie = 6}, {.cookie = 7}}, .sent_cookie = 7, .unreadable = true},
    };
    for (size_t i = 0; i < sizeof doubtful / sizeof *doubtful; i++) {
        assert_true(nbd_tracker_has_unanswered(&doubtful[i]));
        assert_false(nbd_tracker_has_reply_due(&doubtful[i]));
    }
    assert_true(nbd_tracker_has_reply_due(
        &(struct nbd_tracker){.changes = {{.cookie = 5}, {.cookie = 7}}, .sent_cookie = 7, .mid_reply = true}));
}

static void only_a_change_that_lacks_a_byte_is_dropped_as_unsent(void **state)
{
    (void)state;
    struct nbd_tracker tracker = {.changes = {{.cookie = 5, .end_bytes = 4124}}};
    nbd_tracker_drop_unsent(&tracker, 4124);
    assert_true(nbd_tracker_has_unanswered(&tracker));
    nbd_tracker_drop_unsent(&tracker, 4123);
    assert_false(nbd_tracker_has_unanswered(&tracker));
}

static void a_change_whose_cookie_was_never_returned_is_known_by_the_next_cookie(void **state)
{
    (void)state;
    for (uint64_t last_cookie = 6; last_cookie <= 7; last_cookie++) {
        struct nbd_tracker tracker = {.changes = {{.cookie = NBD_UNKNOWN_COOKIE}}, .last_cookie = last_cookie};
        nbd_tracker_scan(&tracker, stream, sizeof stream - 1);
        assert_int_equal(nbd_tracker_has_unanswered(&tracker), last_cookie == 7);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replies_are_found_however_the_stream_is_cut),
        cmocka_unit_test(a_reply_that_may_never_come_is_unanswered_but_not_due),
        cmocka_unit_test(only_a_change_that_lacks_a_byte_is_dropped_as_unsent),
        cmocka_unit_test(a_change_whose_cookie_was_never_returned_is_known_by_the_next_cookie),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The limit on the snapshots and clones that descend from one disk, which no system test could reach in time. */
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cmocka.h>

static void a_quota_refuses_one_share_too_many_until_another_is_given_up(void **state)
{
    (void)state;
    struct rlimit descriptors;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &descriptors), 0);
    descriptors.rlim_cur = descriptors.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &descriptors), 0);

    int fd = quota_create(MIB), holders[QUOTA_SHARES];
    struct quota *quota;
    unsigned share;
    assert_int_equal(quota_open(fd, &quota), 0);
    for (unsigned i = 0; i < QUOTA_SHARES; i++)
        assert_true((holders[i] = quota_join(quota, &share)) >= 0);
    assert_int_equal(quota_join(quota, &share), -EUSERS);

    close(holders[7]);
    assert_true((holders[7] = quota_join(quota, &share)) >= 0);
    assert_int_equal(share, 7);
    for (unsigned i = 0; i < QUOTA_SHARES; i++)
        close(holders[i]);
    quota_close(quota);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest cases[] = {cmocka_unit_test(a_quota_refuses_one_share_too_many_until_another_is_given_up)};
    return cmocka_run_group_tests(cases, NULL, NULL);
}

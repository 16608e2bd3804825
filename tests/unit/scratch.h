/* A folder, mounts and loop devices of a test's own, all gone when it ends. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* cmocka's macro has the name of the function in base/base.h. */
#undef fail

#include <stdbool.h>
#include <sys/types.h>

/* cmocka's set-up and tear-down. In between, the working directory is a new, empty folder. */
int scratch_enter(void **state);
int scratch_leave(void **state);
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)

void skip_because(const char *reason);
void assert_contains(const char *text, const char *part);

/* Both make the file if it is missing; the first also makes its folders. */
void scratch_write(const char *path, const char *text);
void scratch_resize(const char *path, off_t bytes);

/* Runs a program to its end, with its output in the file "output". Skips the test if it is not installed. */
int scratch_run(const char *const *arguments);

/* Mounts on the folder "mnt", where no other process sees it. Skips the test if that is not allowed. */
void scratch_mount(const char *source, const char *type, const char *options);

struct loop_device {
    char path[32];
    int fd; /* the device goes when this and all other descriptors of it have closed */
};

/* Skips the test if there are no loop devices to be had. */
struct loop_device scratch_loop_device(const char *image, unsigned sector_bytes, bool read_only);

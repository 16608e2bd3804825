#include "blockdev/program.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int spawn(const char *const *words, int output_fd, pid_t *pid)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output_fd, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);

    /* The server blocks the signals that would end it, and the program must not inherit that. */
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    static const char *const folders[] = {"", "/usr/sbin/", "/sbin/"};
    int code = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && code == ENOENT; i++) {
        char path[PATH_MAX];
        (void)snprintf(path, sizeof path, "%s%s", folders[i], words[0]);
        code = posix_spawnp(pid, path, &files, &attributes, (char *const *)words, environ);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return -code;
}

static int report(const char *program, int status, int output_fd, struct failure *failure)
{
    if (WIFSIGNALED(status))
        return fail(failure, EIO, "%s was killed: %s", program, strsignal(WTERMSIG(status)));
    char output[400] = "";
    (void)!pread(output_fd, output, sizeof output - 1, 0);
    const char *line = output + strspn(output, " \t\n");
    return fail(failure, EIO, "%s failed with status %d: %.*s", program, WEXITSTATUS(status), (int)strcspn(line, "\n"),
                line);
}

int program_run(const char *const *words, struct failure *failure)
{
    pid_t pid = 0;
    int status = 0;
    int output_fd = memfd_create("output", MFD_CLOEXEC);
    int error = output_fd < 0 ? -errno : spawn(words, output_fd, &pid);
    if (!error && TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        error = -errno;
    if (error)
        error = fail(failure, error == -ENOENT ? ENOENT : EIO, "cannot run %s: %s", words[0], strerror(-error));
    else if (status != 0)
        error = report(words[0], status, output_fd, failure);
    if (output_fd >= 0)
        close(output_fd);
    return error;
}

/* Runs a server: a keeper process that holds the disks, and the workers that it forks to serve them. */
#pragma once

#include "config/config.h"

/*
 * Serves until it is stopped, and takes over the process's signals. The settings are finished, and afterwards are fit
 * only for settings_free. An error means that it never began and has left nothing behind; -EINVAL is wrong usage.
 */
int server_run(struct settings *settings, struct failure *failure);

/*
 * The same in a new process and session. Returns once that is ready, having printed what it announces, or with its
 * failure. Its later messages go to systemd's journal, or without systemd to NAME.log in the run folder.
 */
int server_start_in_background(struct settings *settings, struct failure *failure);

/* At an upgrade, a keeper runs the new program with arguments of its own. This is the whole program in that case. */
bool server_is_to_take_over(int argc, char **argv);
_Noreturn void server_take_over(int argc, char **argv);

/*
 * Runs a server as a system daemon: in the background, with a log, and in its place among systemd's units.
 *
 * All of these calls are made by a process that has one thread, except where one says otherwise. A server that starts
 * in the background makes them in this order:
 *
 * 1. daemon_fork. The command that the user ran now waits for a report.
 * 2. daemon_enter_scopes, once the server has its disks' names and stores. A server in the foreground calls this too.
 * 3. daemon_open_log.
 * 4. daemon_leave_folder, once everything is open.
 * 5. daemon_report_begin and daemon_report_end, or daemon_report_failure at any time after step 1.
 * 6. daemon_close_log, as the server ends.
 */
#pragma once

#include "base/base.h"
#include "config/config.h"
#include "runtime/run_folder/run_folder.h"

#include <stdio.h>

/*
 * Forks the server. In the command, it returns once the server has reported, with the server's result and with
 * *report_fd at -1. In the server, it returns 0 at once, with the descriptor for the report.
 *
 * The server has a session of its own, unless an automounter started it. Of the descriptors that the command
 * inherited, it keeps those that the settings name, and standard error until daemon_open_log.
 */
int daemon_fork(const struct settings *settings, int *report_fd, struct failure *failure);

/*
 * Under systemd, moves the server to a scope of its own, and forks a guard process that makes a shutdown wait for the
 * disks. `names` has the name of each disk of the settings, in their order. Nothing is used after the call returns.
 *
 * Call it with SIGTERM blocked, and before the server forks or fills its memory. It does nothing without systemd or
 * without root, and a failure is only logged. A server that a system service started stays in that service, whose
 * author decides when it ends.
 *
 * Returns a descriptor that must stay open for as long as the server lives, or -1.
 */
int daemon_enter_scopes(const struct settings *settings, const struct run_folder *folder, const struct disk_name *names,
                        bool in_background);

/*
 * Sends standard error to systemd's journal, and returns an empty path. Where there is no journal, it uses the file
 * NAME.log in the run folder, and returns the path of that file.
 */
struct run_path daemon_open_log(const struct run_folder *folder, const char *name);

/* Removes the log file unless it holds a warning, so that short-lived disks leave none. The path may be empty. */
void daemon_close_log(const struct run_path *path);

/*
 * Changes to the root folder, so that the folder in which the command ran is not kept busy. The process stays where it
 * is if the run folder's path is relative, or if a store is remote, since its URI may name files by relative paths.
 * The keeper and each worker call it, and may have threads.
 */
void daemon_leave_folder(const struct settings *settings, const struct run_folder *folder);

/*
 * Tells the command that the server has started, and sets *report_fd to -1. The command prints whatever is written to
 * the stream that is returned. That is NULL after a failure; in either case, pass it to daemon_report_end.
 */
FILE *daemon_report_begin(int *report_fd);

/* Returns false if the report did not arrive, which means that the command was interrupted and has gone. */
bool daemon_report_end(FILE *report);

/* Makes the command fail with this error, and sets *report_fd to -1. It does nothing if a report was made before. */
void daemon_report_failure(int *report_fd, int error, const struct failure *failure);

/* A server that outlives the command which starts it, and tells that command how the start went. */
#pragma once

#include "server/frontend/frontend.h"
#include "server/ipc/ipc.h"

/*
 * In the command, returns once the server has reported, with *report_fd at -1. In the server it returns 0 at once.
 * The server has a session of its own, unless an automounter started it. Of the command's descriptors it keeps those
 * that the settings name, and standard error until background_open_log.
 */
int background_fork(const struct settings *settings, int *report_fd, struct failure *failure);

typedef bool descriptor_test(int fd, const void *context);

/* Closes every descriptor above standard error for which `is_kept` is false. */
void background_close_descriptors(descriptor_test *is_kept, const void *context);

/* Lets go of all three standard streams. Returns whether standard error now leads to the journal. */
bool background_log_to_journal(void);

/* Sends standard error to the journal, or without one to a file, whose path it returns; "" stands for none. */
struct run_path background_open_log(const struct disk_table *disk_table);

/* Removes the file if nothing was written to it. */
void background_close_log(const struct run_path *path);

/* Stops keeping the command's folder busy, unless a remote store may name files in it. Call it once all is open. */
void background_leave_folder(const struct disk_table *disk_table);

/* Closes the descriptor. `ways` announce a success. Returns false if the command was interrupted, and has gone. */
bool background_report(int *report_fd, const struct verdict *verdict, const struct ways *ways);

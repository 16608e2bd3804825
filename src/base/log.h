/* Messages for the person who runs the program. Only the server and the commands print. */
#pragma once

/*
 * Writes "weir: MESSAGE\n" to standard error in one piece, whatever other threads and processes write there. Control
 * characters are escaped, so a file name cannot forge a line or drive the terminal. A message that does not fit in
 * PIPE_BUF ends in "...". errno is kept.
 */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

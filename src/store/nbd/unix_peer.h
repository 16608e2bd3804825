/* What the kernel knows about the other end of a connected Unix socket. */
#pragma once

/*
 * Returns 1 while any process has the other end open, even if it has shut it down, and 0 after that. Returns a negative
 * errno for a socket of another family, and where the kernel has no sock_diag(7) or forbids it.
 */
int unix_peer_is_open(int socket_fd);

/* The fixed newstyle handshake. */
#pragma once

#include "export/nbd/connection.h"

/* Takes one step. The handshake has succeeded once the connection has a export. */
enum nbd_step nbd_handshake_step(struct nbd_connection *connection);

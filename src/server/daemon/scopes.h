/*
 * A server's place among systemd's units. docs/guide/systemd.md has the user's side.
 *
 * A login session is frozen before a suspend, and a session or a mount unit is killed when its stop times out. So the
 * server moves to weir-server-NAME-PID.scope, which a shutdown leaves alone until it kills all that is left.
 *
 * The order of the shutdown hangs on a second scope, weir-guard-NAME-PID.scope, around the process of guard.h. What
 * the stores need is not stopped until that process ends. Being a separate process, it can end, and let the shutdown
 * go on, while the server still serves a device that nothing but the rest of the shutdown will free.
 */
#pragma once

#include "runtime/runtime.h"

/*
 * Call it before the server forks or fills its memory. It does nothing without systemd or without root, and a failure
 * is only logged. A server that a system service started stays in that service, whose author decides its life.
 */
void scopes_enter(const struct disk_table *disk_table, bool in_background);

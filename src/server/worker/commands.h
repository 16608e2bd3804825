/* What the control socket can be asked. */
#pragma once

#include "server/control/control.h"

/* For the `control` of a struct served_disk. */
void commands_handle(struct control_client *client, json_t *request);

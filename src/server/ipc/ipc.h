#pragma once

#include "server/ipc/channel.h"
#include "server/ipc/descriptor_store.h"

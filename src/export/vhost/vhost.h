#pragma once

#include "export/vhost/server.h"

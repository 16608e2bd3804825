#pragma once

#include "runtime/run_folder/run_folder.h"

/* The NBD URI of an export on that socket, for the caller to free; NULL if it has none, or when out of memory. */
char *uri_of_export(const struct listener *listener, const char *export_name, bool tls);

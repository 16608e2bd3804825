/* Disks' statuses in the text format of Prometheus. docs/reference/monitoring.md lists the metrics. */
#pragma once

#include <jansson.h>

void prometheus_print(const json_t *statuses);

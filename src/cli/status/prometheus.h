/* Prints an array of disks' statuses in the text format of Prometheus. */
#pragma once

#include <jansson.h>

void prometheus_print(const json_t *statuses);

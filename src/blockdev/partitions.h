/* The partitions of an attached disk, as devices of their own. The kernel removes them with the disk's device. */
#pragma once

/*
 * Makes them appear, if the kernel found none by itself: it may be built without a parser for this kind of table.
 * A partition that cannot be added gets a warning, since the whole device works without it.
 */
void partitions_add_missing(const char *device);

/* The ways in that a server has. Each call goes to all of them; way_in.h says where and when. */
#pragma once

#include "server/frontend/ops.h"

enum { WAYS_MAX = 8 };

struct ways {
    struct way_in all[WAYS_MAX];
    unsigned count, open_count;
    struct way_in *attaching; /* the one that needs errands, or NULL */
};

/* Whatever these two return, end with ways_release, and with ways_halt and ways_close. */
int ways_take(struct ways *ways, const struct disk_table *disk_table, struct failure *failure);
int ways_open(struct ways *ways, const struct way_in_worker *worker, struct failure *failure);

/* Only with an `attaching`. */
int ways_attach(struct ways *ways, struct failure *failure);
int ways_detach(struct ways *ways, struct failure *failure);
int ways_detach_for_good(struct ways *ways, struct failure *failure);

void ways_announce(const struct ways *ways, FILE *out);
void ways_describe(const struct ways *ways, unsigned disk_index, json_t *status);
void ways_quiesce(struct ways *ways, uint64_t deadline_ns);
void ways_drop_disk(struct ways *ways, unsigned disk_index);
void ways_release_disk(struct ways *ways, unsigned disk_index);
void ways_halt(struct ways *ways);
void ways_close(struct ways *ways);
void ways_release(struct ways *ways);

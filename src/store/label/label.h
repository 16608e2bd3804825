/* The format of the label at the end of each member of a stripe. docs/reference/formats.md has its bytes. */
#pragma once

#include "store/store.h"

#include <stdbool.h>

enum {
    LABEL_BLOCK_BYTES = 4096, /* a member's last whole block; the label is its first sector, so that it cannot tear */
    LABEL_BYTES = 512,
    LABEL_ID_BYTES = 16,
};

#define LABEL_MAX_STRIPE_BYTES (UINT64_C(1) << 30)

struct label {
    uint8_t set_id[LABEL_ID_BYTES];
    unsigned index, count;
    bool complete; /* every member had its label when this one was written */
    uint64_t stripe_bytes;
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS]; /* whole stores, labels included; 0 from `count` on */
};

enum label_state { LABEL_ABSENT, LABEL_VALID, LABEL_NEWER, LABEL_DAMAGED };

/* Where the label is, and so how much room there is for data. The store has at least LABEL_BLOCK_BYTES. */
uint64_t label_offset(uint64_t store_bytes);

bool label_member_fits(uint64_t store_bytes, uint64_t stripe_bytes);

void label_encode(const struct label *label, uint8_t bytes[LABEL_BYTES]);

/* Takes any bytes. A valid label describes a layout that layout_init accepts. */
enum label_state label_decode(const uint8_t bytes[LABEL_BYTES], struct label *label);

#pragma once

#include "core/cache/interface.h"

static inline void frame_list_init(struct frame_list *list, struct frame_use *uses, enum frame_chain chain)
{
    *list = (struct frame_list){uses, chain, NO_FRAME, NO_FRAME, 0};
}

/* Finds the label of a stripe's member that has grown, and so no longer has its label at its end. */
#pragma once

#include "store/label/label.h"
#include "store/store.h"

/*
 * Looks at the places where the store is likely to have ended before: the end of its last data, and round sizes. Only a
 * complete label that lies where it says it does counts. Returns 1 if there is one, 0 if not, or a negative errno.
 */
int label_search(struct sync_store *store, struct label *label, struct failure *failure);

/* Finding the word that somebody meant to type. */
#pragma once

/* Set `typed`, zero the rest, and offer each candidate. `best` stays NULL unless one is close. */
struct spelling {
    const char *typed;
    const char *best;
    unsigned best_distance;
};

void spelling_offer(struct spelling *spelling, const char *candidate);

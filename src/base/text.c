/* Small jobs on text: suggesting a word for a mistyped one, and escaping for a URI. */
#include "base/base.h"

#include <string.h>
#include <strings.h>

enum { WORD_MAX = 32, LEAST_PART = 3 };

/* How many insertions, deletions, replacements and swaps of neighbours turn one into the other. */
static unsigned edit_distance(const char *from, size_t from_length, const char *to, size_t to_length)
{
    unsigned cost[WORD_MAX + 1][WORD_MAX + 1];
    for (unsigned i = 0; i <= from_length; i++) {
        for (unsigned j = 0; j <= to_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            unsigned replacing = cost[i - 1][j - 1] + (strncasecmp(&from[i - 1], &to[j - 1], 1) != 0);
            unsigned least = MIN(replacing, MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
                least = MIN(least, cost[i - 2][j - 2] + 1);
            cost[i][j] = least;
        }
    }
    return cost[from_length][to_length];
}

void spelling_offer(struct spelling *spelling, const char *candidate)
{
    size_t typed_length = strlen(spelling->typed), length = strlen(candidate);
    if (typed_length > WORD_MAX || length > WORD_MAX)
        return;
    unsigned distance = edit_distance(spelling->typed, typed_length, candidate, length);
    bool is_close =
        distance <= MAX(1, length / 3) || (typed_length >= LEAST_PART && strcasestr(candidate, spelling->typed));
    if (is_close && (!spelling->best || distance < spelling->best_distance)) {
        spelling->best = candidate;
        spelling->best_distance = distance;
    }
}

void percent_encode(FILE *stream, const char *text)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~/:";
    for (; *text; text++)
        (void)fprintf(stream, strchr(plain, *text) ? "%c" : "%%%02X", (unsigned char)*text);
}

/* The model of a store's cost, as the pacer uses it. */
#pragma once

#include "store/pacing/pacing.h"

/* The model takes each read to be this long. */
#define COST_READ_BYTES 4096.0

uint64_t sample_bytes_per_second(const struct work_sample *sample);

/*
 * The rate to believe after a sample. A large rise is believed at once. Only half of a small one is, as it may be no
 * more than completions that came in a bunch. A fall is believed slowly, and only if the store had enough to do.
 */
uint64_t cost_follow_rate(uint64_t known, uint64_t seen, bool was_full);

/* Learns from a sample of the usual writes. Returns whether the next sample should be a trial. */
bool cost_learn(struct cost_model *model, const struct work_sample *sample, uint64_t latency_ns, uint64_t now_ns);

/* Learns from the trial that cost_learn asked for. It is ignored if its writes were not shorter, or too few. */
void cost_learn_from_trial(struct cost_model *model, const struct work_sample *trial, uint64_t jitter_ns,
                           uint64_t now_ns);

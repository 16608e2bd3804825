/* Threads that make a store's blocking calls. Private to the file store. */
#pragma once

#include "store/file/target.h"

struct file_pool;

/* `finished` is posted to the loop when there is something to collect. Returns 0 or a negative errno. */
int file_pool_create(const struct file_target *target, unsigned thread_count, struct loop *loop,
                     struct loop_task *finished, struct file_pool **pool);

void file_pool_submit(struct file_pool *pool, struct file_request *request);

/* Appends the requests that have ended, with `error` set. */
void file_pool_collect(struct file_pool *pool, struct file_requests *finished);

/* Waits for the calls under way and forgets the rest. */
void file_pool_destroy(struct file_pool *pool);

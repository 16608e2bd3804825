/* The wire form of replies to requests. */
#pragma once

#include "export/nbd/wire.h"

#include <stdbool.h>

struct extent;
struct nbd_connection;
struct nbd_request;

enum { NBD_MAX_DATA_HEADER_BYTES = NBD_CHUNK_BYTES + 8 };

/* A whole reply that carries no data, or the end of a structured read that failed. `error` is 0 or a negative errno. */
void nbd_reply_status(struct nbd_connection *connection, const struct nbd_request *request, int error);

void nbd_reply_extents(struct nbd_connection *connection, const struct nbd_request *request,
                       const struct extent *extents, uint32_t count);

/* What goes before a read's data. Each returns the address after what it wrote. */
uint8_t *nbd_reply_put_simple(uint8_t *at, const struct nbd_request *request, int error);
uint8_t *nbd_reply_put_data_chunk(uint8_t *at, const struct nbd_request *request, uint32_t start, uint32_t length);

/* NBD's fixed newstyle handshake: the greeting, and the options with which a client chooses an export and its terms. */
#include "export/nbd/connection.h"

#include <errno.h>
#include <string.h>

_Static_assert(NBD_OPTION_BYTES + NBD_MAX_OPTION_BYTES <= NBD_LEAN_STEP_BYTES, "an option is parsed all at once");

static const char allocation_context[] = "base:allocation";

/* An option being read. Reading past its end gives zeroes and sets `malformed`. */
struct option {
    struct nbd_connection *connection;
    uint32_t code;
    const uint8_t *rest;
    uint32_t rest_bytes;
    bool malformed;
};

struct text {
    const uint8_t *bytes;
    uint32_t length;
};

static const uint8_t *take(struct option *option, uint32_t length)
{
    option->malformed |= length > option->rest_bytes;
    if (option->malformed)
        return NULL;
    option->rest += length;
    option->rest_bytes -= length;
    return option->rest - length;
}

static uint16_t take16(struct option *option)
{
    const uint8_t *bytes = take(option, 2);
    return bytes ? wire_get16(bytes) : 0;
}

static uint32_t take32(struct option *option)
{
    const uint8_t *bytes = take(option, 4);
    return bytes ? wire_get32(bytes) : 0;
}

static struct text take_text(struct option *option)
{
    uint32_t length = take32(option);
    option->malformed |= length > NBD_MAX_STRING_BYTES;
    const uint8_t *bytes = take(option, length);
    return (struct text){bytes, bytes ? length : 0};
}

static bool text_is(struct text text, const char *string)
{
    return text.length == strlen(string) && (text.length == 0 || memcmp(text.bytes, string, text.length) == 0);
}

/* Adds a reply that ends in `string`, and returns where the fixed_bytes before that go. */
static uint8_t *reply(const struct option *option, uint32_t type, uint32_t fixed_bytes, const char *string)
{
    uint32_t string_bytes = (uint32_t)strlen(string);
    uint8_t *at = nbd_output_text(option->connection, NBD_OPTION_REPLY_BYTES + fixed_bytes + string_bytes);
    at = wire_put64(at, NBD_OPTION_REPLY_MAGIC);
    at = wire_put32(at, option->code);
    at = wire_put32(at, type);
    at = wire_put32(at, fixed_bytes + string_bytes);
    mempcpy(at + fixed_bytes, string, string_bytes);
    return at;
}

static void acknowledge(const struct option *option)
{
    reply(option, NBD_REP_ACK, 0, "");
}

static void refuse(const struct option *option, enum nbd_refusal refusal, const char *why)
{
    reply(option, NBD_REP_ERROR_BIT | refusal, 0, why);
}

/* Refuses the option unless it has been read exactly to its end. */
static bool check_form(const struct option *option)
{
    bool good = !option->malformed && option->rest_bytes == 0;
    if (!good)
        refuse(option, NBD_ERR_INVALID, "the option's contents do not match its length");
    return good;
}

/* The caller holds the server's lock. */
static struct nbd_export *find_export(const struct nbd_thread *thread, struct text name)
{
    struct nbd_export *export;
    TAILQ_FOREACH (export, &thread->server->exports, link)
        if (!export->is_withdrawn && ((name.length == 0 && export->is_default) || text_is(name, export->name)))
            return export;
    return NULL;
}

/* For an option that has been read to its end. Refuses it if it is malformed or names no export. */
static struct nbd_export *require_export(const struct option *option, struct text name)
{
    if (!check_form(option))
        return NULL;
    struct nbd_export *export = find_export(option->connection->thread, name);
    if (!export)
        refuse(option, NBD_ERR_UNKNOWN, "no disk has that name; \"nbdinfo --list\" shows the names");
    return export;
}

static bool takes_clients(const struct nbd_export *export)
{
    return atomic_load(&export->abandoned_count) < NBD_MAX_ABANDONED;
}

static uint8_t *put_size_and_flags(uint8_t *at, const struct nbd_connection *connection, const struct disk *disk)
{
    uint16_t flags = NBD_FLAG_HAS_FLAGS | NBD_FLAG_SEND_FLUSH | NBD_FLAG_CAN_MULTI_CONN | NBD_FLAG_SEND_CACHE;
    if (disk_is_read_only(disk))
        flags |= NBD_FLAG_READ_ONLY;
    else
        flags |= NBD_FLAG_SEND_FUA | NBD_FLAG_SEND_TRIM | NBD_FLAG_SEND_WRITE_ZEROES | NBD_FLAG_SEND_FAST_ZERO;
    if (connection->terms.structured)
        flags |= NBD_FLAG_SEND_DF;
    return wire_put16(wire_put64(at, disk_size(disk)), flags);
}

static void finish(struct nbd_connection *connection, struct nbd_export *export)
{
    loop_set_timer(connection->thread->loop, &connection->handshake.deadline, NEVER_NS);
    connection->export = export;
    atomic_fetch_add(&export->connection_count, 1);
    connection->terms.size_bytes = disk_size(export->disk);
    connection->terms.read_only = disk_is_read_only(export->disk);
    connection->terms.allocation = connection->handshake.context_export_id == export->id;
    connection->phase = NBD_PHASE_REQUESTS;
}

/* The only way to refuse this old option is to hang up. */
static void handle_export_name(struct option *option)
{
    struct nbd_connection *connection = option->connection;
    struct nbd_export *export = find_export(connection->thread, (struct text){option->rest, option->rest_bytes});
    if (!export || !takes_clients(export)) {
        connection->phase = NBD_PHASE_LEAVING;
        return;
    }
    size_t padding_bytes = connection->handshake.no_zeroes ? 0 : 124;
    uint8_t *at = nbd_output_text(connection, 8 + 2 + padding_bytes);
    memset(put_size_and_flags(at, connection, export->disk), 0, padding_bytes);
    finish(connection, export);
}

static void handle_abort(struct option *option)
{
    acknowledge(option);
    option->connection->phase = NBD_PHASE_LEAVING;
}

static void handle_list(struct option *option)
{
    if (!check_form(option))
        return;
    const struct nbd_export *export;
    TAILQ_FOREACH (export, &option->connection->thread->server->exports, link)
        if (!export->is_withdrawn)
            wire_put32(reply(option, NBD_REP_SERVER, 4, export->name), (uint32_t)strlen(export->name));
    acknowledge(option);
}

static void handle_info_or_go(struct option *option)
{
    struct text name = take_text(option);
    bool wants_name = false;
    for (unsigned count = take16(option); count > 0 && !option->malformed; count--)
        wants_name |= take16(option) == NBD_INFO_NAME;
    struct nbd_export *export = require_export(option, name);
    if (!export)
        return;
    if (option->code == NBD_OPT_GO && !takes_clients(export)) {
        refuse(option, NBD_ERR_POLICY, "the disk's store has not answered earlier clients; see \"weir status\"");
        return;
    }

    uint8_t *at = wire_put16(reply(option, NBD_REP_INFO, 2 + 8 + 2, ""), NBD_INFO_EXPORT);
    put_size_and_flags(at, option->connection, export->disk);
    if (wants_name)
        wire_put16(reply(option, NBD_REP_INFO, 2, export->name), NBD_INFO_NAME);
    at = wire_put16(reply(option, NBD_REP_INFO, 2 + 3 * 4, ""), NBD_INFO_BLOCK_SIZE);
    at = wire_put32(at, export->least_block_bytes);
    at = wire_put32(at, NBD_PAGE_BYTES);
    wire_put32(at, NBD_MAX_PAYLOAD_BYTES);
    acknowledge(option);
    if (option->code == NBD_OPT_GO)
        finish(option->connection, export);
}

static void handle_structured_reply(struct option *option)
{
    if (!check_form(option))
        return;
    option->connection->terms.structured = true;
    acknowledge(option);
}

static void handle_meta_context(struct option *option)
{
    struct nbd_connection *connection = option->connection;
    bool listing = option->code == NBD_OPT_LIST_META_CONTEXT;
    if (!listing && !connection->terms.structured) {
        refuse(option, NBD_ERR_INVALID, "ask for structured replies first");
        return;
    }
    struct text name = take_text(option);
    uint32_t count = take32(option);
    bool matched = listing && count == 0;
    for (; count > 0 && !option->malformed; count--) {
        struct text query = take_text(option);
        matched |= text_is(query, allocation_context) || (listing && text_is(query, "base:"));
    }
    const struct nbd_export *export = require_export(option, name);
    if (!export)
        return;
    if (matched)
        wire_put32(reply(option, NBD_REP_META_CONTEXT, 4, allocation_context), listing ? 0 : NBD_ALLOCATION_CONTEXT_ID);
    if (matched && !listing)
        connection->handshake.context_export_id = export->id;
    acknowledge(option);
}

/* The protocol says to forget what was agreed before TLS. Here nothing was, since every other option was refused. */
static void handle_starttls(struct option *option)
{
    struct nbd_connection *connection = option->connection;
    if (!connection->thread->tls) {
        refuse(option, NBD_ERR_UNSUP, "this server was started without --tls-certificates or --tls-psk");
    } else if (connection->transport.secure) {
        refuse(option, NBD_ERR_INVALID, "TLS is already in use");
    } else if (check_form(option)) {
        acknowledge(option);
        connection->phase = NBD_PHASE_TLS;
    }
}

static bool needs_tls_first(const struct nbd_connection *connection, uint32_t code)
{
    return connection->thread->tls && !connection->transport.secure && code != NBD_OPT_STARTTLS &&
           code != NBD_OPT_ABORT;
}

static void (*const handlers[])(struct option *option) = {
    [NBD_OPT_EXPORT_NAME] = handle_export_name,
    [NBD_OPT_ABORT] = handle_abort,
    [NBD_OPT_LIST] = handle_list,
    [NBD_OPT_STARTTLS] = handle_starttls,
    [NBD_OPT_INFO] = handle_info_or_go,
    [NBD_OPT_GO] = handle_info_or_go,
    [NBD_OPT_STRUCTURED_REPLY] = handle_structured_reply,
    [NBD_OPT_LIST_META_CONTEXT] = handle_meta_context,
    [NBD_OPT_SET_META_CONTEXT] = handle_meta_context,
};

static enum nbd_step take_option(struct nbd_connection *connection)
{
    struct nbd_input *input = &connection->input;
    if (input->length < NBD_OPTION_BYTES)
        return NBD_STEP_NEEDS_INPUT;
    uint32_t code = wire_get32(input->bytes + 8);
    uint32_t length = wire_get32(input->bytes + 12);
    bool too_long = length > NBD_MAX_OPTION_BYTES;
    bool premature = needs_tls_first(connection, code);
    if (wire_get64(input->bytes) != NBD_OPTION_MAGIC || ((too_long || premature) && code == NBD_OPT_EXPORT_NAME)) {
        connection->phase = NBD_PHASE_LEAVING;
        return NBD_STEP_MADE;
    }
    if (!too_long && input->length < NBD_OPTION_BYTES + length)
        return NBD_STEP_NEEDS_INPUT;

    nbd_input_consume(input, NBD_OPTION_BYTES);
    connection->handshake.skip_bytes = length;
    if (code == NBD_OPT_SET_META_CONTEXT) /* even if it fails, it cancels the earlier selection */
        connection->handshake.context_export_id = 0;
    struct option option = {.connection = connection, .code = code, .rest = input->bytes, .rest_bytes = length};
    if (premature) {
        refuse(&option, NBD_ERR_TLS_REQD, "this server requires TLS; connect with an nbds URI");
    } else if (code >= COUNT_OF(handlers) || !handlers[code]) {
        refuse(&option, NBD_ERR_UNSUP, "this server does not have that option");
    } else if (too_long) {
        refuse(&option, NBD_ERR_TOO_BIG, "the option is longer than 12 KiB");
    } else {
        pthread_mutex_lock(&connection->thread->server->lock);
        handlers[code](&option);
        pthread_mutex_unlock(&connection->thread->server->lock);
        nbd_input_consume(input, length);
        connection->handshake.skip_bytes = 0;
    }
    return NBD_STEP_MADE;
}

static enum nbd_step skip_payload(struct nbd_connection *connection)
{
    uint32_t length = (uint32_t)MIN(connection->input.length, connection->handshake.skip_bytes);
    if (length == 0)
        return NBD_STEP_NEEDS_INPUT;
    nbd_input_consume(&connection->input, length);
    connection->handshake.skip_bytes -= length;
    return NBD_STEP_MADE;
}

static enum nbd_step greet(struct nbd_connection *connection)
{
    uint8_t *at = nbd_output_text(connection, 8 + 8 + 2);
    at = wire_put64(at, NBD_GREETING_MAGIC);
    at = wire_put64(at, NBD_OPTION_MAGIC);
    wire_put16(at, NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES);
    connection->phase = NBD_PHASE_CLIENT_FLAGS;
    return NBD_STEP_MADE;
}

static enum nbd_step take_client_flags(struct nbd_connection *connection)
{
    if (connection->input.length < 4)
        return NBD_STEP_NEEDS_INPUT;
    uint32_t flags = wire_get32(connection->input.bytes);
    nbd_input_consume(&connection->input, 4);
    connection->handshake.no_zeroes = flags & NBD_FLAG_NO_ZEROES;
    bool known = !(flags & ~(uint32_t)(NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES));
    connection->phase = known ? NBD_PHASE_OPTIONS : NBD_PHASE_LEAVING;
    return NBD_STEP_MADE;
}

static enum nbd_step secure(struct nbd_connection *connection)
{
    /* Plaintext that came behind STARTTLS could be anybody's, and must never pass for the client's first words. */
    connection->broken |= connection->input.length > 0;
    nbd_output_flush(connection);
    if (!nbd_output_is_open(connection))
        return NBD_STEP_WAITS;
    int error = nbd_transport_secure(&connection->transport, connection->thread->tls);
    if (error) {
        connection->broken = error != -EAGAIN;
        return NBD_STEP_WAITS;
    }
    connection->phase = NBD_PHASE_OPTIONS;
    return NBD_STEP_MADE;
}

enum nbd_step nbd_handshake_step(struct nbd_connection *connection)
{
    if (connection->phase == NBD_PHASE_TLS)
        return secure(connection);
    if (connection->phase == NBD_PHASE_NEW)
        return greet(connection);
    if (connection->phase == NBD_PHASE_CLIENT_FLAGS)
        return take_client_flags(connection);
    return connection->handshake.skip_bytes ? skip_payload(connection) : take_option(connection);
}

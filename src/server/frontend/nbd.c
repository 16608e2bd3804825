/* NBD as a way in. The keeper holds the listening sockets; connections end with their worker. */
#include "export/nbd/nbd.h"
#include "config/config.h"
#include "server/frontend/activation.h"
#include "server/frontend/ops.h"
#include "server/frontend/uri.h"

#include <stdlib.h>

enum { HANDED_OVER_MAX = 16, LISTENERS_MAX = HANDED_OVER_MAX + 2 };

struct nbd_held {
    struct listener listeners[LISTENERS_MAX];
    unsigned count;
    bool activated;
    struct nbd_tls *tls;
};

static int load_tls(struct nbd_held *held, const struct settings *settings, struct failure *failure)
{
    if (settings->tls_certificates_path)
        return nbd_tls_load_certificates(settings->tls_certificates_path, &held->tls, failure);
    return settings->tls_psk_path ? nbd_tls_load_keys(settings->tls_psk_path, &held->tls, failure) : 0;
}

static int take_nbd(struct way_in *way, struct failure *failure)
{
    const struct disk_table *disk_table = way->disk_table;
    const struct settings *settings = disk_table->settings;
    struct nbd_held *held = way->held = calloc(1, sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    int error = load_tls(held, settings, failure);
    if (error)
        return error;
    int handed_over =
        activation_take(held->listeners, HANDED_OVER_MAX, settings_allow_remote_clients(settings), failure);
    if (handed_over < 0)
        return handed_over;
    held->count = (unsigned)handed_over;
    held->activated = handed_over > 0;

    if (settings->socket_path || !(settings->listen_text || held->activated)) {
        struct run_path usual = run_folder_path(&disk_table->folder, disk_table->disks[0].claim.name.text,
                                                disk_table->disk_count > 1 ? ".shared.nbd" : ".nbd");
        error = listener_open_unix(&held->listeners[held->count], &disk_table->folder,
                                   settings->socket_path ? settings->socket_path : usual.text, failure);
        if (error)
            return error;
        held->count++;
    }
    if (settings->listen_text) {
        error = listener_open_tcp(&held->listeners[held->count], settings->listen_addresses, settings->listen_text,
                                  failure);
        if (error)
            return error;
        held->count++;
    }
    return 0;
}

static int open_nbd(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    const struct nbd_held *held = way->held;
    const struct engine *engine = worker->engine;
    struct nbd_export *exports = calloc(engine->disk_thread_count, sizeof *exports);
    if (!exports)
        return fail_out_of_memory(failure);
    const struct settings *settings = way->disk_table->settings;
    for (unsigned i = 0; i < engine->disk_thread_count; i++)
        exports[i] = (struct nbd_export){
            .name = engine->disk_threads[i].name,
            .disk = engine->disk_threads[i].disk,
            .allowance_bytes = footprint_client_bytes(settings, settings->memory_bytes),
            /* libnbd refuses to send what is below the minimum, so that is raised only if the user asked. */
            .least_block_bytes = settings->disks[i].sector_bytes,
        };
    const struct nbd_server_config config = {
        .exports = exports,
        .export_count = engine->disk_thread_count,
        .loops = engine->loops,
        .loop_count = engine->loop_count,
        .tls = held->tls,
    };
    struct nbd_server *server = NULL;
    int error = nbd_server_create(&config, &server, failure);
    free(exports);
    way->serving = server;

    for (unsigned i = 0; i < held->count && !error; i++)
        error = nbd_server_listen(server, held->listeners[i].fd, failure);
    return error;
}

static json_t *list_uris(const struct way_in *way, unsigned disk_index)
{
    const struct nbd_held *held = way->held;
    json_t *uris = json_array();
    for (unsigned i = 0; i < held->count; i++) {
        char *uri = uri_of_export(&held->listeners[i], way->disk_table->disks[disk_index].claim.name.text, held->tls);
        json_array_append_new(uris, json_string(uri));
        free(uri);
    }
    return uris;
}

static void announce_nbd(const struct way_in *way, FILE *out)
{
    /* Whoever made the socket knows where it is, and standard output may be theirs: nbdcopy writes the disk to it. */
    if (((const struct nbd_held *)way->held)->activated)
        return;
    for (unsigned disk = 0; disk < way->disk_table->disk_count; disk++) {
        json_t *uris = list_uris(way, disk);
        for (size_t i = 0; i < json_array_size(uris); i++)
            (void)fprintf(out, "%s\n", json_string_value(json_array_get(uris, i)));
        json_decref(uris);
    }
}

static void describe_nbd(const struct way_in *way, unsigned disk_index, json_t *status)
{
    json_object_set_new(status, "uris", list_uris(way, disk_index));
    json_object_set_new(status, "connections", json_integer(nbd_server_connection_count(way->serving)));
    const struct nbd_held *held = way->held;
    if (!held->tls)
        return;
    const char *cause;
    json_object_set_new(status, "tls_refusals", json_integer(nbd_tls_refusals(held->tls, &cause)));
    json_object_set_new(status, "tls_last_refusal", json_pack("s?", cause));
}

static void drop_nbd_disk(struct way_in *way, unsigned disk_index)
{
    nbd_server_withdraw(way->serving, disk_index);
}

static void close_nbd(struct way_in *way)
{
    if (way->serving)
        nbd_server_destroy(way->serving);
}

static void release_nbd(struct way_in *way)
{
    struct nbd_held *held = way->held;
    if (!held)
        return;
    nbd_tls_free(held->tls);
    for (unsigned i = 0; i < held->count; i++)
        listener_close(&held->listeners[i]);
    free(held);
}

const struct way_in_ops way_nbd = {
    .take = take_nbd,
    .open = open_nbd,
    .announce = announce_nbd,
    .describe = describe_nbd,
    .drop_disk = drop_nbd_disk,
    .close = close_nbd,
    .release = release_nbd,
};

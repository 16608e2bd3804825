/*
 * The frontend for NBD. The keeper holds the listening sockets, which all disks share; connections end with a worker.
 */
#include "export/nbd/nbd.h"
#include "config/config.h"
#include "server/frontend/ops.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

enum { HANDED_OVER_MAX = 16, LISTENERS_MAX = HANDED_OVER_MAX + 2 };

struct nbd_held {
    struct listener listeners[LISTENERS_MAX];
    unsigned count;
    bool activated;
    disk_id default_disk; /* for clients that give no name; 0 for none */
    struct nbd_tls *tls;
};

union address {
    struct sockaddr any;
    struct sockaddr_un local;
    struct sockaddr_storage room; /* it also leaves a zero after the longest path */
};

static int check_socket(int fd, bool exposed, struct failure *failure)
{
    union address address = {.room = {0}};
    if (sd_is_socket(fd, AF_UNSPEC, SOCK_STREAM, true) <= 0 ||
        getsockname(fd, &address.any, &(socklen_t){sizeof address}) < 0)
        return fail(failure, ENOTSOCK,
                    "descriptor %d of LISTEN_FDS is not a listening stream socket; use ListenStream= and Accept=no",
                    fd);
    if (!exposed && !socket_address_is_local(&address.any))
        return fail(failure, EINVAL,
                    "anyone who can reach the socket of LISTEN_FDS could use the disk; bind it to 127.0.0.1, or add "
                    "--tls-certificates, --tls-psk or --insecure");
    return 0;
}

/* NULL for TCP, and for an abstract name. */
static char *path_of(int fd)
{
    union address address = {.room = {0}};
    if (getsockname(fd, &address.any, &(socklen_t){sizeof address}) < 0 || address.any.sa_family != AF_UNIX ||
        !address.local.sun_path[0])
        return NULL;
    return strndup(address.local.sun_path, sizeof address.local.sun_path);
}

/*
 * Takes the listening sockets that systemd handed over, or a client that started the server, as nbdcopy does. Returns
 * how many listeners it filled in, 0 without LISTEN_FDS, or a negative errno. Closing them removes no file. `exposed`
 * lets them reach beyond loopback.
 */
static int take_handed_over(struct listener *listeners, unsigned room, bool exposed, struct failure *failure)
{
    int count = sd_listen_fds(true);
    if (count < 0)
        return fail(failure, EBADF, "cannot take the sockets of LISTEN_FDS: %s; unset it", strerror(-count));
    if ((unsigned)count > room)
        return fail(failure, EMFILE, "LISTEN_FDS hands over %d sockets; give at most %u", count, room);
    for (int i = 0; i < count; i++) {
        int error = check_socket(SD_LISTEN_FDS_START + i, exposed, failure);
        if (error)
            return error;
    }
    for (int i = 0; i < count; i++)
        listeners[i] = (struct listener){.fd = SD_LISTEN_FDS_START + i, .path = path_of(SD_LISTEN_FDS_START + i)};
    return count;
}

static int load_tls(struct nbd_held *held, const struct settings *settings, struct failure *failure)
{
    const char *path = settings->tls_certificates_path ? settings->tls_certificates_path : settings->tls_psk_path;
    if (!path)
        return 0;
    struct path_text full = settings_path_from_start(settings, path);
    return settings->tls_certificates_path ? nbd_tls_load_certificates(full.text, &held->tls, failure)
                                           : nbd_tls_load_keys(full.text, &held->tls, failure);
}

static int take_nbd(struct frontend *frontend, struct failure *failure)
{
    const struct settings *settings = disk_table_settings(frontend->table);
    const struct run_folder *folder = disk_table_folder(frontend->table);
    struct nbd_held *held = frontend->held = calloc(1, sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    int error = load_tls(held, settings, failure);
    if (error)
        return error;
    int handed_over =
        take_handed_over(held->listeners, HANDED_OVER_MAX, settings_allow_remote_clients(settings), failure);
    if (handed_over < 0)
        return handed_over;
    held->count = (unsigned)handed_over;
    held->activated = handed_over > 0;
    /* Only a disk that starts alone is the default. A client that gives no name must not get a disk by accident. */
    held->default_disk = settings->disk_count == 1 ? disk_entry_id(disk_table_first(frontend->table)) : 0;

    if (settings->socket_path || !(settings->listen_text || held->activated)) {
        struct run_path usual = run_folder_path(folder, disk_entry_name(disk_table_first(frontend->table)),
                                                disk_table_count(frontend->table) > 1 ? ".shared.nbd" : ".nbd");
        error = listener_open_unix(&held->listeners[held->count], folder,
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

/* Keys are not handed over. The reader loads them from their files again. */
static void hand_over_nbd(struct handover *handover, struct frontend *frontend)
{
    struct nbd_held *held = frontend->held = handover_object(handover, frontend->held, sizeof *held);
    if (!held)
        return;
    HANDOVER_VALUE(handover, "activated", held->activated);
    HANDOVER_VALUE(handover, "default disk", held->default_disk);
    HANDOVER_VALUE(handover, "count", held->count);
    for (unsigned i = 0; i < MIN(held->count, LISTENERS_MAX); i++) {
        handover_enter(handover, "%u", i);
        listener_hand_over(handover, "listener", &held->listeners[i]);
        handover_leave(handover);
    }
    struct failure failure;
    if (handover_is_reading(handover) && load_tls(held, disk_table_settings(frontend->table), &failure) < 0)
        handover_fail(handover, failure.text);
}

static int open_nbd(struct frontend *frontend, struct failure *failure)
{
    const struct nbd_held *held = frontend->held;
    const struct nbd_server_config config = {
        .loops = engine_loops(frontend->engine),
        .loop_count = engine_loop_count(frontend->engine),
        .tls = held->tls,
    };
    struct nbd_server *server = NULL;
    int error = nbd_server_create(&config, &server, failure);
    frontend->serving = server;
    for (unsigned i = 0; i < held->count && !error; i++)
        error = nbd_server_listen(server, held->listeners[i].fd, failure);
    return error;
}

static bool put_tcp_uri(FILE *out, int fd, const char *export_name)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    if (getsockname(fd, (struct sockaddr *)&address, &length) < 0 ||
        (address.ss_family != AF_INET && address.ss_family != AF_INET6) ||
        getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    bool bracketed = address.ss_family == AF_INET6;
    (void)fputs(bracketed ? "://[" : "://", out);
    percent_encode(out, host);
    (void)fprintf(out, "%s:%s/%s", bracketed ? "]" : "", port, export_name);
    return true;
}

/* Returns a string for the caller to free, or NULL if the socket has no URI or there is no memory. */
static char *uri_of_export(const struct listener *listener, const char *export_name, bool tls)
{
    char *uri = NULL;
    size_t length;
    FILE *out = open_memstream(&uri, &length);
    if (!out)
        return NULL;
    (void)fputs(tls ? "nbds" : "nbd", out);
    bool complete = true;
    if (listener->path) {
        (void)fprintf(out, "+unix:///%s?socket=", export_name);
        percent_encode(out, listener->path);
    } else {
        complete = put_tcp_uri(out, listener->fd, export_name);
    }
    if (fclose(out) == 0 && complete)
        return uri;
    free(uri);
    return NULL;
}

static json_t *list_uris(const struct frontend *frontend, const struct disk_entry *entry)
{
    const struct nbd_held *held = frontend->held;
    json_t *uris = json_array();
    for (unsigned i = 0; i < held->count; i++) {
        char *uri = uri_of_export(&held->listeners[i], disk_entry_name(entry), held->tls);
        json_array_append_new(uris, json_string(uri));
        free(uri);
    }
    return uris;
}

static void announce_nbd(const struct frontend *frontend, FILE *out)
{
    /* Whoever made the socket knows where it is, and standard output may be theirs: nbdcopy writes the disk to it. */
    if (((const struct nbd_held *)frontend->held)->activated)
        return;
    DISK_TABLE_FOREACH (entry, frontend->table) {
        json_t *uris = list_uris(frontend, entry);
        for (size_t i = 0; i < json_array_size(uris); i++)
            (void)fprintf(out, "%s\n", json_string_value(json_array_get(uris, i)));
        json_decref(uris);
    }
}

static void describe_nbd(const struct frontend *frontend, const struct frontend_disk *disk, json_t *status)
{
    json_object_set_new(status, "uris", list_uris(frontend, disk->entry));
    json_object_set_new(status, "connections", json_integer(nbd_server_connection_count(frontend->serving)));
    const struct nbd_held *held = frontend->held;
    if (!held->tls)
        return;
    const char *cause;
    json_object_set_new(status, "tls_refusals", json_integer(nbd_tls_refusals(held->tls, &cause)));
    json_object_set_new(status, "tls_last_refusal", json_pack("s?", cause));
}

static int add_nbd_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    const struct settings *settings = disk_table_settings(frontend->table);
    const struct nbd_export_config config = {
        .name = disk_entry_name(disk->entry),
        .disk = disk_thread_disk(disk->thread),
        .is_default = disk_entry_id(disk->entry) == ((const struct nbd_held *)frontend->held)->default_disk,
        .allowance_bytes = footprint_client_bytes(settings, settings->memory_bytes),
        /* libnbd refuses to send what is below the minimum, so that is raised only if the user asked. */
        .least_block_bytes = disk_entry_settings(disk->entry)->sector_bytes,
    };
    struct nbd_export *export = NULL;
    int error = nbd_export_add(frontend->serving, &config, &export, failure);
    disk->serving = export;
    return error;
}

static void withdraw_nbd_disk(struct frontend_disk *disk)
{
    nbd_export_withdraw(disk->serving);
}

static bool nbd_disk_is_idle(const struct frontend_disk *disk)
{
    return nbd_export_is_idle(disk->serving);
}

/* If the export is not idle then the loops have stopped, and nbd_server_destroy frees it with its connections. */
static void close_nbd_disk(struct frontend *frontend, struct frontend_disk *disk)
{
    (void)frontend;
    if (nbd_export_is_idle(disk->serving))
        nbd_export_remove(disk->serving);
}

static void close_nbd(struct frontend *frontend)
{
    if (frontend->serving)
        nbd_server_destroy(frontend->serving);
}

static void release_nbd(struct frontend *frontend)
{
    struct nbd_held *held = frontend->held;
    if (!held)
        return;
    nbd_tls_free(held->tls);
    for (unsigned i = 0; i < held->count; i++)
        listener_close(&held->listeners[i]);
    free(held);
}

const struct frontend_ops frontend_nbd = {
    .name = "nbd",
    .take = take_nbd,
    .hand_over = hand_over_nbd,
    .open = open_nbd,
    .announce = announce_nbd,
    .describe = describe_nbd,
    .add_disk = add_nbd_disk,
    .withdraw_disk = withdraw_nbd_disk,
    .disk_is_idle = nbd_disk_is_idle,
    .close_disk = close_nbd_disk,
    .close = close_nbd,
    .release = release_nbd,
};

#include "export/nbd/server.h"

#include "base/base.h"
#include "export/nbd/connection.h"
#include "export/nbd/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEEP_CONNECTIONS = 16 }; /* those that come later get the kernel's usual socket buffers */

struct listener {
    struct nbd_server *server;
    struct acceptor acceptor;
    SLIST_ENTRY(listener) link;
};

struct nbd_server {
    struct nbd_target *targets;
    struct nbd_worker *workers;
    unsigned worker_count;
    SLIST_HEAD(, listener) listeners;
};

unsigned nbd_server_connection_count(const struct nbd_server *server)
{
    unsigned count = 0;
    for (unsigned i = 0; i < server->worker_count; i++)
        count += atomic_load(&server->workers[i].connection_count);
    return count;
}

static struct nbd_worker *least_busy_worker(struct nbd_server *server)
{
    struct nbd_worker *best = &server->workers[0];
    for (unsigned i = 1; i < server->worker_count; i++)
        if (atomic_load(&server->workers[i].connection_count) < atomic_load(&best->connection_count))
            best = &server->workers[i];
    return best;
}

void nbd_server_adopt(struct nbd_server *server, int fd)
{
    unsigned count = nbd_server_connection_count(server);
    if (count >= NBD_MAX_CONNECTIONS)
        close(fd);
    else
        nbd_connection_open(least_busy_worker(server), fd, count < DEEP_CONNECTIONS);
}

static void admit(struct acceptor *acceptor, int fd)
{
    nbd_server_adopt(CONTAINER_OF(acceptor, struct listener, acceptor)->server, fd);
}

int nbd_server_listen(struct nbd_server *server, int listening_fd, struct failure *failure)
{
    int flags = fcntl(listening_fd, F_GETFL);
    if (flags < 0 || fcntl(listening_fd, F_SETFL, flags | O_NONBLOCK) < 0)
        return fail(failure, errno, "cannot accept NBD clients: %s", strerror(errno));
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return fail(failure, ENOMEM, "cannot accept NBD clients: out of memory");
    *listener = (struct listener){.server = server, .acceptor.admit = admit};
    int error = acceptor_open(&listener->acceptor, server->workers[0].loop, listening_fd);
    if (error) {
        free(listener);
        return fail(failure, -error, "cannot accept NBD clients: %s", strerror(-error));
    }
    SLIST_INSERT_HEAD(&server->listeners, listener, link);
    return 0;
}

static void dismiss_clients(struct loop_task *task)
{
    struct nbd_worker *worker = CONTAINER_OF(task, struct nbd_worker, dismissal);
    struct nbd_connection *connection;
    pthread_mutex_lock(&worker->lock);
    LIST_FOREACH (connection, &worker->connections, link) {
        if (connection->target && connection->target->is_withdrawn) {
            connection->broken = true;
            nbd_connection_schedule(connection);
        }
    }
    pthread_mutex_unlock(&worker->lock);
}

void nbd_server_withdraw(struct nbd_server *server, unsigned export_index)
{
    server->targets[export_index].is_withdrawn = true;
    for (unsigned i = 0; i < server->worker_count; i++)
        loop_post(server->workers[i].loop, &server->workers[i].dismissal);
}

int nbd_server_create(const struct nbd_server_config *config, struct nbd_server **server, struct failure *failure)
{
    for (unsigned i = 0; i < config->export_count; i++)
        if (strlen(config->exports[i].name) > NBD_MAX_STRING_BYTES)
            return fail(failure, ENAMETOOLONG, "cannot export \"%.32s...\": NBD names have at most %d bytes",
                        config->exports[i].name, NBD_MAX_STRING_BYTES);

    struct nbd_server *made = calloc(1, sizeof *made);
    if (made) {
        made->targets = calloc(MAX(config->export_count, 1), sizeof *made->targets);
        made->workers = calloc(config->loop_count, sizeof *made->workers);
    }
    if (!made || !made->targets || !made->workers) {
        nbd_server_destroy(made);
        return fail(failure, ENOMEM, "cannot start the NBD server: out of memory");
    }
    for (unsigned i = 0; i < config->export_count; i++) {
        const struct nbd_export *export = &config->exports[i];
        made->targets[i] = (struct nbd_target){
            .name = export->name,
            .disk = export->disk,
            .allowance_bytes = export->allowance_bytes ? export->allowance_bytes : NBD_ALLOWANCE_BYTES,
            .least_block_bytes = MAX(export->least_block_bytes, 1),
            .is_withdrawn = !export->disk,
        };
    }
    made->worker_count = config->loop_count;
    for (unsigned i = 0; i < config->loop_count; i++) {
        struct nbd_worker *worker = &made->workers[i];
        worker->loop = config->loops[i];
        worker->tls = config->tls;
        worker->targets = made->targets;
        worker->target_count = config->export_count;
        worker->dismissal.run = dismiss_clients;
        pthread_mutex_init(&worker->lock, NULL);
        nbd_batch_init(&worker->batch);
    }
    *server = made;
    return 0;
}

void nbd_server_destroy(struct nbd_server *server)
{
    if (!server)
        return;
    for (struct listener *listener = SLIST_FIRST(&server->listeners), *next; listener; listener = next) {
        next = SLIST_NEXT(listener, link);
        acceptor_close(&listener->acceptor);
        free(listener);
    }
    for (unsigned i = 0; i < server->worker_count; i++) {
        struct nbd_worker *worker = &server->workers[i];
        while (!LIST_EMPTY(&worker->connections))
            nbd_connection_destroy(LIST_FIRST(&worker->connections));
        pthread_mutex_destroy(&worker->lock);
        free(worker->receive_buffer);
    }
    free(server->workers);
    free(server->targets);
    free(server);
}

/* The server as a whole: its exports, its listening sockets, and which thread gets each new client. */
#include "export/nbd/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE_BUFFER_CONNECTIONS = 16 }; /* those that come later get the kernel's usual socket buffers */

struct nbd_listener {
    struct nbd_server *server;
    struct acceptor acceptor;
    SLIST_ENTRY(nbd_listener) link;
};

unsigned nbd_server_connection_count(const struct nbd_server *server)
{
    unsigned count = 0;
    for (unsigned i = 0; i < server->thread_count; i++)
        count += atomic_load(&server->threads[i].connection_count);
    return count;
}

static struct nbd_thread *least_busy_thread(struct nbd_server *server)
{
    struct nbd_thread *best = &server->threads[0];
    for (unsigned i = 1; i < server->thread_count; i++)
        if (atomic_load(&server->threads[i].connection_count) < atomic_load(&best->connection_count))
            best = &server->threads[i];
    return best;
}

void nbd_server_adopt(struct nbd_server *server, int fd)
{
    unsigned count = nbd_server_connection_count(server);
    if (count >= NBD_MAX_CONNECTIONS)
        close(fd);
    else
        nbd_connection_open(least_busy_thread(server), fd, count < LARGE_BUFFER_CONNECTIONS);
}

static void admit(struct acceptor *acceptor, int fd)
{
    nbd_server_adopt(CONTAINER_OF(acceptor, struct nbd_listener, acceptor)->server, fd);
}

int nbd_server_listen(struct nbd_server *server, int listening_fd, struct failure *failure)
{
    int flags = fcntl(listening_fd, F_GETFL);
    if (flags < 0 || fcntl(listening_fd, F_SETFL, flags | O_NONBLOCK) < 0)
        return fail(failure, errno, "cannot accept NBD clients: %s", strerror(errno));
    struct nbd_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return fail(failure, ENOMEM, "cannot accept NBD clients: out of memory");
    *listener = (struct nbd_listener){.server = server, .acceptor.admit = admit};
    int error = acceptor_open(&listener->acceptor, server->threads[0].loop, listening_fd);
    if (error) {
        free(listener);
        return fail(failure, -error, "cannot accept NBD clients: %s", strerror(-error));
    }
    SLIST_INSERT_HEAD(&server->listeners, listener, link);
    return 0;
}

static void dismiss_clients(struct loop_task *task)
{
    struct nbd_thread *thread = CONTAINER_OF(task, struct nbd_thread, dismissal);
    struct nbd_connection *connection;
    pthread_mutex_lock(&thread->lock);
    LIST_FOREACH (connection, &thread->connections, link) {
        if (connection->export && connection->export->is_withdrawn) {
            connection->broken = true;
            nbd_connection_schedule(connection);
        }
    }
    pthread_mutex_unlock(&thread->lock);
}

int nbd_export_add(struct nbd_server *server, const struct nbd_export_config *config, struct nbd_export **export,
                   struct failure *failure)
{
    if (strlen(config->name) > NBD_MAX_STRING_BYTES)
        return fail(failure, ENAMETOOLONG, "cannot export \"%.32s...\": NBD names have at most %d bytes", config->name,
                    NBD_MAX_STRING_BYTES);
    struct nbd_export *made = malloc(sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    *made = (struct nbd_export){
        .server = server,
        .id = ++server->last_export_id,
        .name = config->name,
        .disk = config->disk,
        .is_default = config->is_default,
        .allowance_bytes = config->allowance_bytes ? config->allowance_bytes : NBD_ALLOWANCE_BYTES,
        .least_block_bytes = MAX(config->least_block_bytes, 1),
    };
    pthread_mutex_lock(&server->lock);
    TAILQ_INSERT_TAIL(&server->exports, made, link);
    pthread_mutex_unlock(&server->lock);
    *export = made;
    return 0;
}

/* A handshake either finds the export withdrawn, or has joined it before its own thread runs the dismissal. */
void nbd_export_withdraw(struct nbd_export *export)
{
    struct nbd_server *server = export->server;
    pthread_mutex_lock(&server->lock);
    export->is_withdrawn = true;
    pthread_mutex_unlock(&server->lock);
    for (unsigned i = 0; i < server->thread_count; i++)
        loop_post(server->threads[i].loop, &server->threads[i].dismissal);
}

bool nbd_export_is_idle(const struct nbd_export *export)
{
    return export->is_withdrawn && export->connection_count == 0;
}

void nbd_export_remove(struct nbd_export *export)
{
    ASSERT(nbd_export_is_idle(export));
    ASSERT(export->held_bytes == 0);
    pthread_mutex_lock(&export->server->lock);
    TAILQ_REMOVE(&export->server->exports, export, link);
    pthread_mutex_unlock(&export->server->lock);
    free(export);
}

int nbd_server_create(const struct nbd_server_config *config, struct nbd_server **server, struct failure *failure)
{
    ASSERT(config->loop_count > 0);
    struct nbd_server *made = calloc(1, sizeof *made);
    if (made)
        made->threads = calloc(config->loop_count, sizeof *made->threads);
    if (!made || !made->threads) {
        free(made);
        return fail(failure, ENOMEM, "cannot start the NBD server: out of memory");
    }
    pthread_mutex_init(&made->lock, NULL);
    TAILQ_INIT(&made->exports);
    made->thread_count = config->loop_count;
    for (unsigned i = 0; i < config->loop_count; i++) {
        struct nbd_thread *thread = &made->threads[i];
        thread->server = made;
        thread->loop = config->loops[i];
        thread->tls = config->tls;
        thread->dismissal.run = dismiss_clients;
        pthread_mutex_init(&thread->lock, NULL);
        nbd_batch_init(&thread->batch);
    }
    *server = made;
    return 0;
}

void nbd_server_destroy(struct nbd_server *server)
{
    if (!server)
        return;
    for (struct nbd_listener *listener = SLIST_FIRST(&server->listeners), *next; listener; listener = next) {
        next = SLIST_NEXT(listener, link);
        acceptor_close(&listener->acceptor);
        free(listener);
    }
    for (unsigned i = 0; i < server->thread_count; i++) {
        struct nbd_thread *thread = &server->threads[i];
        while (!LIST_EMPTY(&thread->connections))
            nbd_connection_destroy(LIST_FIRST(&thread->connections));
        pthread_mutex_destroy(&thread->lock);
        free(thread->receive_buffer);
    }
    for (struct nbd_export *export = TAILQ_FIRST(&server->exports), *next; export; export = next) {
        next = TAILQ_NEXT(export, link);
        free(export);
    }
    pthread_mutex_destroy(&server->lock);
    free(server->threads);
    free(server);
}

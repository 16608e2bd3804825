#include "server/frontend/uri.h"

#include "base/base.h"

#include <stdio.h>
#include <stdlib.h>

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

char *uri_of_export(const struct listener *listener, const char *export_name, bool tls)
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

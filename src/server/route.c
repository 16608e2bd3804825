#include "server/route.h"

#include "base/macros.h"
#include "device/mounting.h"

#include <errno.h>
#include <string.h>

static const struct route *const routes[] = {
    &route_ublk,
    &route_fuse,
    &route_kernel,
};

const struct route *route_at(size_t index)
{
    return index < COUNT_OF(routes) ? routes[index] : NULL;
}

const struct route *route_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(name, routes[i]->name) == 0)
            return routes[i];
    return NULL;
}

bool route_device_exists(const struct attachment *attachment)
{
    const struct route *route = route_find(attachment->route);
    return route && route->exists(attachment);
}

void route_cut_off(const struct attachment *attachment)
{
    const struct route *route = route_find(attachment->route);
    if (route && route->cut_off)
        route->cut_off(attachment);
}

int route_take_down(const struct attachment *attachment, bool force, struct failure *failure)
{
    if (!route_device_exists(attachment))
        return 0;
    int unmounted = mounting_unmount(attachment, force, failure);
    if (unmounted < 0)
        return unmounted;
    int error = force ? 0 : mounting_check_unused(attachment, failure);
    if (!error)
        error = route_find(attachment->route)->remove(attachment, force, failure);

    /* Only the unmount can show that a device has another user. */
    struct failure second;
    if (error && unmounted && !force && mounting_mount(attachment, &second) < 0) {
        struct failure first = *failure;
        return fail(failure, EBUSY, "%s; it is left unmounted: %s", first.text, second.text);
    }
    return error;
}

#include "server/frontend/driver.h"

#include "base/base.h"
#include "blockdev/blockdev.h"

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

static int remove_device(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    int error = force ? 0 : mounting_check_unused(attachment, failure);
    return error ? error : route_find(attachment->route)->remove(attachment, force, loss, failure);
}

/* The kernel reports a loss only once, so it must be passed on even beside a refusal. */
static int add_loss(int error, const struct failure *loss, struct failure *failure)
{
    if (!loss->text[0])
        return error;
    if (!error) {
        *failure = *loss;
        return ROUTE_LOST_WRITES;
    }
    struct failure refusal = *failure;
    return fail(failure, -error, "%s; also, %s", refusal.text, loss->text);
}

int route_take_down(const struct attachment *attachment, bool force, struct failure *failure)
{
    if (!route_device_exists(attachment))
        return 0;
    struct failure loss = {""};
    int unmounted = mounting_unmount(attachment, force, &loss, failure);
    int error = unmounted < 0 ? unmounted : remove_device(attachment, force, &loss, failure);

    /* Only the unmount can show that a device has another user. */
    struct failure second;
    if (error && unmounted > 0 && !force && mounting_mount(attachment, &second) < 0) {
        struct failure first = *failure;
        error = fail(failure, EBUSY, "%s; it is left unmounted: %s", first.text, second.text);
    }
    return add_loss(error, &loss, failure);
}

int route_take_down_for_good(struct attachment *attachment, struct failure *failure)
{
    if (!route_device_exists(attachment))
        return 0;
    struct failure loss = {""};
    int error = mounting_unmount(attachment, false, &loss, failure);
    if (error >= 0) {
        attachment->directory[0] = '\0';
        error = remove_device(attachment, false, &loss, failure);
    }
    return add_loss(error, &loss, failure);
}

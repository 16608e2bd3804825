#include "server/frontend/driver.h"

#include "base/base.h"
#include "blockdev/blockdev.h"

#include <errno.h>
#include <string.h>

static const struct driver *const drivers[] = {
    &driver_ublk,
    &driver_fuse,
    &driver_kernel,
};

const struct driver *driver_at(size_t index)
{
    return index < COUNT_OF(drivers) ? drivers[index] : NULL;
}

const struct driver *driver_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(drivers); i++)
        if (strcmp(name, drivers[i]->name) == 0)
            return drivers[i];
    return NULL;
}

bool driver_device_exists(const struct attachment *attachment)
{
    const struct driver *driver = driver_find(attachment->driver);
    return driver && driver->exists(attachment);
}

void driver_cut_off(const struct attachment *attachment)
{
    const struct driver *driver = driver_find(attachment->driver);
    if (driver && driver->cut_off)
        driver->cut_off(attachment);
}

static int remove_device(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    int error = force ? 0 : mounting_check_unused(attachment, failure);
    return error ? error : driver_find(attachment->driver)->remove(attachment, force, loss, failure);
}

/* The kernel reports a loss only once, so it must be passed on even beside a refusal. */
static int add_loss(int error, const struct failure *loss, struct failure *failure)
{
    if (!loss->text[0])
        return error;
    if (!error) {
        *failure = *loss;
        return DRIVER_LOST_WRITES;
    }
    struct failure refusal = *failure;
    return fail(failure, -error, "%s; also, %s", refusal.text, loss->text);
}

int driver_take_down(const struct attachment *attachment, bool force, struct failure *failure)
{
    if (!driver_device_exists(attachment))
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

int driver_take_down_for_good(struct attachment *attachment, struct failure *failure)
{
    if (!driver_device_exists(attachment))
        return 0;
    struct failure loss = {""};
    int error = mounting_unmount(attachment, false, &loss, failure);
    if (error >= 0) {
        attachment->directory[0] = '\0';
        error = remove_device(attachment, false, &loss, failure);
    }
    return add_loss(error, &loss, failure);
}

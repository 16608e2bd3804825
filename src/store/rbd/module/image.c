/* Joins the cluster as Ceph's own tools would, and opens the image. */
#include "store/rbd/module/image.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What Ceph's own tools take from CEPH_ARGS before they make a client, and librados does not. */
struct early_arguments {
    char user[RBD_PART_BYTES], cluster[RBD_PART_BYTES];
    const char *conf;
};

static void take_argument(struct early_arguments *early, const char *option, const char *value)
{
    if (!strcmp(option, "--id") || !strcmp(option, "--user") || !strcmp(option, "-i"))
        (void)snprintf(early->user, sizeof early->user, "client.%s", value);
    else if (!strcmp(option, "--name") || !strcmp(option, "-n"))
        (void)snprintf(early->user, sizeof early->user, "%s", value);
    else if (!strcmp(option, "--cluster"))
        (void)snprintf(early->cluster, sizeof early->cluster, "%s", value);
    else if (!strcmp(option, "--conf") || !strcmp(option, "-c"))
        early->conf = value;
}

static void read_arguments(struct early_arguments *early, char *words)
{
    const char *previous = "";
    for (char *rest, *word = strtok_r(words, " \t", &rest); word; word = strtok_r(NULL, " \t", &rest)) {
        take_argument(early, previous, word);
        previous = word;
        char *equals = strchr(word, '=');
        if (equals) {
            *equals = '\0';
            take_argument(early, word, equals + 1);
            previous = "";
        }
    }
}

static int configure(struct image *image, const struct early_arguments *early, struct failure *failure)
{
    const char *text = image->remote->text;
    int error = rados_create2(&image->cluster, early->cluster, early->user, 0);
    if (error)
        return fail(failure, EIO, "cannot open %s as %s: %s; correct CEPH_ARGS", text, early->user, strerror(-error));
    const char *conf = early->conf ? early->conf : getenv("CEPH_CONF");
    error = rados_conf_read_file(image->cluster, conf);
    /* CEPH_ARGS may say all that is needed. */
    if (error && (conf || error != -ENOENT))
        return fail(failure, EIO, "cannot open %s: cannot read Ceph's configuration, %s: %s; correct it or CEPH_CONF",
                    text, conf ? conf : "ceph.conf", strerror(-error));
    error = rados_conf_parse_env(image->cluster, NULL);
    if (error)
        return fail(failure, EIO, "cannot open %s: Ceph does not take CEPH_ARGS: %s; correct it", text,
                    strerror(-error));

    /* A write that has timed out may still land, on top of a later one. */
    static const char *const settings[][2] = {{"rbd_cache", "false"}, {"rados_osd_op_timeout", "0"}};
    for (size_t i = 0; i < COUNT_OF(settings) && !error; i++)
        error = rados_conf_set(image->cluster, settings[i][0], settings[i][1]);
    return error ? fail(failure, EIO, "cannot open %s: librbd refuses Weir's settings: %s", text, strerror(-error)) : 0;
}

static int join_cluster(struct image *image, struct failure *failure)
{
    struct early_arguments early = {.user = "client.admin", .cluster = "ceph"};
    const char *arguments = getenv("CEPH_ARGS");
    char *words = strdup(arguments ? arguments : "");
    if (!words)
        return fail_out_of_memory(failure);
    read_arguments(&early, words);
    int error = configure(image, &early, failure);
    free(words);
    if (error)
        return error;
    error = rados_connect(image->cluster);
    if (error)
        return fail(failure, EIO,
                    "cannot open %s: cannot join its cluster as %s: %s; check the monitors and the keyring in "
                    "ceph.conf, CEPH_CONF or CEPH_ARGS",
                    image->remote->text, early.user, strerror(-error));
    return 0;
}

static int find_image(struct image *image, struct failure *failure)
{
    const struct rbd_name *name = &image->remote->name;
    const char *text = image->remote->text;
    int error = rados_ioctx_create(image->cluster, name->pool, &image->pool);
    if (error == -ENOENT)
        return fail(failure, ENOENT, "cannot open %s: there is no such pool; \"ceph osd pool ls\" lists them", text);
    if (!error) {
        rados_ioctx_set_namespace(image->pool, name->space);
        error = (image->remote->read_only ? rbd_open_read_only : rbd_open)(image->pool, name->image, &image->handle,
                                                                           name->snapshot[0] ? name->snapshot : NULL);
    }
    if (error == -ENOENT)
        return fail(failure, ENOENT, "cannot open %s: there is no such %s", text,
                    name->snapshot[0] ? "snapshot; \"rbd snap ls\" lists them" : "image; make it with \"rbd create\"");
    if (error)
        return fail(failure, EIO, "cannot open %s: %s; check that the Ceph user has \"profile rbd\" for the pool", text,
                    strerror(-error));
    return 0;
}

/* The prefix of its objects tells an image from an earlier one of the same name. */
static int measure(const struct image *image, struct rbd_shape *shape, struct failure *failure)
{
    char cluster_id[RBD_ADDRESS_BYTES];
    char prefix[RBD_ADDRESS_BYTES];
    int error = rbd_get_size(image->handle, &shape->size_bytes);
    if (!error)
        error = rbd_get_block_name_prefix(image->handle, prefix, sizeof prefix);
    if (!error)
        error = MIN(rados_cluster_fsid(image->cluster, cluster_id, sizeof cluster_id), 0);
    if (error)
        return fail(failure, EIO, "cannot find the size of %s: %s", image->remote->text, strerror(-error));
    (void)snprintf(shape->identity, sizeof shape->identity, "%s (%s in %s)", image->remote->text, prefix, cluster_id);
    return 0;
}

int image_open(struct image *image, struct rbd_shape *shape, struct failure *failure)
{
    int error = join_cluster(image, failure);
    if (!error)
        error = find_image(image, failure);
    return error ? error : measure(image, shape, failure);
}

void image_close(struct image *image)
{
    (void)rbd_close(image->handle);
    rados_ioctx_destroy(image->pool);
    rados_shutdown(image->cluster);
}

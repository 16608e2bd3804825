#include "blockdev/internal.h"

#include "blockdev/tuning.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Real stacks are a few layers high. Loop devices are matched by name, so a cycle is not impossible. */
enum { MAX_HEIGHT = 16 };

struct walk {
    layer_visitor *visit;
    void *context;
    int error;
};

/* Adds the sysfs folders that match to `found`. */
static void find_folders(struct walk *walk, const char *pattern, glob_t *found)
{
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): only GLOB_TILDE is */
    int result = glob(pattern, GLOB_ONLYDIR | (found->gl_pathv ? GLOB_APPEND : 0), NULL, found);
    if (result != 0 && result != GLOB_NOMATCH)
        walk->error = -ENOMEM;
}

static bool is_loop_on(const char *name, const struct layer *below)
{
    struct attribute file = tuning_read(name, "loop/backing_file");
    file.text[strcspn(file.text, "\n")] = '\0';
    return strcmp(file.text, below->path) == 0;
}

static bool find_layer(const char *name, struct layer *layer)
{
    (void)snprintf(layer->path, sizeof layer->path, "/dev/%s", name);
    struct attribute numbers = tuning_read(name, "dev");
    char *colon;
    unsigned major_number = (unsigned)strtoul(numbers.text, &colon, 10);
    if (*colon != ':')
        return false;
    layer->number = makedev(major_number, (unsigned)strtoul(colon + 1, NULL, 10));
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_HEIGHT bounds it */
static void walk_from(struct walk *walk, const char *name, unsigned height)
{
    struct layer layer;
    bool exists = find_layer(name, &layer);
    if (height == MAX_HEIGHT || (!exists && height == 0))
        walk->error = exists ? -ELOOP : -ENODEV;
    if (height == MAX_HEIGHT || !exists)
        return;

    /* A partition's folder is inside its disk's, and has the disk's name at the start of its own. */
    glob_t above = {0};
    char pattern[PATH_MAX];
    (void)snprintf(pattern, sizeof pattern, "/sys/class/block/%s/%s*", name, name);
    find_folders(walk, pattern, &above);
    (void)snprintf(pattern, sizeof pattern, "/sys/class/block/%s/holders/*", name);
    find_folders(walk, pattern, &above);

    /* A loop device does not claim the device under it, so it is not among the holders. */
    size_t first_loop = above.gl_pathc;
    find_folders(walk, "/sys/block/loop*", &above);

    for (size_t i = 0; i < above.gl_pathc; i++) {
        const char *upper = basename(above.gl_pathv[i]);
        if (i < first_loop || is_loop_on(upper, &layer))
            walk_from(walk, upper, height + 1);
    }
    globfree(&above);
    walk->visit(&layer, walk->context);
}

int layers_walk(const char *device, layer_visitor *visit, void *context)
{
    struct walk walk = {visit, context, 0};
    walk_from(&walk, basename(device), 0);
    return walk.error;
}

int layer_open(const struct layer *layer)
{
    struct stat node;
    if (stat(layer->path, &node) == 0 && (!S_ISBLK(node.st_mode) || node.st_rdev != layer->number))
        return -ENOENT;
    int fd = open(layer->path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? -errno : fd;
}

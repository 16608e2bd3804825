#include "device/filesystem.h"

#include "base/macros.h"
#include "device/program.h"

#include <blkid.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { RECIPE_WORDS = 8 };

/*
 * None discards the device first: a new disk is blank, and on an old one a discard may mean writing zeroes over all of
 * it. In memory, nothing survives the crash that a journal is for, and nobody needs blocks kept back for root.
 */
static const struct recipe {
    const char *type, *package;
    const char *command[RECIPE_WORDS], *in_memory[RECIPE_WORDS];
    const char *options_in_memory;
} recipes[] = {
    {"ext4",
     "e2fsprogs",
     {"mkfs.ext4", "-q", "-F", "-b4096", "-Enodiscard,lazy_itable_init=1"},
     {"-m0", "-O^has_journal,^resize_inode"},
     ",noinit_itable"},
    {"xfs", "xfsprogs", {"mkfs.xfs", "-q", "-f", "-K"}, {"-s", "size=4096"}, ",logbsize=256k"},
};

/* The first if `type` is NULL. */
static const struct recipe *find_recipe(const char *type)
{
    for (size_t i = 0; i < COUNT_OF(recipes); i++)
        if (!type || strcmp(type, recipes[i].type) == 0)
            return &recipes[i];
    return NULL;
}

const char *filesystem_find_type(const char *name)
{
    const struct recipe *recipe = find_recipe(name);
    return recipe ? recipe->type : NULL;
}

struct contents {
    enum { BLANK, FILESYSTEM, OTHER } kind;
    char type[32];
    char description[80];
};

/* Returns a descriptor, or a negative errno and no probe. */
static int open_probe(const char *device, int flags, blkid_probe *probe)
{
    int fd = open(device, flags | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    *probe = blkid_new_probe();
    if (!*probe || blkid_probe_set_device(*probe, fd, 0, 0) < 0) {
        blkid_free_probe(*probe);
        *probe = NULL;
        close(fd);
        return -EIO;
    }
    blkid_probe_set_superblocks_flags(*probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_USAGE | BLKID_SUBLKS_MAGIC |
                                                  BLKID_SUBLKS_BADCSUM);
    blkid_probe_enable_partitions(*probe, true);
    blkid_probe_set_partitions_flags(*probe, BLKID_PARTS_MAGIC | BLKID_PARTS_FORCE_GPT);
    return fd;
}

static void describe(blkid_probe probe, struct contents *contents)
{
    const char *type = "unknown", *usage = "";
    contents->kind = OTHER;
    if (blkid_probe_lookup_value(probe, "TYPE", &type, NULL) < 0) {
        blkid_probe_lookup_value(probe, "PTTYPE", &type, NULL);
        (void)snprintf(contents->description, sizeof contents->description, "a partition table (%.31s)", type);
        return;
    }
    blkid_probe_lookup_value(probe, "USAGE", &usage, NULL);
    if (strcmp(usage, "filesystem") == 0)
        contents->kind = FILESYSTEM;
    (void)snprintf(contents->type, sizeof contents->type, "%s", type);
    (void)snprintf(contents->description, sizeof contents->description, "%s (%.31s)",
                   contents->kind == FILESYSTEM ? "a file system" : "a signature", type);
}

static int examine(const char *device, struct contents *contents)
{
    enum { FOUND = 0, NOTHING = 1, AMBIVALENT = -2 };
    blkid_probe probe = NULL;
    int fd = open_probe(device, O_RDONLY, &probe);
    if (!probe)
        return fd;
    int result = blkid_do_safeprobe(probe);
    if (result == FOUND)
        describe(probe, contents);
    else if (result == AMBIVALENT)
        *contents = (struct contents){.kind = OTHER, .description = "several signatures"};
    blkid_free_probe(probe);
    close(fd);
    return result == FOUND || result == NOTHING || result == AMBIVALENT ? 0 : -EIO;
}

/* mkfs leaves some signatures where they are, and the next mount could then not tell which is meant. */
static int wipe(const char *device)
{
    blkid_probe probe = NULL;
    int fd = open_probe(device, O_RDWR, &probe);
    if (!probe)
        return fd;
    int error = 0;
    while (!error && blkid_do_probe(probe) == 0)
        error = blkid_do_wipe(probe, false) < 0 ? -EIO : 0;
    blkid_free_probe(probe);
    close(fd);
    return error;
}

static int run_mkfs(const struct recipe *recipe, const char *device, const struct filesystem_disk *disk,
                    struct failure *failure)
{
    const char *words[2 * RECIPE_WORDS] = {0};
    size_t count = 0;
    for (const char *const *word = recipe->command; *word; word++)
        words[count++] = *word;
    for (const char *const *word = recipe->in_memory; disk->in_memory && *word; word++)
        words[count++] = *word;
    words[count] = device;

    struct failure cause;
    int error = program_run(words, &cause);
    if (error == -ENOENT)
        return fail(failure, ENOENT, "cannot format %s: %s is missing; install %s", disk->description, words[0],
                    recipe->package);
    return error ? fail(failure, EIO, "cannot format %s: %s", disk->description, cause.text) : 0;
}

static int check_existing(const struct contents *contents, const struct device_settings *settings, const char *disk,
                          struct failure *failure)
{
    if (contents->kind == BLANK)
        return fail(failure, ENODATA, "%s has no file system; add --mkfs to make one, over whatever data is there",
                    disk);
    if (contents->kind == OTHER)
        return fail(
            failure, EEXIST,
            "%s holds %s and cannot be mounted; use \"weir attach\" to reach it, or erase it with --mkfs --force", disk,
            contents->description);
    if (settings->filesystem && strcmp(settings->filesystem, contents->type) != 0)
        return fail(failure, EEXIST, "%s holds %s, not %s; leave --fs out to mount it, or erase it with --mkfs --force",
                    disk, contents->type, settings->filesystem);
    return 0;
}

static int format(const char *device, struct contents *contents, const struct device_settings *settings,
                  const struct filesystem_disk *disk, struct failure *failure)
{
    if (contents->kind != BLANK && !settings->force)
        return fail(failure, EEXIST, "%s already holds %s; leave --mkfs out to keep it, or add --force to erase it",
                    disk->description, contents->description);
    const struct recipe *recipe = find_recipe(settings->filesystem);
    (void)snprintf(contents->type, sizeof contents->type, "%s", recipe->type);
    int error = contents->kind == BLANK ? 0 : wipe(device);
    if (error)
        return fail(failure, EIO, "cannot erase the signatures on %s: %s", disk->description, strerror(-error));
    return run_mkfs(recipe, device, disk, failure);
}

/* The others refuse to mount with the option. */
static bool takes_discard(const char *type)
{
    static const char *const types[] = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    return false;
}

int filesystem_prepare(struct attachment *attachment, const struct device_settings *settings,
                       const struct filesystem_disk *disk, struct failure *failure)
{
    struct contents contents = {.kind = BLANK};
    int error = disk->is_new ? 0 : examine(attachment->device, &contents);
    if (error)
        return fail(failure, EIO, "cannot read %s to see what it holds: %s", disk->description, strerror(-error));
    error = disk->is_new || settings->mkfs ? format(attachment->device, &contents, settings, disk, failure)
                                           : check_existing(&contents, settings, disk->description, failure);
    if (error)
        return error;

    /* The user's options come last, and so win. */
    (void)snprintf(attachment->filesystem, sizeof attachment->filesystem, "%s", contents.type);
    (void)snprintf(attachment->options, sizeof attachment->options, "%s%s%s%s%s", disk->read_only ? "ro" : "rw",
                   !disk->read_only && takes_discard(contents.type) ? ",discard" : "",
                   disk->in_memory ? find_recipe(contents.type)->options_in_memory : "",
                   settings->options[0] ? "," : "", settings->options);
    return 0;
}

int filesystem_furnish(const struct device_settings *settings, const struct filesystem_disk *disk,
                       struct failure *failure)
{
    const char *path = settings->directory;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return fail(failure, EIO, "cannot open %s after mounting it: %s", path, strerror(errno));
    /* No fsck will ever need it, and programs such as initdb want an empty folder. */
    if (disk->in_memory)
        (void)unlinkat(fd, "lost+found", AT_REMOVEDIR);
    int error = 0;
    if (settings->owner != KEEP_OWNER || settings->group != KEEP_GROUP)
        if (fchown(fd, settings->owner, settings->group) < 0)
            error = fail(failure, EIO, "--owner: cannot change the owner of %s: %s", path, strerror(errno));
    if (!error && settings->mode != KEEP_MODE && fchmod(fd, settings->mode) < 0)
        error = fail(failure, EIO, "--mode: cannot change the mode of %s: %s", path, strerror(errno));
    close(fd);
    return error;
}

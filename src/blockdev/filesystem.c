/* Finds, makes or grows the file system on a device. It runs mkfs, and erases nothing unless the user asks. */
#include "blockdev/blockdev.h"

#include "base/base.h"

#include <blkid.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

static int spawn(const char *const *words, int output_fd, pid_t *pid)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output_fd, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);

    /* The server blocks the signals that would end it, and the program must not inherit that. */
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    static const char *const folders[] = {"", "/usr/sbin/", "/sbin/"};
    int code = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && code == ENOENT; i++) {
        char path[PATH_MAX];
        (void)snprintf(path, sizeof path, "%s%s", folders[i], words[0]);
        code = posix_spawnp(pid, path, &files, &attributes, (char *const *)words, environ);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return -code;
}

static int explain_exit(const char *program, int status, int output_fd, struct failure *failure)
{
    if (WIFSIGNALED(status))
        return fail(failure, EIO, "%s was killed: %s", program, strsignal(WTERMSIG(status)));
    char output[400] = "";
    (void)!pread(output_fd, output, sizeof output - 1, 0);
    const char *line = output + strspn(output, " \t\n");
    return fail(failure, EIO, "%s failed with status %d: %.*s", program, WEXITSTATUS(status), (int)strcspn(line, "\n"),
                line);
}

/*
 * Runs a system program to its end, with no shell and no input. The program is sought on PATH and then in the sbin
 * folders. Returns -ENOENT if it is not installed. The text of a failure has the start of what the program printed.
 */
static int run_program(const char *const *words, struct failure *failure)
{
    pid_t pid = 0;
    int status = 0;
    int output_fd = memfd_create("output", MFD_CLOEXEC);
    int error = output_fd < 0 ? -errno : spawn(words, output_fd, &pid);
    if (!error && TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        error = -errno;
    if (error)
        error = fail(failure, error == -ENOENT ? ENOENT : EIO, "cannot run %s: %s", words[0], strerror(-error));
    else if (status != 0)
        error = explain_exit(words[0], status, output_fd, failure);
    if (output_fd >= 0)
        close(output_fd);
    return error;
}

enum { RECIPE_WORDS = 8 };

/* ext4 counts these among its inodes, and keeps them for itself. */
enum { RESERVED_INODES = 11 };

/*
 * How to make each type of file system. No recipe discards the device first: a new disk is blank, and on an old one a
 * discard may mean writing zeroes over all of it.
 *
 * A memory disk gets no journal, since it would not survive the crash that a journal is for, and no blocks are kept
 * back for root. It gets an inode for each 4 KiB, as in a tmpfs of the default size. Unused inodes take room on the
 * disk, but no memory.
 */
static const struct recipe {
    const char *type, *package;
    const char *command[RECIPE_WORDS], *in_memory[RECIPE_WORDS];
    const char *options_in_memory;
} recipes[] = {
    {"ext4",
     "e2fsprogs",
     {"mkfs.ext4", "-q", "-F", "-b4096", "-Enodiscard,lazy_itable_init=1"},
     {"-m0", "-I256", "-i4096", "-O^has_journal,^resize_inode"},
     ",noinit_itable"},
    {"xfs", "xfsprogs", {"mkfs.xfs", "-q", "-f", "-K"}, {"-s", "size=4096"}, ",logbsize=256k"},
};

/* Returns the first recipe, which is the default, if `type` is NULL or has no recipe. */
static const struct recipe *find_recipe(const char *type)
{
    for (size_t i = 0; type && i < COUNT_OF(recipes); i++)
        if (strcmp(type, recipes[i].type) == 0)
            return &recipes[i];
    return &recipes[0];
}

const char *filesystem_find_type(const char *name)
{
    const char *type = find_recipe(name)->type;
    return strcmp(type, name) == 0 ? type : NULL;
}

static int wipe_signatures(int fd)
{
    blkid_probe probe = blkid_new_probe();
    int error = !probe || blkid_probe_set_device(probe, fd, 0, 0) < 0 ? -EIO : 0;
    if (!error) {
        blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_MAGIC | BLKID_SUBLKS_BADCSUM);
        blkid_probe_enable_partitions(probe, true);
        blkid_probe_set_partitions_flags(probe, BLKID_PARTS_MAGIC | BLKID_PARTS_FORCE_GPT);
    }
    while (!error && blkid_do_probe(probe) == 0)
        error = blkid_do_wipe(probe, false) < 0 ? -EIO : 0;
    blkid_free_probe(probe);
    return error;
}

/* Zeroes both ends of the device, where the formats that libblkid does not know have a header or a footer. */
static int wipe_ends(int fd)
{
    uint64_t size_bytes;
    if (ioctl(fd, BLKGETSIZE64, &size_bytes) < 0)
        return -errno;
    uint64_t length = MIN(size_bytes, 64 * KIB);
    uint64_t head[] = {0, length}, tail[] = {size_bytes - length, length};
    return ioctl(fd, BLKZEROOUT, head) < 0 || ioctl(fd, BLKZEROOUT, tail) < 0 ? -errno : 0;
}

/* mkfs leaves some old signatures where they are, and the next mount could then not tell which one is meant. */
static int wipe(const char *device)
{
    int fd = open(device, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int error = wipe_signatures(fd);
    if (!error)
        error = wipe_ends(fd);
    (void)ioctl(fd, BLKRRPART); /* drops the old partitions, on a device that shows any */
    close(fd);
    return error;
}

static int run_mkfs(const struct recipe *recipe, const char *device, const struct device_settings *settings,
                    const struct filesystem_disk *disk, struct failure *failure)
{
    const char *words[2 * RECIPE_WORDS] = {0};
    size_t count = 0;
    for (const char *const *word = recipe->command; *word; word++)
        words[count++] = *word;
    for (const char *const *word = recipe->in_memory; disk->in_memory && *word; word++)
        words[count++] = *word;
    char inodes[32];
    (void)snprintf(inodes, sizeof inodes, "-N%ju", (uintmax_t)settings->inode_count + RESERVED_INODES);
    if (settings->inode_count)
        words[count++] = inodes;
    words[count] = device;

    struct failure cause;
    int error = run_program(words, &cause);
    if (error == -ENOENT)
        return fail(failure, ENOENT, "cannot format %s: %s is missing; install %s", disk->description, words[0],
                    recipe->package);
    return error ? fail(failure, EIO, "cannot format %s: %s", disk->description, cause.text) : 0;
}

/* Completes "the store holds ...; ", for someone who wants to keep that. */
static const char *advice_to_keep(const struct signature *contents)
{
    if (contents->kind == SIGNATURE_FILESYSTEM)
        return "leave --mkfs out to mount it";
    if (contents->kind == SIGNATURE_IMAGE)
        return "put its format before its name, as in qcow2:FILE, or convert it with \"qemu-img convert -O raw\"";
    return contents->kind == SIGNATURE_PARTITIONS
               ? "mount one with --partition, or use \"weir attach\" to reach its partitions"
               : "use \"weir attach\" to reach it";
}

/* No refusal here advises erasing data that may be somebody's only copy. */
static int check_existing(const struct device_settings *settings, const struct filesystem_disk *disk,
                          struct failure *failure)
{
    const struct signature *contents = disk->contents;
    if (contents->kind == SIGNATURE_BLANK)
        return fail(failure, ENODATA, "%s is blank; add --mkfs to make a file system on it", disk->description);
    if (contents->kind != SIGNATURE_FILESYSTEM)
        return fail(failure, EEXIST, "%s holds %s and cannot be mounted; %s", disk->description, contents->description,
                    advice_to_keep(contents));
    if (settings->filesystem && strcmp(settings->filesystem, contents->type) != 0)
        return fail(failure, EEXIST, "%s holds %s, not %s; leave --fs out to mount it", disk->description,
                    contents->type, settings->filesystem);
    return 0;
}

static int format(const char *device, const struct device_settings *settings, const struct filesystem_disk *disk,
                  struct failure *failure)
{
    const struct signature *contents = disk->contents;
    bool is_blank = contents->kind == SIGNATURE_BLANK;
    if (!is_blank && !settings->force)
        return fail(failure, EEXIST, "%s already holds %s; %s, or add --force to erase it", disk->description,
                    contents->description, advice_to_keep(contents));
    int error = is_blank ? 0 : wipe(device);
    if (error)
        return fail(failure, EIO, "cannot erase the signatures on %s: %s", disk->description, strerror(-error));
    return run_mkfs(find_recipe(settings->filesystem), device, settings, disk, failure);
}

/* Other types of file system refuse to mount with the option "discard". */
static bool takes_discard(const char *type)
{
    static const char *const types[] = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    return false;
}

/*
 * Where a flush does nothing, ext4 is told to send none, which saves a round trip in each fsync. It still waits for
 * each write before it sends one that depends on it. Setting a loop device to "write through" would suit any file
 * system, but the device would keep that setting after a crash, and then drop the flushes of its next user.
 */
static const char *flush_option(const char *type, const struct filesystem_disk *disk)
{
    return disk->flushes_are_free && strcmp(type, "ext4") == 0 ? ",nobarrier" : "";
}

/*
 * XFS refuses to mount a copy beside its original, as both have the same UUID. ext4 would zero its unused inode tables
 * in the background, which on an overlay is work for nothing.
 */
static const char *options_for_overlay(const char *type)
{
    if (strcmp(type, "xfs") == 0)
        return ",nouuid";
    return strcmp(type, "ext4") == 0 ? ",noinit_itable" : "";
}

int filesystem_prepare(struct attachment *attachment, const struct device_settings *settings,
                       const struct filesystem_disk *disk, struct failure *failure)
{
    bool formats = disk->is_new || settings->mkfs;
    int error = formats ? format(attachment_filesystem_device(attachment).text, settings, disk, failure)
                        : check_existing(settings, disk, failure);
    if (error)
        return error;
    const char *type = formats ? find_recipe(settings->filesystem)->type : disk->contents->type;

    /* The user's options come last, and so win. */
    (void)snprintf(attachment->filesystem, sizeof attachment->filesystem, "%s", type);
    (void)snprintf(attachment->options, sizeof attachment->options, "%s%s%s%s%s%s%s", disk->read_only ? "ro" : "rw",
                   !disk->read_only && takes_discard(type) ? ",discard" : "", flush_option(type, disk),
                   disk->in_memory ? find_recipe(type)->options_in_memory : "",
                   disk->is_overlay ? options_for_overlay(type) : "", settings->options[0] ? "," : "",
                   settings->options);
    return 0;
}

int filesystem_set_up_root(const struct device_settings *settings, const struct filesystem_disk *disk,
                           struct failure *failure)
{
    const char *path = settings->directory;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return fail(failure, EIO, "cannot open %s after mounting it: %s", path, strerror(errno));
    /* No fsck will ever need lost+found on a memory disk, and programs such as initdb want an empty folder. */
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

/* This is EXT4_IOC_RESIZE_FS, which takes the new count of blocks. Headers before Linux 6.4 lack it. */
#define RESIZE_EXT4 _IOW('f', 16, uint64_t)

static int measure_device(const char *device, uint64_t *size_bytes)
{
    int fd = open(device, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int error = ioctl(fd, BLKGETSIZE64, size_bytes) < 0 ? -errno : 0;
    close(fd);
    return error;
}

/* This asks the kernel as resize2fs would. That program would also rewrite a device that it takes to be unmounted. */
static int resize_ext4(const char *directory, uint64_t size_bytes)
{
    int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    struct statvfs system;
    int error =
        fstatvfs(fd, &system) < 0 || ioctl(fd, RESIZE_EXT4, &(uint64_t){size_bytes / system.f_bsize}) < 0 ? -errno : 0;
    close(fd);
    return error;
}

static int grow_ext4(const struct attachment *attachment, struct failure *failure)
{
    uint64_t size_bytes = 0;
    int error = measure_device(attachment->device, &size_bytes);
    if (!error)
        error = resize_ext4(attachment->directory, size_bytes);
    if (error == -EPERM)
        return fail(failure, EIO,
                    "the kernel does not permit it, which takes CAP_SYS_RESOURCE and a file system without errors; run "
                    "\"resize2fs %s\" with that right, as from outside a container",
                    attachment->device);
    return error ? fail(failure, EIO, "%s; mend that, and run \"resize2fs %s\"", strerror(-error), attachment->device)
                 : 0;
}

static int grow_xfs(const struct attachment *attachment, struct failure *failure)
{
    struct failure cause;
    if (run_program((const char *const[]){"xfs_growfs", "-d", attachment->directory, NULL}, &cause) == 0)
        return 0;
    return fail(failure, EIO, "%.400s; mend that, and run \"xfs_growfs %.400s\"", cause.text, attachment->directory);
}

int filesystem_grow(const struct attachment *attachment, struct failure *failure)
{
    if (attachment->partition)
        return fail(failure, EIO,
                    "it lies on partition %u, which has kept its size; grow that, and then the file system",
                    attachment->partition);
    /* Whatever else is at that path now must not be touched. */
    if (!mounting_is_at(attachment, attachment->directory))
        return fail(failure, EIO,
                    "it is hidden by another mount, or no longer mounted there; mend that, and try again");
    if (strcmp(attachment->filesystem, "xfs") == 0)
        return grow_xfs(attachment, failure);
    if (strncmp(attachment->filesystem, "ext", strlen("ext")) == 0)
        return grow_ext4(attachment, failure);
    return fail(failure, EIO, "Weir grows only ext4 and XFS; use the tools of %s", attachment->filesystem);
}

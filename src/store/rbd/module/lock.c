/* Takes, inherits and releases the image's exclusive lock, and evicts a holder that has died. */
#include "store/rbd/module/image.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <unistd.h>

/* In the image's metadata, a holder says who it is: "ADDRESS PLACE CLIENT-PID words for people". */
#define NOTE_KEY "weir.holder"

enum { NOTE_BYTES = 512, PLACE_BYTES = 80, MOST_WATCHERS = 256, DECIMAL = 10 };

/*
 * Finds the holder for an image that is open read-only. Such an image answers only rbd_list_lockers, and does so
 * with what it saw when it was opened.
 */
static int recall_holder(struct image *image, char address[RBD_ADDRESS_BYTES])
{
    char texts[4][NOTE_BYTES];
    size_t lengths[] = {NOTE_BYTES, NOTE_BYTES, NOTE_BYTES, NOTE_BYTES};
    int exclusive;
    ssize_t count = rbd_list_lockers(image->handle, &exclusive, texts[0], &lengths[0], texts[1], &lengths[1], texts[2],
                                     &lengths[2], texts[3], &lengths[3]);
    if (count > 0)
        (void)snprintf(address, RBD_ADDRESS_BYTES, "%.*s", RBD_ADDRESS_BYTES - 1, texts[3]);
    return (int)MIN(count, 0);
}

/* Leaves the address empty if nobody holds the lock. */
static int find_holder(struct image *image, char address[RBD_ADDRESS_BYTES])
{
    rbd_lock_mode_t mode;
    char *owner;
    size_t count = 1;
    address[0] = '\0';
    if (image->remote->read_only)
        return recall_holder(image, address);
    int error = rbd_lock_get_owners(image->handle, &mode, &owner, &count);
    if (error || count == 0)
        return error == -ENOENT ? 0 : error;
    (void)snprintf(address, RBD_ADDRESS_BYTES, "%s", owner);
    rbd_lock_get_owners_cleanup(&owner, count);
    return 0;
}

/* Names the place in which our process ids are valid: this boot of this machine, and this PID namespace. */
static bool find_place(char place[PLACE_BYTES])
{
    char boot_id[sizeof "00000000-0000-0000-0000-000000000000"];
    struct stat space;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file)
        return false;
    bool known = fgets(boot_id, sizeof boot_id, file) && stat("/proc/self/ns/pid", &space) == 0;
    (void)fclose(file);
    if (known)
        (void)snprintf(place, PLACE_BYTES, "%s/%ju", boot_id, (uintmax_t)space.st_ino);
    return known;
}

/*
 * Records who holds the lock. A failure is ignored: without the note, the holder is only harder to name, and slower
 * to replace.
 */
static void write_note(struct image *image)
{
    const struct rbd_remote *remote = image->remote;
    char place[PLACE_BYTES] = "unknown";
    char host[HOST_NAME_MAX + 1] = "";
    char disk[RBD_ADDRESS_BYTES] = "a Weir disk";
    char note[NOTE_BYTES];
    (void)find_place(place);
    (void)gethostname(host, sizeof host);
    if (remote->disk_name)
        (void)snprintf(disk, sizeof disk, "the disk \"%s\"", remote->disk_name);
    (void)snprintf(note, sizeof note, "%s %s %d %s (pid %d on %s)", remote->address, place, getpid(), disk,
                   remote->server_pid, host);
    (void)rbd_metadata_set(image->handle, NOTE_KEY, note);
}

static bool has_ended(long pid)
{
    int fd = pid > 0 && pid <= INT_MAX ? pidfd_open((pid_t)pid, 0) : -1;
    if (fd < 0)
        return pid > 0 && pid <= INT_MAX && errno == ESRCH;
    bool ended = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
    close(fd);
    return ended;
}

/* Names the holder if it left a note. Returns whether it was a process of this machine that has ended. */
static bool read_note(struct image *image, const char *address, char who[NOTE_BYTES])
{
    char note[NOTE_BYTES];
    char here[PLACE_BYTES];
    size_t length = sizeof note;
    if (rbd_metadata_get(image->handle, NOTE_KEY, note, &length) < 0)
        return false;
    char *rest = note;
    const char *noted_address = strsep(&rest, " ");
    const char *place = strsep(&rest, " ");
    const char *pid = strsep(&rest, " ");
    if (!rest || strcmp(noted_address, address) != 0)
        return false;
    (void)snprintf(who, NOTE_BYTES, "%s", rest);
    return find_place(here) && !strcmp(place, here) && has_ended(strtol(pid, NULL, DECIMAL));
}

/* Ceph's own test of life: a client that falls silent stops being a watcher, by default after 30 seconds. */
static bool may_be_watching(struct image *image, const char *address)
{
    rbd_image_watcher_t watchers[MOST_WATCHERS];
    size_t count = COUNT_OF(watchers);
    if (rbd_watchers_list(image->handle, watchers, &count) < 0)
        return true;
    bool found = false;
    for (size_t i = 0; i < count; i++)
        found |= !strcmp(watchers[i].addr, address);
    rbd_watchers_list_cleanup(watchers, count);
    return found;
}

/*
 * Blocklists a dead holder and breaks its lock. Our later operations carry the OSD map that we wait for here, so no
 * OSD performs one of them before it knows of the blocklisting.
 */
static int evict(struct image *image, char *address)
{
    int error = rados_blocklist_add(image->cluster, address, 0);
    if (!error)
        error = rados_wait_for_latest_osdmap(image->cluster);
    return error ? error : rbd_lock_break(image->handle, RBD_LOCK_MODE_EXCLUSIVE, address);
}

static int acquire(struct image *image)
{
    char address[RBD_ADDRESS_BYTES];
    int error = rbd_lock_acquire(image->handle, RBD_LOCK_MODE_EXCLUSIVE);
    if (!error)
        error = find_holder(image, address);
    if (error)
        return error;
    memcpy(image->remote->address, address, sizeof address);
    write_note(image);
    return 0;
}

/*
 * Refuses an image whose lock has a live holder, and evicts a dead one. Simply asking for the lock would be wrong:
 * a running virtual machine would hand it over, and never get it back.
 */
static int clear_the_way(struct image *image, struct failure *failure)
{
    const char *text = image->remote->text;
    char address[RBD_ADDRESS_BYTES];
    char who[NOTE_BYTES] = "another Ceph client";
    int error = find_holder(image, address);
    if (error)
        return fail(failure, error == -EBUSY ? EBUSY : EIO,
                    "cannot open %s: its lock is not to be had: %s; \"rbd lock ls\" shows who has it", text,
                    strerror(-error));
    if (!address[0])
        return 0;
    if (!read_note(image, address, who) && may_be_watching(image, address))
        return fail(failure, EBUSY,
                    "cannot open %s: it is in use by %s; stop that first, or if it is dead, wait 30 seconds or run "
                    "\"ceph osd blocklist add %s\"",
                    text, who, address);
    error = image->remote->read_only ? 0 : evict(image, address);
    if (error)
        return fail(failure, EIO,
                    "cannot open %s: cannot blocklist %s, which died with its lock: %s; check that the Ceph user has "
                    "\"profile rbd\" for the monitors",
                    text, address, strerror(-error));
    return 0;
}

int lock_take(struct image *image, struct failure *failure)
{
    const struct rbd_remote *remote = image->remote;
    uint64_t features = 0;
    int error = rbd_get_features(image->handle, &features);
    bool has_lock = features & RBD_FEATURE_EXCLUSIVE_LOCK;
    if (error)
        return fail(failure, EIO, "cannot open %s: %s", remote->text, strerror(-error));
    if (remote->read_only)
        return has_lock && !remote->name.snapshot[0] ? clear_the_way(image, failure) : 0;
    if (!has_lock)
        return fail(failure, ENOLCK,
                    "cannot open %s: it has no lock to keep other writers out; run \"rbd feature enable %s "
                    "exclusive-lock\"",
                    remote->text, strchr(remote->text, ':') + 1);
    error = clear_the_way(image, failure);
    if (error)
        return error;
    error = acquire(image);
    if (error)
        return fail(failure, error == -EROFS ? EBUSY : EIO,
                    "cannot lock %s: %s; look for its user with \"rbd status\", and check that the Ceph user may write",
                    remote->text, strerror(-error));
    return 0;
}

int lock_inherit(struct image *image)
{
    char address[RBD_ADDRESS_BYTES];
    if (image->remote->read_only)
        return 0;
    int error = find_holder(image, address);
    if (error)
        return error;
    if (strcmp(address, image->remote->address) != 0)
        return -ENOLCK;
    error = evict(image, address);
    return error ? error : acquire(image);
}

bool lock_is_lost(struct image *image)
{
    char address[RBD_ADDRESS_BYTES];
    int error = find_holder(image, address);
    return error ? error == -ESHUTDOWN || error == -EBUSY : strcmp(address, image->remote->address) != 0;
}

void lock_release(struct image *image)
{
    if (image->remote->read_only || image->remote->permanent_error)
        return;
    (void)rbd_metadata_remove(image->handle, NOTE_KEY);
    (void)rbd_lock_release(image->handle);
}

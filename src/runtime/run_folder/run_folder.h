/*
 * The run folder is where running disks are found: this module claims their names there, and makes their sockets.
 *
 * Each disk has a file NAME.lock, and the lock on that file is the claim on the name. A killed server leaves its files
 * behind, so only a held lock means that a disk is running. A lock file that nobody holds is *abandoned*.
 *
 * The structures here are plain values that hold a path or a descriptor. They pass to a forked child as they are.
 */
#pragma once

#include "base/base.h"
#include "config/config.h"

#include <limits.h>
#include <netdb.h>
#include <sys/stat.h>

/* ---- The folder ---- */

#define LOCK_SUFFIX ".lock"

struct run_folder {
    char path[PATH_MAX - DISK_NAME_MAX - 16]; /* so that a name and a suffix always fit after it */
};

struct run_path {
    char text[PATH_MAX];
};

struct disk_name {
    char text[DISK_NAME_MAX + 1];
};

/* Finds the folder and checks that nobody else can change it. Without `create`, a missing folder counts as empty. */
int run_folder_find(struct run_folder *folder, bool create, struct failure *failure);

/* The path of one of a disk's files. The suffix has at most 12 characters. */
struct run_path run_folder_path(const struct run_folder *folder, const char *name, const char *suffix);

/*
 * Returns how many disks are running, and their names in natural order (weir2 before weir10), for the caller to free.
 */
int run_folder_list(const struct run_folder *folder, struct disk_name **names, struct failure *failure);

/* The same for the names that are abandoned. */
int run_folder_list_abandoned(const struct run_folder *folder, struct disk_name **names, struct failure *failure);

/* ---- Names ---- */

bool name_is_running(const struct run_folder *folder, const char *name);
bool name_is_abandoned(const struct run_folder *folder, const char *name);

struct name_claim {
    struct disk_name name;
    int fd; /* the claim lasts until name_release, or until the last copy of this closes; -1 for none */
};

/* Claims `wanted`, or if that is NULL, the first free name of weir0, weir1, ... Returns -EBUSY if `wanted` is taken. */
int name_claim(const struct run_folder *folder, const char *wanted, struct name_claim *claim, struct failure *failure);

/* Frees the name for every process that has the claim, and removes the lock file. It is safe to call it twice. */
void name_release(const struct run_folder *folder, struct name_claim *claim);

/* Notes that the disk holds this store, so that a server which is refused the store can say who has it. */
int name_record_store(const struct name_claim *claim, const struct stat *store);
bool name_find_store_holder(const struct run_folder *folder, const struct stat *store, struct disk_name *name,
                            long *pid);

/* Returns a descriptor for the two calls below, or -ENOENT if no such disk is running. */
int name_watch(const struct run_folder *folder, const char *name);
bool name_is_released(int watch_fd);

/* Waits until the server has released the name. A server does that only after it has released all else of the disk. */
int name_await_release(int watch_fd);

/* ---- Listening sockets, which are all non-blocking ---- */

struct listener {
    int fd;       /* -1 for none */
    char *path;   /* absolute; NULL for TCP */
    dev_t device; /* with the inode, this tells the socket's file from a later one at the same path */
    ino_t inode;
};

/* Only its owner may connect. It replaces a dead server's socket, and refuses a live one or any other kind of file. */
int listener_open_unix(struct listener *listener, const struct run_folder *folder, const char *path,
                       struct failure *failure);

/* Listens on the first of the addresses that this machine has. `text` is for messages. */
int listener_open_tcp(struct listener *listener, const struct addrinfo *addresses, const char *text,
                      struct failure *failure);

/* Removes the socket's file too, unless something else has taken its place. It is safe to call it twice. */
void listener_close(struct listener *listener);

/* Writes the listener to a hand-over under that key, or reads it into a zeroed one. */
void listener_hand_over(struct handover *handover, const char *key, struct listener *listener);

/* Returns a connected socket or a negative errno. `flags` are added to socket(2)'s type. */
int listener_connect_unix(const char *path, int flags);

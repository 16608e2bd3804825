/*
 * Where running disks are found. Each has NAME.lock, whose lock is the claim on the name, and NAME.control.
 * A killed server leaves its files behind, so only a held lock means that a disk is running. A lock
 * file that nobody holds is *abandoned*.
 */
#pragma once

#include "base/base.h"

#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>

enum { DISK_NAME_MAX = 48 };

#define LOCK_SUFFIX ".lock"

struct run_folder {
    char path[PATH_MAX - DISK_NAME_MAX - 16];
};

struct run_path {
    char text[PATH_MAX];
};

struct disk_name {
    char text[DISK_NAME_MAX + 1];
};

/* Whether a name is safe as a file name, in a URI and as a command's argument. */
bool disk_name_is_valid(const char *name);

/* Finds the folder and checks that nobody else can change it. Without `create` it may be missing, and is then empty. */
int run_folder_find(struct run_folder *folder, bool create, struct failure *failure);

struct run_path run_folder_path(const struct run_folder *folder, const char *name, const char *suffix);

/* Returns how many disks are running, with their names in natural order, for the caller to free. */
int run_folder_list(const struct run_folder *folder, struct disk_name **names, struct failure *failure);

/* The same for the names that are abandoned. */
int run_folder_list_abandoned(const struct run_folder *folder, struct disk_name **names, struct failure *failure);

bool name_is_running(const struct run_folder *folder, const char *name);
bool name_is_abandoned(const struct run_folder *folder, const char *name);

struct name_claim {
    struct disk_name name;
    int fd; /* the claim lasts until its last copy closes; -1 for none */
};

/* Claims `wanted`, or if that is NULL the first free of weir0, weir1, ... */
int name_claim(const struct run_folder *folder, const char *wanted, struct name_claim *claim, struct failure *failure);
void name_release(const struct run_folder *folder, struct name_claim *claim);

/* Notes that the disk holds this store, so that a server which is refused it can say who has it. */
int name_record_store(const struct name_claim *claim, const struct stat *store);
bool name_find_store_holder(const struct run_folder *folder, const struct stat *store, struct disk_name *name,
                            long *pid);

/* Returns a descriptor for name_await_release, or -ENOENT if no such disk is running. */
int name_watch(const struct run_folder *folder, const char *name);
bool name_is_released(int watch_fd);
/* Waits until the server that had the name has let go of it, which it does last of all. */
int name_await_release(int watch_fd);

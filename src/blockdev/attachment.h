/*
 * The record of a block device and a mount that a server made: TAG.device in the run folder. The server has it mapped
 * and locked, and notes each step before taking it, so that whatever a crash leaves can be found and cleared up.
 */
#pragma once

#include "blockdev/tuning.h"
#include "config/config.h"
#include "runtime/run_folder/run_folder.h"

struct attachment {
    struct disk_name name;
    char tag[DISK_NAME_MAX + 32]; /* unique, and borne by the device, whose number may since have gone to another */
    char driver[16];
    char device[32]; /* empty until one is chosen */
    struct tuning_state usual_tuning;

    char directory[PATH_MAX]; /* empty unless it is mounted */
    char filesystem[32];
    char options[MOUNT_OPTIONS_MAX + 64];

    /* The first release's records end here. Add fields only below, and let 0 mean "not known". */
    uint32_t fuse_connection;            /* its number in fusectl */
    char disk_options[DISK_OPTIONS_MAX]; /* as in struct device_settings */
};

struct attachment_file {
    struct attachment *record; /* shared with every process forked later; NULL if there is none */
    int fd;
};

int attachment_create(struct attachment_file *file, const struct run_folder *folder, const char *name,
                      struct failure *failure);
void attachment_close(struct attachment_file *file);

void attachment_forget(const struct attachment *attachment, const struct run_folder *folder);

/* `abandoned` says that its server is gone. Anything but 0 ends the walk, and is its result. */
typedef int attachment_visitor(const struct attachment *attachment, bool abandoned, void *context);

int attachment_walk(const struct run_folder *folder, attachment_visitor *visit, void *context);

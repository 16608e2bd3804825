#include "cli/attach/attach.h"

static int run_mount(int argc, char **argv, struct failure *failure)
{
    return attach_request_run(&command_mount, true, argc, argv, failure);
}

const struct command command_mount = {
    .name = "mount",
    .synopsis = "[STORE...] [options] DIR",
    .summary = "attach a disk, format it if it is new, and mount it",
    .examples = "  weir mount --size 8G /mnt/scratch             a file system in RAM\n"
                "  weir mount /dev/sdb --memory 2G /mnt/data     a slow disk, cached\n",
    .details = "Runs in the background, and prints the block device once it is mounted. Only a\n"
               "memory disk or a file that it has just created is formatted without --mkfs. If\n"
               "a step fails, the earlier ones are undone. It needs root. End it with\n"
               "\"weir stop DIR\".\n",
    .run = run_mount,
};

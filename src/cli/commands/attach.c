#include "cli/attach/attach.h"

static int run_attach(int argc, char **argv, struct failure *failure)
{
    return attach_request_run(&command_attach, false, argc, argv, failure);
}

const struct command command_attach = {
    .name = "attach",
    .synopsis = "[STORE...] [options]",
    .summary = "make a block device of a memory disk or a cached store",
    .examples = "  weir attach --size 1G                 a RAM disk\n"
                "  weir attach /dev/sdb --memory 2G      a write-back cache before a slow disk\n",
    .details = "Runs in the background, and prints the block device once it works. It needs\n"
               "root. \"weir stop\" takes the device or the disk's name.\n",
    .run = run_attach,
};

/*
 * Writes a line to a Weir disk and reads it back.
 *
 *     cc hello.c -o hello $(pkg-config --cflags --libs weir)
 *     ./hello             a memory disk inside this process
 *     ./hello NAME        the running disk of that name, whose first bytes it overwrites
 */
#include <stdio.h>
#include <weir.h>

static int say_hello(struct weir_disk *disk)
{
    const char line[] = "Hello from Weir";
    char copy[sizeof line];
    ssize_t result = weir_pwrite(disk, line, sizeof line, 0);
    if (result >= 0)
        result = weir_flush(disk);
    if (result >= 0)
        result = weir_pread(disk, copy, sizeof copy, 0);
    if (result < 0)
        return (int)result;
    printf("%.*s, on a disk of %lld bytes\n", (int)result, copy, (long long)weir_size(disk));
    return 0;
}

int main(int argc, char **argv)
{
    struct weir_disk *disk;
    char message[WEIR_MESSAGE_BYTES] = "";
    const char *arguments[] = {"--size", "64M", NULL};
    int error =
        argc > 1 ? weir_connect(argv[1], WEIR_MAP_DIRECT, &disk) : weir_open(arguments, &disk, message, sizeof message);
    if (!error) {
        error = say_hello(disk);
        int close_error = weir_close(disk);
        error = error ? error : close_error;
    }
    if (error)
        fprintf(stderr, "hello: %s\n", *message ? message : weir_strerror(error));
    return error ? 1 : 0;
}

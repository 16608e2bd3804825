/* Preloaded into a server, this makes the kernel look older than Linux 6.9: its FUSE_INIT offers no resending. */
#include <linux/fuse.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FLAGS2_HAS_RESEND = 1 << (39 - 32) };

ssize_t read(int fd, void *buf, size_t nbytes)
{
    ssize_t length = syscall(SYS_read, fd, buf, nbytes);
    struct {
        struct fuse_in_header header;
        struct fuse_init_in init;
    } *message = buf;
    if (length >= (ssize_t)sizeof *message && message->header.len == length && message->header.opcode == FUSE_INIT)
        message->init.flags2 &= ~(unsigned)FLAGS2_HAS_RESEND;
    return length;
}

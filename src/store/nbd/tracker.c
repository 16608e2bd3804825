/* Finds the replies in an NBD server's bytes, and crosses off the changes that they answer. */
#include "store/nbd/tracker.h"

#include "base/base.h"

#include <endian.h>
#include <sys/socket.h>

#define SIMPLE_REPLY_MAGIC UINT32_C(0x67446698)
#define STRUCTURED_REPLY_MAGIC UINT32_C(0x668e33ef)
#define EXTENDED_REPLY_MAGIC UINT32_C(0x6e8a278c)

enum { REPLY_FLAG_DONE = 1 };

/* Big-endian. In a simple reply, the flags and the type are together its error. */
struct reply_start {
    uint32_t magic;
    uint16_t flags, type;
    uint64_t cookie;
};
_Static_assert(sizeof(struct reply_start) == NBD_REPLY_START_BYTES, "the protocol fixes it");

void nbd_tracker_reset(struct nbd_tracker *tracker, struct nbd_handle *handle, uint64_t written_bytes)
{
    *tracker = (struct nbd_tracker){.issued_bytes = written_bytes, .unreadable = nbd_get_tls_negotiated(handle) != 0};
}

void nbd_tracker_follow(struct nbd_tracker *tracker, struct nbd_handle *handle)
{
    if (nbd_aio_is_dead(handle))
        tracker->unreadable = true;
    /* libnbd is ready only with nothing left to send, though it may be in the middle of a reply. */
    if (nbd_aio_is_ready(handle))
        tracker->sent_cookie = tracker->last_cookie;
    if (tracker->mid_reply && !nbd_tracker_has_unanswered(tracker))
        tracker->mid_reply = false;
}

/* The cookie of the request that these bytes are the last reply to, or 0. */
static uint64_t answered_cookie(const uint8_t bytes[NBD_REPLY_START_BYTES])
{
    struct reply_start reply;
    memcpy(&reply, bytes, sizeof reply);
    uint32_t magic = be32toh(reply.magic);
    bool is_chunk = magic == STRUCTURED_REPLY_MAGIC || magic == EXTENDED_REPLY_MAGIC;
    bool is_last = magic == SIMPLE_REPLY_MAGIC || (is_chunk && be16toh(reply.flags) & REPLY_FLAG_DONE);
    return is_last ? be64toh(reply.cookie) : 0;
}

static void cross_off(struct nbd_tracker *tracker, uint64_t cookie)
{
    for (size_t i = 0; i < COUNT_OF(tracker->changes); i++)
        if (tracker->changes[i].cookie == cookie)
            tracker->changes[i].cookie = 0;
}

static void cross_off_answered(struct nbd_tracker *tracker, const uint8_t bytes[NBD_REPLY_START_BYTES])
{
    uint64_t cookie = answered_cookie(bytes);
    if (!cookie)
        return;
    /* The next cookie can belong only to the command that libnbd was being given. */
    if (cookie == tracker->last_cookie + 1)
        cross_off(tracker, NBD_UNKNOWN_COOKIE);
    if (cookie != NBD_UNKNOWN_COOKIE)
        cross_off(tracker, cookie);
}

/*
 * libnbd reads one reply at most in a call. If this process died between that read and libnbd's callback, nobody would
 * ever see the reply. So its change is crossed off while the reply is still in the socket.
 */
void nbd_tracker_preview(struct nbd_tracker *tracker, int socket_fd)
{
    if (tracker->unreadable || !nbd_tracker_has_unanswered(tracker))
        return;
    uint8_t start[NBD_REPLY_START_BYTES];
    if (recv(socket_fd, start, sizeof start, MSG_DONTWAIT | MSG_PEEK) == sizeof start)
        cross_off_answered(tracker, start);
    else
        tracker->mid_reply = true;
}

/* Where the messages begin was known only to libnbd, so a reply is looked for at every byte. */
void nbd_tracker_scan(struct nbd_tracker *tracker, const uint8_t *bytes, size_t length)
{
    uint8_t window[NBD_REPLY_START_BYTES];
    memcpy(window + 1, tracker->last_bytes, sizeof tracker->last_bytes);
    for (size_t i = 0; i < length; i++) {
        memmove(window, window + 1, sizeof window - 1);
        window[sizeof window - 1] = bytes[i];
        cross_off_answered(tracker, window);
    }
    memcpy(tracker->last_bytes, window + 1, sizeof tracker->last_bytes);
}

void nbd_tracker_drop_unsent(struct nbd_tracker *tracker, uint64_t written_bytes)
{
    for (size_t i = 0; i < COUNT_OF(tracker->changes); i++)
        if (tracker->changes[i].end_bytes > written_bytes)
            tracker->changes[i].cookie = 0;
}

static unsigned count_unanswered(const struct nbd_tracker *tracker, uint64_t through_cookie)
{
    unsigned count = 0;
    for (size_t i = 0; i < COUNT_OF(tracker->changes); i++)
        count += tracker->changes[i].cookie && tracker->changes[i].cookie <= through_cookie;
    return count;
}

bool nbd_tracker_has_unanswered(const struct nbd_tracker *tracker)
{
    return count_unanswered(tracker, NBD_UNKNOWN_COOKIE) > 0;
}

bool nbd_tracker_has_reply_due(const struct nbd_tracker *tracker)
{
    unsigned lost_replies = tracker->mid_reply ? 1 : 0;
    return !tracker->unreadable && count_unanswered(tracker, tracker->sent_cookie) > lost_replies;
}

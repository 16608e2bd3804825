/* Encodes a label, and decodes one from bytes that may be anything. */
#include "store/label/label.h"

#include "base/base.h"

#include <endian.h>
#include <string.h>
#include <xxhash.h>

#define MAGIC "WEIRSTRP"
#define MAX_MEMBER_BYTES (UINT64_C(1) << 56) /* so that no sum of them overflows */

enum { VERSION = 1 };

/* Little-endian. Every version keeps the magic, the version and the checksum where they are. */
struct written_label {
    char magic[sizeof MAGIC - 1];
    uint32_t version, complete;
    uint8_t set_id[LABEL_ID_BYTES];
    uint32_t index, count;
    uint64_t stripe_bytes;
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS];
    uint8_t unused[200];
    uint64_t checksum;
};
_Static_assert(sizeof(struct written_label) == LABEL_BYTES, "the format is fixed");

static uint64_t checksum_of(const struct written_label *written)
{
    return htole64(XXH3_64bits(written, offsetof(struct written_label, checksum)));
}

uint64_t label_offset(uint64_t store_bytes)
{
    return round_down(store_bytes, LABEL_BLOCK_BYTES) - LABEL_BLOCK_BYTES;
}

bool label_member_fits(uint64_t store_bytes, uint64_t stripe_bytes)
{
    return store_bytes >= stripe_bytes + LABEL_BLOCK_BYTES && store_bytes <= MAX_MEMBER_BYTES;
}

void label_encode(const struct label *label, uint8_t bytes[LABEL_BYTES])
{
    struct written_label written = {
        .version = htole32(VERSION),
        .complete = htole32(label->complete),
        .index = htole32(label->index),
        .count = htole32(label->count),
        .stripe_bytes = htole64(label->stripe_bytes),
    };
    memcpy(written.magic, MAGIC, sizeof written.magic);
    memcpy(written.set_id, label->set_id, sizeof written.set_id);
    for (unsigned i = 0; i < label->count; i++)
        written.member_bytes[i] = htole64(label->member_bytes[i]);
    written.checksum = checksum_of(&written);
    memcpy(bytes, &written, sizeof written);
}

/* Reads the fields, and returns whether they describe a stripe. */
static bool read_fields(const struct written_label *written, struct label *label)
{
    *label = (struct label){
        .index = le32toh(written->index),
        .count = le32toh(written->count),
        .complete = written->complete != 0,
        .stripe_bytes = le64toh(written->stripe_bytes),
    };
    memcpy(label->set_id, written->set_id, sizeof label->set_id);
    if (label->count < 2 || label->count > LAYOUT_MAX_MEMBERS || label->index >= label->count ||
        label->stripe_bytes == 0 || label->stripe_bytes % LABEL_BLOCK_BYTES != 0 ||
        label->stripe_bytes > LABEL_MAX_STRIPE_BYTES)
        return false;
    for (unsigned i = 0; i < label->count; i++) {
        label->member_bytes[i] = le64toh(written->member_bytes[i]);
        if (!label_member_fits(label->member_bytes[i], label->stripe_bytes))
            return false;
    }
    return true;
}

/*
 * Whether bytes that lack the magic were once a label. They were if only the magic is wrong, as the checksum shows, or
 * if all from the member's index to the checksum is just as a label would have it.
 */
static bool has_lost_its_magic(struct written_label written)
{
    memcpy(written.magic, MAGIC, sizeof written.magic);
    if (written.checksum == checksum_of(&written))
        return true;
    struct label label;
    if (!written.checksum || !read_fields(&written, &label))
        return false;
    uint8_t sound[LABEL_BYTES];
    label_encode(&label, sound);
    size_t start = offsetof(struct written_label, index);
    return memcmp(sound + start, (uint8_t *)&written + start, offsetof(struct written_label, checksum) - start) == 0;
}

enum label_state label_decode(const uint8_t bytes[LABEL_BYTES], struct label *label)
{
    struct written_label written;
    memcpy(&written, bytes, sizeof written);
    if (memcmp(written.magic, MAGIC, sizeof written.magic) != 0)
        return has_lost_its_magic(written) ? LABEL_DAMAGED : LABEL_ABSENT;
    if (written.checksum != checksum_of(&written) || written.version == 0)
        return LABEL_DAMAGED;
    if (le32toh(written.version) > VERSION)
        return LABEL_NEWER;
    return read_fields(&written, label) ? LABEL_VALID : LABEL_DAMAGED;
}

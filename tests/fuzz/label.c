/* Any bytes as a stripe label: one that is accepted gives a sound layout, and survives being written again. */
#include "store/label/label.h"

#include <assert.h>
#include <endian.h>
#include <string.h>
#include <sys/param.h>
#include <xxhash.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check(const uint8_t bytes[LABEL_BYTES])
{
    struct label label;
    if (label_decode(bytes, &label) != LABEL_VALID)
        return;
    uint8_t written[LABEL_BYTES];
    struct label again;
    label_encode(&label, written);
    assert(label_decode(written, &again) == LABEL_VALID);
    assert(again.index == label.index && again.stripe_bytes == label.stripe_bytes);
    assert(memcmp(again.member_bytes, label.member_bytes, sizeof label.member_bytes) == 0);

    for (unsigned i = 0; i < label.count; i++)
        label.member_bytes[i] = label_offset(label.member_bytes[i]);
    struct layout layout;
    layout_init(&layout, label.member_bytes, label.count, label.stripe_bytes);
    struct place last = layout_locate(&layout, layout.size_bytes - 1);
    assert(last.offset < label.member_bytes[last.member]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t bytes[LABEL_BYTES] = {0};
    memcpy(bytes, data, MIN(size, sizeof bytes));
    check(bytes);
    /* No mutation would get past the checksum. */
    uint64_t checksum = htole64(XXH3_64bits(bytes, sizeof bytes - sizeof checksum));
    memcpy(bytes + sizeof bytes - sizeof checksum, &checksum, sizeof checksum);
    check(bytes);
    return 0;
}

/*
 * Reads, checks and writes the labels of a stripe's members.
 *
 * Labels are written in two rounds, each flushed: first incomplete ones, then complete ones. No data is written before
 * both have ended. So stores without a complete label hold nothing and may be labelled afresh, and one complete label
 * proves that every member has had a label: a member without one is then not new, but wrong.
 *
 * A member that has grown keeps its label where it was, and goes on at the size that the labels record.
 */
#include "store/stripe/stripe.h"
#include "base/base.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/random.h>

/* These bound the search, which costs a spinning drive a few seconds, once, when it joins a new stripe. */
enum { MAX_ROUND_SIZES = 1024, MAX_EXTENT_QUERIES = 256, READS_AT_ONCE = 16 };

/* Sets *end_bytes to an offset from which the store is known to hold only zeroes; its size, if it cannot tell. */
static int find_end_of_data(struct sync_store *store, uint64_t *end_bytes, struct failure *failure)
{
    uint64_t size_bytes = sync_store_source(store)->size_bytes;
    uint64_t offset = 0;
    *end_bytes = 0;
    for (unsigned query = 0; query < MAX_EXTENT_QUERIES && offset < size_bytes; query++) {
        struct extent extent;
        int error = sync_store_extent(store, offset, size_bytes - offset, &extent, failure);
        if (error)
            return error;
        if (!extent.length)
            break;
        offset += extent.length;
        if (!(extent.flags & EXTENT_ZERO))
            *end_bytes = offset;
    }
    if (offset < size_bytes)
        *end_bytes = size_bytes;
    return 0;
}

/* Tries `count` earlier sizes, from `first_bytes` on and `step_bytes` apart. Returns as label_search does. */
static int try_sizes(struct sync_store *store, uint64_t first_bytes, uint64_t step_bytes, size_t count,
                     struct label *label, struct failure *failure)
{
    _Alignas(LABEL_BLOCK_BYTES) uint8_t blocks[READS_AT_ONCE][LABEL_BLOCK_BYTES];
    struct sync_io reads[READS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        reads[i] = (struct sync_io){
            .io = {.op = STORE_READ, .offset = label_offset(first_bytes + i * step_bytes), .length = LABEL_BLOCK_BYTES},
            .buffer = blocks[i],
        };
    int error = sync_store_run_batch(store, reads, count, failure);
    if (error)
        return error;
    for (size_t i = 0; i < count; i++)
        if (label_decode(blocks[i], label) == LABEL_VALID && label->complete &&
            label_offset(label->member_bytes[label->index]) == reads[i].io.offset)
            return 1;
    return 0;
}

/*
 * Finds the label of a member that has grown, and so no longer has its label at its end. It looks where the store is
 * likely to have ended before: at the end of its last data, and at round sizes. Only a complete label that lies where
 * it says it does counts. Returns 1 if there is one, 0 if not, or a negative errno.
 */
static int label_search(struct sync_store *store, struct label *label, struct failure *failure)
{
    uint64_t end_bytes;
    int found = find_end_of_data(store, &end_bytes, failure);
    if (found || end_bytes < LABEL_BLOCK_BYTES)
        return found;
    found = try_sizes(store, end_bytes, 0, 1, label, failure);

    uint64_t step_bytes = MIB;
    while (end_bytes / step_bytes > MAX_ROUND_SIZES)
        step_bytes *= 2;
    uint64_t count = end_bytes / step_bytes;
    for (uint64_t done = 0; done < count && !found; done += READS_AT_ONCE)
        found = try_sizes(store, (done + 1) * step_bytes, step_bytes, MIN(count - done, READS_AT_ONCE), label, failure);
    return found;
}

#define DEFAULT_STRIPE_BYTES (64 * KIB)

struct member {
    const char *name;
    uint64_t size_bytes;
    struct sync_store *store;
    enum label_state state;
    struct label label;
    struct signature signature;
};

struct assembly {
    const struct stripe_request *request;
    struct member members[LAYOUT_MAX_MEMBERS];
    unsigned count; /* of those that have been opened, or failed to open */
};

static int read_label(struct member *member, struct failure *failure)
{
    _Alignas(LABEL_BLOCK_BYTES) uint8_t block[LABEL_BLOCK_BYTES];
    if (member->size_bytes < sizeof block)
        return 0;
    int error =
        sync_store_run(member->store, STORE_READ, label_offset(member->size_bytes), sizeof block, block, failure);
    if (error)
        return error;
    member->state = label_decode(block, &member->label);
    if (member->state == LABEL_NEWER)
        return fail(failure, EMEDIUMTYPE, "%s has the stripe label of a newer Weir; use that version", member->name);
    if (member->state == LABEL_DAMAGED)
        return fail(failure, EMEDIUMTYPE, "the stripe label of %s is damaged; restore the member from a copy",
                    member->name);
    return 0;
}

/* Writes and flushes a label. NULL erases the label. */
static int write_label(struct member *member, const struct label *label, struct failure *failure)
{
    _Alignas(LABEL_BLOCK_BYTES) uint8_t block[LABEL_BLOCK_BYTES] = {0};
    if (label)
        label_encode(label, block);
    int error =
        sync_store_run(member->store, STORE_WRITE, label_offset(member->size_bytes), sizeof block, block, failure);
    return error ? error : sync_store_run(member->store, STORE_FLUSH, 0, 0, NULL, failure);
}

static int write_round(struct assembly *assembly, struct label label, struct failure *failure)
{
    int error = 0;
    for (label.index = 0; label.index < assembly->count && !error; label.index++)
        error = write_label(&assembly->members[label.index], &label, failure);
    return error;
}

static int open_members(struct assembly *assembly, struct failure *failure)
{
    const struct stripe_request *request = assembly->request;
    int error = 0;
    while (assembly->count < request->count && !error) {
        const struct source *source = &request->sources[assembly->count];
        struct member *member = &assembly->members[assembly->count++];
        *member = (struct member){.name = source->options.text, .size_bytes = source->size_bytes};
        error = sync_store_open(source, request->timeout_ns, &member->store, failure);
        if (!error)
            error = read_label(member, failure);
    }
    return error;
}

static void close_members(struct assembly *assembly)
{
    for (unsigned i = 0; i < assembly->count; i++)
        sync_store_close(assembly->members[i].store);
}

/* Finds a member with a complete label, against which the others are checked. Returns NULL if there is none. */
static const struct member *find_reference(const struct assembly *assembly)
{
    for (const struct member *member = assembly->members; member < assembly->members + assembly->count; member++)
        if (member->state == LABEL_VALID && member->label.complete)
            return member;
    return NULL;
}

/* If every member has grown, no label is at an end, and yet the stores are not new. One label leads to the others. */
static int search_for_reference(struct assembly *assembly, struct failure *failure)
{
    for (struct member *member = assembly->members; member < assembly->members + assembly->count; member++) {
        struct label label = {0};
        int found = label_search(member->store, &label, failure);
        if (found < 0)
            return found;
        if (found > 0) {
            member->size_bytes = MIN(member->size_bytes, label.member_bytes[label.index]);
            return read_label(member, failure);
        }
    }
    return 0;
}

/*
 * If a member is larger than the stripe's labels record, takes it at the recorded size, and reads its label at the
 * place where it used to end.
 */
static int discount_growth(struct member *member, uint64_t labelled_bytes, struct failure *failure)
{
    if (member->size_bytes <= labelled_bytes)
        return 0;
    /* A label that is already found either is in that place, or shows that this is the wrong store. */
    if (member->state == LABEL_VALID) {
        if (label_offset(member->size_bytes) == label_offset(labelled_bytes))
            member->size_bytes = labelled_bytes;
        return 0;
    }
    member->size_bytes = labelled_bytes;
    return read_label(member, failure);
}

static bool is_same_set(const struct label *one, const struct label *other)
{
    return memcmp(one->set_id, other->set_id, sizeof one->set_id) == 0 && one->stripe_bytes == other->stripe_bytes &&
           memcmp(one->member_bytes, other->member_bytes, sizeof one->member_bytes) == 0;
}

static int check_member(const struct member *member, unsigned index, const struct member *reference,
                        struct failure *failure)
{
    const struct label *set = &reference->label;
    bool labelled = member->state == LABEL_VALID;
    if (labelled && !is_same_set(&member->label, set))
        return fail(failure, EMEDIUMTYPE, "%s belongs to another stripe than %s; give the members of one stripe",
                    member->name, reference->name);
    if (labelled && member->label.index != index)
        return fail(failure, EMEDIUMTYPE,
                    "%s is member %u of its stripe, but was given as member %u; correct the order", member->name,
                    member->label.index + 1, index + 1);
    if (member->size_bytes != set->member_bytes[index])
        return fail(failure, EMEDIUMTYPE,
                    "%s has %" PRIu64 " bytes, but member %u of the stripe had %" PRIu64
                    "; give that member, or if it was resized, restore its size",
                    member->name, member->size_bytes, index + 1, set->member_bytes[index]);
    if (!labelled)
        return fail(failure, EMEDIUMTYPE, "%s has no stripe label, but %s has; give member %u of that stripe instead",
                    member->name, reference->name, index + 1);
    return 0;
}

static int resume(struct assembly *assembly, const struct member *reference, struct failure *failure)
{
    const struct stripe_request *request = assembly->request;
    const struct label *set = &reference->label;
    if (set->count != assembly->count)
        return fail(failure, EMEDIUMTYPE, "%s is member %u of a stripe of %u, but %u %s given; give all %u, in order",
                    reference->name, set->index + 1, set->count, assembly->count,
                    assembly->count == 1 ? "store was" : "stores were", set->count);
    bool complete = true;
    for (unsigned i = 0; i < assembly->count; i++) {
        int error = discount_growth(&assembly->members[i], set->member_bytes[i], failure);
        if (!error)
            error = check_member(&assembly->members[i], i, reference, failure);
        if (error)
            return error;
        complete &= assembly->members[i].label.complete;
    }
    if (request->stripe_bytes && request->stripe_bytes != set->stripe_bytes)
        return fail(failure, EMEDIUMTYPE, "%s was striped by %" PRIu64 "K, not %" PRIu64 "K; leave --stripe out",
                    reference->name, set->stripe_bytes / KIB, request->stripe_bytes / KIB);
    return complete || request->sources[0].options.read_only ? 0 : write_round(assembly, *set, failure);
}

static int check_new_member(struct member *member, const struct stripe_request *request, uint64_t stripe_bytes,
                            struct failure *failure)
{
    if (request->sources[0].options.read_only)
        return fail(failure, EROFS, "%s is no member of a stripe yet; leave --read-only out once, to label it",
                    member->name);
    if (!label_member_fits(member->size_bytes, stripe_bytes))
        return fail(failure, EMEDIUMTYPE, "%s has %s, and a member needs from %s to 64 PiB; change it or --stripe",
                    member->name, units_format_size(member->size_bytes).text,
                    units_format_size(stripe_bytes + LABEL_BLOCK_BYTES).text);
    int error = signature_find(member->store, request->is_journal, &member->signature, failure);
    if (!error && member->signature.kind != SIGNATURE_BLANK && !request->force)
        return fail(failure, EEXIST, "%s holds %s, which striping would destroy; add --force to erase it", member->name,
                    member->signature.description);
    return error;
}

static int create(struct assembly *assembly, struct label *set, struct failure *failure)
{
    const struct stripe_request *request = assembly->request;
    *set = (struct label){.count = assembly->count,
                          .stripe_bytes = request->stripe_bytes ? request->stripe_bytes : DEFAULT_STRIPE_BYTES};
    if (getrandom(set->set_id, sizeof set->set_id, 0) < 0)
        return fail(failure, EIO, "cannot make an id for the stripe: %s", strerror(errno));
    int error = 0;
    for (unsigned i = 0; i < assembly->count && !error; i++) {
        set->member_bytes[i] = assembly->members[i].size_bytes;
        error = check_new_member(&assembly->members[i], request, set->stripe_bytes, failure);
    }
    /* A superblock left on a member would show through, as that of a damaged file system on the new disk. */
    for (unsigned i = 0; i < assembly->count && !error; i++)
        if (assembly->members[i].signature.kind != SIGNATURE_BLANK)
            error = signature_erase(assembly->members[i].store, failure);
    if (!error)
        error = write_round(assembly, *set, failure);
    set->complete = true;
    return error ? error : write_round(assembly, *set, failure);
}

/* Takes up the stripe that the labels describe, or creates one, and gives its layout. */
static int resume_or_create(struct assembly *assembly, struct layout *layout, struct failure *failure)
{
    const struct member *reference = find_reference(assembly);
    if (!reference && assembly->count == 1) {
        layout_init(layout, &assembly->members[0].size_bytes, 1, 0);
        return 0;
    }
    if (!reference && assembly->request->must_exist)
        return fail(failure, ENOMEDIUM, "%s is no member of a stripe; name the stores of one disk",
                    assembly->members[0].name);
    struct label set = reference ? reference->label : (struct label){0};
    int error = reference ? resume(assembly, reference, failure) : create(assembly, &set, failure);
    if (error && reference && reference->size_bytes < sync_store_source(reference->store)->size_bytes) {
        /*
         * Say where the label is. Somebody who wants this store for something else could not otherwise find the label
         * to erase it.
         */
        struct failure refusal = *failure;
        return fail(failure, -error, "%.700s (%.200s has grown, and its label is at byte %" PRIu64 ")", refusal.text,
                    reference->name, label_offset(reference->size_bytes));
    }
    if (error)
        return error;
    for (unsigned i = 0; i < set.count; i++) {
        assembly->request->sources[i].size_bytes = set.member_bytes[i];
        set.member_bytes[i] = label_offset(set.member_bytes[i]);
    }
    layout_init(layout, set.member_bytes, set.count, set.stripe_bytes);
    return 0;
}

int stripe_assemble(const struct stripe_request *request, struct layout *layout, struct failure *failure)
{
    ASSERT(request->count >= 1 && request->count <= LAYOUT_MAX_MEMBERS);
    struct assembly assembly = {.request = request};
    int error = open_members(&assembly, failure);
    if (!error && assembly.count > 1 && !find_reference(&assembly))
        error = search_for_reference(&assembly, failure);
    if (!error)
        error = resume_or_create(&assembly, layout, failure);
    close_members(&assembly);
    return error;
}

void stripe_dissolve(const struct stripe_request *request)
{
    struct assembly assembly = {.request = request};
    struct failure ignored;
    if (open_members(&assembly, &ignored) == 0)
        for (unsigned i = 0; i < assembly.count; i++)
            (void)write_label(&assembly.members[i], NULL, &ignored);
    close_members(&assembly);
}

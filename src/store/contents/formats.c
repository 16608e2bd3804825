/* Recognises formats, with libblkid and a table of magic numbers, and finds the sector size that each was made for. */
#include "store/contents/formats.h"

#include "base/base.h"
#include "store/label/label.h"

#include <blkid.h>
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MBR_ENTRIES_AT = 446, MBR_ENTRY_BYTES = 16, MBR_ENTRY_COUNT = 4, MBR_MARK_AT = 510, MBR_MARK = 0xaa55 };

/* Formats that libblkid does not know. A negative offset counts from the end. */
#define MAGIC(text) text, sizeof(text) - 1
static const struct format {
    enum signature_kind kind;
    const char *noun, *type;
    int offset;
    const char *magic;
    size_t magic_bytes;
} formats[] = {
    {SIGNATURE_IMAGE, "a disk image", "qcow", 0, MAGIC("QFI\xfb\0\0\0\1")},
    {SIGNATURE_IMAGE, "a disk image", "qcow2", 0, MAGIC("QFI\xfb")},
    {SIGNATURE_IMAGE, "a disk image", "qed", 0, MAGIC("QED\0")},
    {SIGNATURE_IMAGE, "a disk image", "vmdk", 0, MAGIC("KDMV")},
    {SIGNATURE_IMAGE, "a disk image", "vmdk", 0, MAGIC("COWD")},
    {SIGNATURE_IMAGE, "a disk image", "vmdk", 0, MAGIC("# Disk DescriptorFile")},
    {SIGNATURE_IMAGE, "a disk image", "vhdx", 0, MAGIC("vhdxfile")},
    {SIGNATURE_IMAGE, "a disk image", "vdi", 64, MAGIC("\x7f\x10\xda\xbe")},
    {SIGNATURE_IMAGE, "a disk image", "vpc", 0, MAGIC("conectix")},
    {SIGNATURE_IMAGE, "a disk image", "vpc", -512, MAGIC("conectix")},
    {SIGNATURE_IMAGE, "a disk image", "parallels", 0, MAGIC("WithoutFreeSpace")},
    {SIGNATURE_IMAGE, "a disk image", "parallels", 0, MAGIC("WithouFreSpacExt")},
    {SIGNATURE_IMAGE, "a disk image", "dmg", -512, MAGIC("koly")},
    {SIGNATURE_OTHER, "compressed data", "gzip", 0, MAGIC("\x1f\x8b\x08")},
    {SIGNATURE_OTHER, "compressed data", "bzip2", 0, MAGIC("BZh")},
    {SIGNATURE_OTHER, "compressed data", "xz", 0, MAGIC("\3757zXZ\0")},
    {SIGNATURE_OTHER, "compressed data", "zstd", 0, MAGIC("\x28\xb5\x2f\xfd")},
    {SIGNATURE_OTHER, "compressed data", "lz4", 0, MAGIC("\x04\x22\x4d\x18")},
    {SIGNATURE_OTHER, "an archive", "tar", 257, MAGIC("ustar")},
    {SIGNATURE_OTHER, "an archive", "zip", 0, MAGIC("PK\3\4")},
    {SIGNATURE_OTHER, "an archive", "7z", 0, MAGIC("7z\xbc\xaf\x27\x1c")},
    {SIGNATURE_OTHER, "an archive", "cpio", 0, MAGIC("07070")},
    {SIGNATURE_OTHER, "a database", "SQLite", 0, MAGIC("SQLite format 3\0")},
    {SIGNATURE_OTHER, "a program", "ELF", 0, MAGIC("\177ELF")},
};

/* What lies outside the copy reads as zeroes. */
static void peek(const struct disk_copy *copy, uint64_t offset, void *to, size_t length)
{
    ssize_t count = offset < copy->size_bytes ? pread(copy->fd, to, length, (off_t)offset) : 0;
    size_t filled = (size_t)MAX(count, 0);
    memset((char *)to + filled, 0, length - filled);
}

/* A little-endian number of up to 8 bytes. */
static uint64_t number_at(const struct disk_copy *copy, uint64_t offset, size_t length)
{
    uint64_t number = 0;
    peek(copy, offset, &number, length);
    return le64toh(number);
}

static bool has_magic(const struct disk_copy *copy, uint64_t offset, const char *magic, size_t length)
{
    char found[32];
    peek(copy, offset, found, length);
    return memcmp(found, magic, length) == 0;
}

static void name(struct signature *signature, enum signature_kind kind, const char *noun, const char *type)
{
    *signature = (struct signature){.kind = kind, .sector_bytes = SIGNATURE_LEAST_SECTOR_BYTES};
    (void)snprintf(signature->type, sizeof signature->type, "%s", type);
    (void)snprintf(signature->description, sizeof signature->description, *type ? "%s (%.31s)" : "%s", noun, type);
}

static uint32_t sector_for_blocks_of(uint64_t block_bytes)
{
    return (uint32_t)clamp(block_bytes, SIGNATURE_LEAST_SECTOR_BYTES, SIGNATURE_MOST_SECTOR_BYTES);
}

static void name_probed(blkid_probe probe, struct signature *signature)
{
    const char *type = "unknown", *usage = "", *block_bytes = "0";
    if (blkid_probe_lookup_value(probe, "TYPE", &type, NULL) < 0) {
        (void)blkid_probe_lookup_value(probe, "PTTYPE", &type, NULL);
        name(signature, SIGNATURE_PARTITIONS, "a partition table", type);
        return;
    }
    (void)blkid_probe_lookup_value(probe, "USAGE", &usage, NULL);
    if (strcmp(usage, "filesystem") != 0) {
        name(signature, SIGNATURE_OTHER, "a signature", type);
        return;
    }
    name(signature, SIGNATURE_FILESYSTEM, "a file system", type);
    /* For XFS, FAT and NTFS this is the sector that they were made for; for ext4 it is the block. */
    (void)blkid_probe_lookup_value(probe, "BLOCK_SIZE", &block_bytes, NULL);
    signature->sector_bytes = sector_for_blocks_of(strtoull(block_bytes, NULL, 10));
}

/* Asks libblkid about what starts at `offset`. */
static int probe_at(const struct disk_copy *copy, uint64_t offset, struct signature *signature)
{
    enum { FOUND = 0, NOTHING = 1, FAILED = -1, AMBIVALENT = -2 };
    name(signature, SIGNATURE_UNKNOWN, "data of an unknown format", "");
    blkid_probe probe = blkid_new_probe();
    int outcome = FAILED;
    if (probe &&
        blkid_probe_set_device(probe, copy->fd, (blkid_loff_t)offset, (blkid_loff_t)(copy->size_bytes - offset)) == 0) {
        blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_USAGE | BLKID_SUBLKS_BADCSUM);
        blkid_probe_enable_partitions(probe, true);
        blkid_probe_set_partitions_flags(probe, BLKID_PARTS_FORCE_GPT);
        outcome = blkid_do_safeprobe(probe);
    }
    if (outcome == FOUND)
        name_probed(probe, signature);
    else if (outcome == AMBIVALENT)
        name(signature, SIGNATURE_OTHER, "several signatures", "");
    blkid_free_probe(probe);
    return outcome == FOUND || outcome == NOTHING || outcome == AMBIVALENT ? 0 : -EIO;
}

static bool starts_a_format(const struct disk_copy *copy, uint64_t offset)
{
    struct signature found;
    return offset < copy->size_bytes && probe_at(copy, offset, &found) == 0 && found.kind != SIGNATURE_UNKNOWN;
}

/* In sectors, whose size the table does not record. */
struct partition {
    uint64_t start, length;
};

static struct partition mbr_partition(const struct disk_copy *copy, unsigned index)
{
    uint64_t entry = MBR_ENTRIES_AT + index * MBR_ENTRY_BYTES;
    return (struct partition){number_at(copy, entry + 8, 4), number_at(copy, entry + 12, 4)};
}

/*
 * An MBR counts in 4 KiB sectors only if all its partitions then fit the disk. If they do, their contents decide, by
 * where they are found. Empty partitions leave only the custom of starting at a multiple of 1 MiB.
 */
static uint32_t sector_of_mbr(const struct disk_copy *copy)
{
    const uint64_t small = SIGNATURE_LEAST_SECTOR_BYTES, large = SIGNATURE_MOST_SECTOR_BYTES;
    bool found_if_large = false, aligned_only_if_large = false;
    for (unsigned i = 0; i < MBR_ENTRY_COUNT; i++) {
        struct partition partition = mbr_partition(copy, i);
        if (partition.length == 0)
            continue;
        if ((partition.start + partition.length) * large > copy->size_bytes ||
            starts_a_format(copy, partition.start * small))
            return small;
        found_if_large |= starts_a_format(copy, partition.start * large);
        aligned_only_if_large |= partition.start * large == MIB;
    }
    return found_if_large || aligned_only_if_large ? large : small;
}

/* A GPT's header is in the second sector. Returns 0 if there is none. */
static uint32_t sector_of_gpt(const struct disk_copy *copy)
{
    for (uint32_t bytes = SIGNATURE_LEAST_SECTOR_BYTES; bytes <= SIGNATURE_MOST_SECTOR_BYTES; bytes *= 2)
        if (has_magic(copy, bytes, MAGIC("EFI PART")))
            return bytes;
    return 0;
}

/* LUKS2 describes its data in JSON, which follows a header of 4 KiB. LUKS1 always has 512-byte sectors. */
static uint32_t sector_of_luks(const struct disk_copy *copy)
{
    static const char key[] = "\"sector_size\":";
    char json[12 * KIB + 1] = "";
    peek(copy, 4 * KIB, json, sizeof json - 1);
    const char *found = strstr(json, key);
    return sector_for_blocks_of(found ? strtoull(found + strlen(key), NULL, 10) : 0);
}

static void find_sector(const struct disk_copy *copy, struct signature *signature)
{
    if (strcmp(signature->type, "dos") == 0) {
        signature->sector_bytes = sector_of_mbr(copy);
    } else if (strcmp(signature->type, "crypto_LUKS") == 0) {
        signature->sector_bytes = sector_of_luks(copy);
    } else if (signature->kind == SIGNATURE_PARTITIONS && sector_of_gpt(copy)) {
        /* libblkid takes the copy's sectors for 512 bytes, and sees only the protective MBR of any other GPT. */
        name(signature, SIGNATURE_PARTITIONS, "a partition table", "gpt");
        signature->sector_bytes = sector_of_gpt(copy);
    }
}

unsigned signature_list_clues(const struct disk_copy *copy, uint64_t offsets[SIGNATURE_MAX_CLUES])
{
    /* libblkid believes an NTFS boot sector only if it finds the master file table too. */
    if (has_magic(copy, 3, MAGIC("NTFS    "))) {
        uint64_t sector_bytes = number_at(copy, 11, 2), cluster_sectors = number_at(copy, 13, 1);
        if (cluster_sectors >= 240)
            cluster_sectors = UINT64_C(1) << (256 - cluster_sectors);
        offsets[0] = number_at(copy, 48, 8) * cluster_sectors * sector_bytes;
        return 1;
    }
    unsigned count = 0;
    for (unsigned i = 0; i < MBR_ENTRY_COUNT && number_at(copy, MBR_MARK_AT, 2) == MBR_MARK; i++) {
        struct partition partition = mbr_partition(copy, i);
        if (partition.length > 0) {
            offsets[count++] = partition.start * SIGNATURE_LEAST_SECTOR_BYTES;
            offsets[count++] = partition.start * SIGNATURE_MOST_SECTOR_BYTES;
        }
    }
    return count;
}

static const struct format *find_format(const struct disk_copy *copy)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        uint64_t offset = (format->offset < 0 ? copy->size_bytes : 0) + (uint64_t)format->offset;
        if (has_magic(copy, offset, format->magic, format->magic_bytes))
            return format;
    }
    return NULL;
}

static bool has_label(const struct disk_copy *copy)
{
    uint8_t bytes[LABEL_BYTES];
    peek(copy, label_offset(copy->size_bytes), bytes, sizeof bytes);
    return label_decode(bytes, &(struct label){0}) != LABEL_ABSENT;
}

int signature_name_format(const struct disk_copy *copy, journal_test *is_journal, struct signature *signature)
{
    /* A journal and a stripe's member hold parts of a disk, which libblkid could take for the whole disk. */
    char first_block[4 * KIB];
    peek(copy, 0, first_block, sizeof first_block);
    bool holds_journal = is_journal(first_block);
    if (holds_journal || has_label(copy)) {
        name(signature, SIGNATURE_OTHER, holds_journal ? "a Weir journal" : "a member of a Weir stripe", "");
        return 0;
    }

    int error = probe_at(copy, 0, signature);
    /* A file system can be mounted whatever follows it, as the footer of a vpc image may. */
    if (error || signature->kind == SIGNATURE_FILESYSTEM)
        return error;
    const struct format *format = find_format(copy);
    if (format)
        name(signature, format->kind, format->noun, format->type);
    else
        find_sector(copy, signature);
    return 0;
}

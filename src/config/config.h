/*
 * Says what a server is asked to do: it takes options from the command line and the INI file, checks them, and plans
 * the memory.
 *
 * The structures here are plain values, which callers fill in and read. Settings start zeroed, and go through:
 *
 *   settings_add_disk; settings_set for each option; settings_check; settings_plan_memory; ...; settings_free.
 *
 * Every source of options uses the one table, settings_table, so an option means the same everywhere.
 */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"

#include <limits.h>
#include <netdb.h>

/* ---- One disk ---- */

enum { DISK_NAME_MAX = 48 };
enum { SETTINGS_MAX = 64 }; /* options */
enum { SETTINGS_LEAST_SECTOR_BYTES = 512, SETTINGS_MOST_SECTOR_BYTES = 4096 };

/* Whether a name is safe as a file name, in a URI and as a command's argument. */
bool disk_name_is_valid(const char *name);

/* A disk's part of the budget. The disks of one pool take memory from each other as they need it. */
struct memory_share {
    enum { POOL_OWN, POOL_OF_MEMORY_DISKS, POOL_OF_CACHES } pool; /* a server has one of each shared kind */
    unsigned pool_disk_count;
    uint64_t pool_bytes;
    uint64_t most_bytes;    /* the most that this disk can ever hold */
    uint64_t preload_bytes; /* the most that --preload reads in for this disk */
};

struct snapshot_link;

struct disk_settings {
    char *name; /* NULL: the first that is free */
    char *stores[LAYOUT_MAX_MEMBERS];
    unsigned store_count;
    uint64_t size_bytes;   /* of each store, or of a memory disk; 0: whatever the stores have */
    uint64_t stripe_bytes; /* 0: that of the labels, or the default */
    uint32_t sector_bytes; /* 0: the store's own, if its contents allow */
    bool size_is_share;    /* --size was a percentage of the memory limit */
    bool budget_is_size;   /* the budget was not given, but made as large as the disk, as for a tmpfs */
    bool force;
    enum durability durability;
    enum pageout_policy pageout;
    char *journal;
    bool forces_recovery, must_exist; /* not options: `weir recover` sets them */
    uint64_t delay_ns, store_timeout_ns;
    bool wired, read_only;
    bool discard;
    bool overlay;    /* the store is only read, and changes are held as a memory disk's are */
    bool overcommit; /* a block device may be larger than what the disk can hold */
    enum compression compression;
    char *spill_path;
    char *read_cache;
    uint64_t read_cache_bytes; /* of a file to create; 0: whatever the store has */
    char *write_log;
    uint64_t write_log_bytes; /* likewise */
    char *vhost_user_path;
    bool preload, warm_start;
    uint64_t max_rate; /* bytes a second; 0 is no cap */

    /* `weir snapshot` and `weir clone` set these. The one store is then only the name of the source. */
    struct snapshot_link *base; /* settings_free closes it; NULL for any other disk */
    bool is_snapshot;

    unsigned config_line;             /* the line of its heading in the INI file; 0 without --config */
    unsigned key_lines[SETTINGS_MAX]; /* the line of each option there, in the order of settings_table; or 0 */
    uint64_t memory_ceiling_bytes;    /* how far the share may be raised while the disk runs; 0 if it never is */

    /* settings_check sets these. */
    bool is_attached; /* it gets a block device */
    bool is_mounted;  /* `weir mount` will mount it */
    bool is_erased;   /* and --mkfs --force will replace what it holds */

    /* settings_plan_memory sets these. */
    struct memory_share share;
    uint64_t measured_bytes; /* of its stores together, at the first plan */
    uint64_t read_cache_memory_bytes;
    uint64_t write_log_memory_bytes; /* a part of the budget, beside the share; it is fixed once it is set */
};

/* A plain memory disk has nowhere to write: it evicts nothing, parks nothing, and when full can only refuse a write. */
static inline bool settings_is_plain(const struct disk_settings *disk)
{
    return disk->store_count == 0 && !disk->spill_path && !disk->compression;
}

/* A disk that compresses and has no spill file can write and evict only until its memory is used up. */
static inline bool settings_may_fill(const struct disk_settings *disk)
{
    return disk->compression && !disk->spill_path;
}

/* The least budget in which a disk without a spill file holds this much data of any kind. */
static inline uint64_t settings_memory_to_hold(const struct disk_settings *disk, uint64_t size_bytes)
{
    return disk->compression ? disk_memory_to_compress(size_bytes)
                             : clamp(size_bytes, DISK_MIN_MEMORY_BYTES, DISK_MAX_MEMORY_BYTES);
}

/* An overlay without a spill file has nowhere to write either, but it also caches its store. */
static inline bool settings_holds_changes(const struct disk_settings *disk)
{
    return disk->overlay && !disk->spill_path && !disk->compression;
}

/* How the disk treats its clients and its stores. Ask this, and do not work it out from the options again. */
struct disk_policy settings_policy(const struct disk_settings *disk);

/* The mode as --durability spells it, or NULL for a number past the last mode. */
const char *durability_name(enum durability durability);

/* ---- The block device: what `weir attach` and `weir mount` ask for, beyond what `weir serve` does ---- */

#define KEEP_OWNER ((uid_t)-1)
#define KEEP_GROUP ((gid_t)-1)
#define KEEP_MODE ((mode_t)-1)

enum { MOUNT_OPTIONS_MAX = 2048, DISK_OPTIONS_MAX = 8192, PARTITION_MAX_NUMBER = 255 };

struct device_settings {
    const char *driver;         /* the block driver; NULL: the first that works */
    bool alone;                 /* the driver cannot be used beside any other frontend */
    bool quiet;                 /* do not print the device */
    uint64_t dirty_limit_bytes; /* for the page cache above the device; 0 is no limit */

    const char *directory;  /* a real path; NULL to attach and not mount */
    const char *filesystem; /* NULL: whatever is there, or ext4 */
    unsigned partition;     /* the one that has the file system; 0: the whole disk has it */
    bool mkfs, force;
    uint64_t inode_count; /* of a new ext4; 0 is the default */
    uid_t owner;
    gid_t group;
    mode_t mode;
    char options[MOUNT_OPTIONS_MAX]; /* as for mount -o */

    /* Weir's own options as they were given, for a remount to compare: "\nNAME=VALUE" for each, and a last newline. */
    char disk_options[DISK_OPTIONS_MAX];
};

static inline bool device_shows_partitions(const struct device_settings *device)
{
    return !device->directory || device->partition;
}

/* ---- The whole server ---- */

struct promise;

struct settings {
    uint64_t memory_bytes; /* the budget; 0 until it is set, or settings_plan_memory gives it its default */
    char *socket_path;
    char *listen_text;
    struct addrinfo *listen_addresses;
    bool insecure;
    char *tls_certificates_path, *tls_psk_path;
    char *config_path;
    const struct device_settings *device; /* the caller's; NULL if no block device is wanted */
    uint64_t given;                       /* the setting_bit of each option that has been set */
    uint64_t overridden;                  /* those of them that the command line gave beside --config */
    unsigned key_lines[SETTINGS_MAX];     /* as for a disk */
    char *start_folder;                   /* where relative paths start from; NULL if that is not known */
    struct disk_settings *disks;
    unsigned disk_count;
    bool is_rehearsal; /* nothing will be started, so the settings are only checked, and no memory is planned */

    /* settings_plan_memory sets these. */
    uint64_t wanted_memory_bytes; /* --memory as it was given; 0 for the default */
    struct promise *promise;      /* tells other servers how much memory this one may use */
    uint64_t page_cache_bytes; /* promised for the page cache above the device; 0 unless the server needs that room */
};

enum { SETTINGS_MAX_DISKS = 256 };

/* Whether NBD clients may come from beyond loopback. */
static inline bool settings_allow_remote_clients(const struct settings *settings)
{
    return settings->insecure || settings->tls_certificates_path || settings->tls_psk_path;
}

/* Adds a disk with the defaults. Options of the scope SETTING_DISK apply to the disk that was added last. */
int settings_add_disk(struct settings *settings, struct failure *failure);

/* The key is a long option without its dashes. Add a disk first. Returns -EINVAL for wrong usage. */
int settings_set(struct settings *settings, const char *key, const char *value, struct failure *failure);

/* Reads the file of --config, and checks the options against each other. Returns -EINVAL for wrong usage. */
int settings_check(struct settings *settings, struct failure *failure);

/*
 * Chooses the budget and each disk's share of it, as docs/reference/memory.md describes. That memory is then promised
 * to this server, until settings_withdraw_promise or until every process that has these settings has freed them.
 *
 * Servers record their promises of the machine's RAM on `shared_folder`. If that is NULL, nothing is known of them.
 * Returns -EINVAL for wrong usage, or -ENOMEM for a budget that does not fit beside the promises to other servers.
 */
int settings_plan_memory(struct settings *settings, const char *shared_folder, struct failure *failure);

/*
 * Chooses the quota for all the snapshots and clones that will descend from one disk, and promises it to them. The
 * promise stands as long as any process has the descriptors. Returns 0 or a negative errno.
 */
int settings_promise_quota(const char *shared_folder, uint64_t *quota_bytes, struct passed_fds *promise_fds);

/* Gives the promised memory back now, even if a forked process still has a copy of the settings. */
void settings_withdraw_promise(const struct settings *settings);

/* Lets other servers go on, in case a forked process has died during its turn to plan memory. */
void settings_end_turn(const struct settings *settings);

void settings_free(struct settings *settings);

/* Frees what one disk's settings hold, and zeroes them. */
void settings_free_disk(struct disk_settings *disk);

struct path_text {
    char text[2 * PATH_MAX];
};

/* A path of the settings that is still right after the process has changed its folder. */
struct path_text settings_path_from_start(const struct settings *settings, const char *path);

/* What the NBD clients of one disk may hold in buffers. Many disks with a small budget get less each. */
uint64_t footprint_client_bytes(const struct settings *settings, uint64_t budget_bytes);

/* If the disk is from the INI file, puts the file, line and section before the failure's text. Returns `error`. */
int config_blame_disk(const struct settings *settings, const struct disk_settings *disk, int error,
                      struct failure *failure);

/* ---- Changing the settings of a running server ---- */

/*
 * The order is: settings_change_begin; settings_change_set for each option, or settings_change_reload;
 * settings_change_plan; settings_take_live and settings_take_plan if the change is to be made; settings_change_end.
 */
struct settings_change {
    /* Its first disks are those of the current settings, and the rest are new. It borrows all of its texts. */
    struct settings wanted;
    unsigned running_count;
    bool has_left[SETTINGS_MAX_DISKS]; /* this running disk is no longer in the file; it stays in the plan */

    bool needs_plan;
    struct settings file;
};

/* Whatever it returns, call settings_change_end. */
int settings_change_begin(struct settings_change *change, const struct settings *current, struct failure *failure);

/* As settings_set, for the running disk of that index. */
int settings_change_set(struct settings_change *change, unsigned index, const char *key, const char *value,
                        struct failure *failure);

/* Reads the INI file again. It refuses, by line, a change to an option that is not live. */
int settings_change_reload(struct settings_change *change, struct failure *failure);

/* Plans the memory again if the change bears on it, and promises the new amount in place of the current one. */
int settings_change_plan(struct settings_change *change, const struct settings *current, const char *shared_folder,
                         struct failure *failure);

/* Copies a disk's live options and its share. */
void settings_take_live(struct disk_settings *disk, const struct disk_settings *wanted);

/* Copies the budget, and takes the promise if there is a new one. */
void settings_take_plan(struct settings *settings, struct settings *wanted);

/* If the new promise was not taken, the current one holds again. */
void settings_change_end(struct settings_change *change, const struct settings *current);

/* ---- Hand-overs. A reader starts with zeroed settings. ---- */

void settings_hand_over_disk(struct handover *handover, struct disk_settings *disk);

/* All but the disks and the device. */
void settings_hand_over_server(struct handover *handover, struct settings *settings);

/* Only what settings_take_plan takes. */
void settings_hand_over_plan(struct handover *handover, struct settings *settings);

/* Only what matters once the device is attached. */
void settings_hand_over_device(struct handover *handover, struct device_settings *device);

/* ---- The table of options ---- */

enum setting_scope { SETTING_SERVER, SETTING_DISK };

struct setting {
    const char *name;
    const char *value_name; /* NULL for a switch, which takes "true" or "false" */
    enum setting_scope scope;
    size_t field_offset; /* in struct settings or struct disk_settings, as the scope says */
    size_t field_bytes;
    bool is_text; /* the field is a string that the settings own, or NULL */
    /* A failure's text is only the cause and the way out. */
    int (*parse)(void *field, const char *text, struct failure *failure);
    const char *help;
};

/* It ends with an entry that has no name. */
extern const struct setting settings_table[];

/* Returns NULL if there is no option of that name. */
const struct setting *settings_find(const char *name);

/* Whether the option can change while a disk runs. */
bool setting_is_live(const struct setting *setting);

static inline uint64_t setting_bit(const struct setting *setting)
{
    return UINT64_C(1) << (setting - settings_table);
}

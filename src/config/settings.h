/* What a server is asked to do. Every source of options goes through one table and one function. */
#pragma once

#include "base/base.h"
#include "config/device_settings.h"
#include "core/disk/disk.h"
#include "runtime/run_folder/run_folder.h"

#include <netdb.h>

/* A disk's part of the budget. The disks of one pool take memory from each other as they need it. */
struct memory_share {
    unsigned pool; /* the index of the pool's first disk */
    unsigned pool_disk_count;
    uint64_t pool_bytes;
    uint64_t most_bytes, preload_bytes; /* for this disk */
};

struct disk_settings {
    char *name; /* NULL: the first that is free */
    char *stores[LAYOUT_MAX_MEMBERS];
    unsigned store_count;
    uint64_t size_bytes;   /* of each store, or of a memory disk; 0: whatever the stores have */
    uint64_t stripe_bytes; /* 0: that of the labels, or the default */
    uint32_t sector_bytes; /* 0: the store's own, if its contents allow */
    bool size_is_share;    /* --size was a percentage of the memory limit */
    bool force;
    enum durability durability;
    enum pageout_policy pageout;
    char *journal;
    bool forces_recovery, must_exist; /* not options: `weir recover` sets them */
    uint64_t delay_ns, store_timeout_ns;
    bool wired, read_only;
    bool discard;
    char *spill_path;
    char *vhost_user_path;
    bool preload;
    uint64_t max_rate; /* bytes a second; 0 is no cap */

    unsigned config_line; /* of its heading; 0 without --config */

    /* From settings_finish. */
    struct memory_share share;
    bool is_mounted; /* by `weir mount` */
    bool is_erased;  /* by its --mkfs --force */
};

/* A plain memory disk has nowhere to write: it evicts nothing, parks nothing, and when full can only refuse a write. */
static inline bool settings_is_plain(const struct disk_settings *disk)
{
    return disk->store_count == 0 && !disk->spill_path;
}

struct settings {
    uint64_t memory_bytes; /* 0 until it is set, or settings_finish gives it its default */
    char *socket_path;
    char *listen_text;
    struct addrinfo *listen_addresses;
    bool insecure;
    char *tls_certificates_path, *tls_psk_path;
    char *config_path;
    const struct device_settings *device; /* the caller's; NULL if no block device is wanted */
    uint64_t given;                       /* the setting_bit of each that has been set */
    struct disk_settings *disks;
    unsigned disk_count;
    bool is_rehearsal; /* nothing will be started, so settings_finish plans no budget */

    /* From settings_finish. */
    struct promise promise;
    uint64_t page_cache_bytes; /* promised for the page cache above the device; 0 unless device/rights.h needs that */
};

enum setting_scope { SETTING_SERVER, SETTING_DISK };

struct setting {
    const char *name;
    const char *value_name; /* NULL for a switch, which takes "true" or "false" */
    enum setting_scope scope;
    size_t field_offset; /* in the structure of its scope */
    /* A failure's text is only the cause and the way out. */
    int (*parse)(void *field, const char *text, struct failure *failure);
    const char *help;
};

enum { SETTINGS_MAX = 64, SETTINGS_MAX_DISKS = 256 };
enum { SETTINGS_LEAST_SECTOR_BYTES = 512, SETTINGS_MOST_SECTOR_BYTES = 4096 };

/* Ends with an entry that has no name. */
extern const struct setting settings_table[];

static inline uint64_t setting_bit(const struct setting *setting)
{
    return UINT64_C(1) << (setting - settings_table);
}

/* Whether NBD clients may come from beyond loopback. */
static inline bool settings_allow_remote_clients(const struct settings *settings)
{
    return settings->insecure || settings->tls_certificates_path || settings->tls_psk_path;
}

/* Returns NULL if there is none of that name. */
const struct setting *settings_find(const char *name);

/* Settings start zeroed. This adds a disk with the defaults, to which the keys of SETTING_DISK then apply. */
int settings_add_disk(struct settings *settings, struct failure *failure);

/* The key is a long option without its dashes. Add a disk first. Returns -EINVAL for wrong usage. */
int settings_set(struct settings *settings, const char *key, const char *value, struct failure *failure);

/* The same, but a failure's text is only the cause and the way out. */
int settings_apply(struct settings *settings, const struct setting *setting, const char *value,
                   struct failure *failure);

/*
 * Reads the file of --config, checks the options against each other and against the machine, and fills in the budget.
 * That memory is then promised, until settings_free. Returns -EINVAL for wrong usage, or -ENOMEM for a budget that
 * does not fit beside the promises to other servers.
 */
int settings_finish(struct settings *settings, struct failure *failure);

void settings_free(struct settings *settings);

/* As --durability spells it; NULL past the last mode. */
const char *durability_name(enum durability durability);

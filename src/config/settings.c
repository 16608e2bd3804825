/* The table of options, and the parser of each kind of value. */
#include "config/private.h"

#include "export/snapshot/snapshot.h"
#include "store/label/label.h"
#include "store/read_cache/read_cache.h"
#include "store/write_log/write_log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS

/* Long text is cut short, so that the cause still fits on the line. */
#define QUOTED "\"%.200s\""

static int replace_text(char **field, const char *text, struct failure *failure)
{
    char *copy = strdup(text);
    if (!copy)
        return fail_out_of_memory(failure);
    free(*field);
    *field = copy;
    return 0;
}

static int parse_switch(void *field, const char *text, struct failure *failure)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *(bool *)field = i % 2;
            return 0;
        }
    }
    return fail(failure, EINVAL, QUOTED " is neither true nor false", text);
}

bool disk_name_is_valid(const char *name)
{
    size_t length = strlen(name);
    return length <= DISK_NAME_MAX && strspn(name, LETTERS_AND_DIGITS) > 0 &&
           strspn(name, LETTERS_AND_DIGITS "._-") == length;
}

static int parse_name(void *field, const char *text, struct failure *failure)
{
    if (!disk_name_is_valid(text))
        return fail(failure, EINVAL,
                    QUOTED " is not a disk name; use up to %d letters, digits, dots, dashes and underscores, starting "
                           "with a letter or digit",
                    text, DISK_NAME_MAX);
    return replace_text(field, text, failure);
}

static int parse_store(void *field, const char *text, struct failure *failure)
{
    struct disk_settings *disk = CONTAINER_OF(field, struct disk_settings, stores);
    if (!*text)
        return fail(failure, EINVAL, "the path is empty; name a file or a block device");
    if (disk->store_count == LAYOUT_MAX_MEMBERS)
        return fail(failure, EINVAL, "a disk has at most %d stores", LAYOUT_MAX_MEMBERS);
    int error = replace_text(&disk->stores[disk->store_count], text, failure);
    disk->store_count += !error;
    return error;
}

/* Other tools take a bare number as megabytes or as sectors, so a small one is probably a mistake. */
static int check_size(const char *text, uint64_t bytes, uint64_t least, uint64_t most, struct failure *failure)
{
    if (bytes == 0)
        return fail(failure, EINVAL, QUOTED " is zero; give a size such as 64M or 1.5G", text);
    if (bytes < MIB && text[strspn(text, DIGITS)] == '\0')
        return fail(failure, EINVAL, "\"%.64s\" is only %s; did you mean %.64sM? Write %.64sB for bytes", text,
                    units_format_size(bytes).text, text, text);
    if (bytes < least)
        return fail(failure, EINVAL, QUOTED " is too small; give at least %s", text, units_format_size(least).text);
    if (bytes > most)
        return fail(failure, EINVAL, QUOTED " is too large; give at most %s", text, units_format_size(most).text);
    return 0;
}

static int parse_disk_size(void *field, const char *text, struct failure *failure)
{
    struct disk_settings *disk = CONTAINER_OF(field, struct disk_settings, size_bytes);
    uint64_t *bytes = field;
    disk->size_is_share = strchr(text, '%') != NULL;
    int error = disk->size_is_share ? units_parse_share(text, memory_limit_find().bytes, bytes, failure)
                                    : units_parse_size(text, bytes, failure);
    if (!error && disk->size_is_share)
        *bytes = round_up(*bytes, SETTINGS_MOST_SECTOR_BYTES);
    return error ? error : check_size(text, *bytes, 1, DISK_MAX_BYTES, failure);
}

static int parse_sector(void *field, const char *text, struct failure *failure)
{
    uint64_t bytes;
    if (units_parse_size(text, &bytes, failure) < 0 || bytes < SETTINGS_LEAST_SECTOR_BYTES ||
        bytes > SETTINGS_MOST_SECTOR_BYTES || !powerof2(bytes))
        return fail(failure, EINVAL, QUOTED " is not a sector size; choose 512, 1K, 2K or 4K", text);
    *(uint32_t *)field = (uint32_t)bytes;
    return 0;
}

static int parse_memory(void *field, const char *text, struct failure *failure)
{
    uint64_t *bytes = field;
    int error = units_parse_share(text, memory_limit_find().bytes, bytes, failure);
    return error ? error : check_size(text, *bytes, DISK_MIN_MEMORY_BYTES, DISK_MAX_MEMORY_BYTES, failure);
}

static int parse_read_cache_size(void *field, const char *text, struct failure *failure)
{
    int error = units_parse_size(text, field, failure);
    return error ? error : check_size(text, *(uint64_t *)field, READ_CACHE_LEAST_BYTES, READ_CACHE_MOST_BYTES, failure);
}

static int parse_write_log_size(void *field, const char *text, struct failure *failure)
{
    int error = units_parse_size(text, field, failure);
    return error ? error
                 : check_size(text, *(uint64_t *)field, WRITE_LOG_LEAST_BYTES, WRITE_LOG_MOST_FILE_BYTES, failure);
}

static int parse_rate(void *field, const char *text, struct failure *failure)
{
    if (strcasecmp(text, "off") == 0) {
        *(uint64_t *)field = 0;
        return 0;
    }
    char size[64];
    size_t length = strlen(text);
    if (length > 2 && length < sizeof size && strcasecmp(text + length - 2, "/s") == 0) {
        (void)snprintf(size, sizeof size, "%.*s", (int)length - 2, text);
        text = size;
    }
    int error = units_parse_size(text, field, failure);
    return error ? error : check_size(text, *(uint64_t *)field, 4 * KIB, DISK_MAX_BYTES, failure);
}

static int parse_any_path(void *field, const char *text, struct failure *failure)
{
    return *text ? replace_text(field, text, failure) : fail(failure, EINVAL, "the path is empty; give one");
}

static int parse_stripe(void *field, const char *text, struct failure *failure)
{
    uint64_t *bytes = field;
    int error = units_parse_size(text, bytes, failure);
    if (!error && (*bytes == 0 || *bytes % LABEL_BLOCK_BYTES != 0 || *bytes > LABEL_MAX_STRIPE_BYTES))
        return fail(failure, EINVAL, QUOTED " is not a multiple of 4K from 4K to 1G; give one such as 64K", text);
    return error;
}

static int parse_duration(void *field, const char *text, struct failure *failure)
{
    return units_parse_duration(text, field, failure);
}

static int parse_timeout(void *field, const char *text, struct failure *failure)
{
    int error = parse_duration(field, text, failure);
    if (!error && *(uint64_t *)field == 0)
        return fail(failure, EINVAL, QUOTED " is zero; give a duration such as 500ms or 30s", text);
    return error;
}

const char *durability_name(enum durability durability)
{
    static const char *const names[] = {
        [DURABILITY_SAFE] = "safe", [DURABILITY_THROUGH] = "through", [DURABILITY_DEFERRED] = "deferred"};
    return durability < COUNT_OF(names) ? names[durability] : NULL;
}

static int parse_durability(void *field, const char *text, struct failure *failure)
{
    for (enum durability mode = 0; durability_name(mode); mode++) {
        if (strcasecmp(text, durability_name(mode)) == 0) {
            *(enum durability *)field = mode;
            return 0;
        }
    }
    return fail(failure, EINVAL, QUOTED " is not a mode; choose safe, through or deferred", text);
}

static int parse_pageout(void *field, const char *text, struct failure *failure)
{
    for (enum pageout_policy policy = 0; policy <= PAGEOUT_SECOND_LAP; policy++) {
        if (strcasecmp(text, pageout_policy_name(policy)) == 0) {
            *(enum pageout_policy *)field = policy;
            return 0;
        }
    }
    return fail(failure, EINVAL, QUOTED " is not a policy; choose s3-fifo, one-pass or second-lap", text);
}

static int parse_compression(void *field, const char *text, struct failure *failure)
{
    for (enum compression compression = 0; compression < COMPRESSION_KINDS; compression++) {
        if (strcasecmp(text, compression_name(compression)) == 0) {
            *(enum compression *)field = compression;
            return 0;
        }
    }
    return fail(failure, EINVAL, QUOTED " is not an algorithm; choose lz4, zstd or off", text);
}

static int parse_socket_path(void *field, const char *text, struct failure *failure)
{
    if (!*text)
        return fail(failure, EINVAL, "the path is empty; give one such as /tmp/disk.sock");
    if (strlen(text) > SOCKET_PATH_MAX)
        return fail(failure, EINVAL, QUOTED " is too long for a socket: %zu bytes; choose a path of at most %d", text,
                    strlen(text), SOCKET_PATH_MAX);
    return replace_text(field, text, failure);
}

/* Copies the host of HOST:PORT or [HOST]:PORT, and returns the port's text. Returns NULL for any other form. */
static const char *split_address(const char *text, char host[NI_MAXHOST])
{
    const char *colon = strrchr(text, ':');
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, DIGITS)] || strtoul(colon + 1, NULL, 10) > UINT16_MAX)
        return NULL;
    bool bracketed = text[0] == '[' && colon[-1] == ']';
    const char *start = text + bracketed;
    size_t length = (size_t)(colon - start) - bracketed;
    if (length == 0 || length >= NI_MAXHOST || (!bracketed && memchr(start, ':', length)))
        return NULL;
    *(char *)mempcpy(host, start, length) = '\0';
    return colon + 1;
}

/* Resolved once, so that the addresses which are checked are the ones that are bound. */
static int parse_listen(void *field, const char *text, struct failure *failure)
{
    struct settings *settings = CONTAINER_OF(field, struct settings, listen_text);
    char host[NI_MAXHOST];
    const char *port = split_address(text, host);
    if (!port)
        return fail(failure, EINVAL, QUOTED " is not HOST:PORT; give one such as 127.0.0.1:10809 or [::1]:10809", text);

    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    int error = getaddrinfo(host, port, &hints, &addresses);
    if (error)
        return fail(failure, EINVAL, "cannot find the host " QUOTED ": %s", host, gai_strerror(error));
    if (settings->listen_addresses)
        freeaddrinfo(settings->listen_addresses);
    settings->listen_addresses = addresses;
    return replace_text(field, text, failure);
}

#define FIELD(type, field) \
    offsetof(type, field), sizeof((type){0}.field), _Generic((type){0}.field, char * : true, default : false)
#define OF_SERVER(field) SETTING_SERVER, FIELD(struct settings, field)
#define OF_DISK(field) SETTING_DISK, FIELD(struct disk_settings, field)

const struct setting settings_table[] = {
    {"store", "STORE", OF_DISK(stores), parse_store, "the same as the STORE argument"},
    {"name", "NAME", OF_DISK(name), parse_name, "default: the first free of weir0, weir1, ..."},
    {"size", "SIZE", OF_DISK(size_bytes), parse_disk_size, "of a memory disk (2G or 10%), or of a file to create"},
    {"sector-size", "SIZE", OF_DISK(sector_bytes), parse_sector, "512 to 4K; default: the store's, if its data allows"},
    {"memory", "SIZE", OF_SERVER(memory_bytes), parse_memory, "the most data to hold in RAM, such as 2G or 25%"},
    {"wired", NULL, OF_DISK(wired), parse_switch, "allocate and lock the memory now"},
    {"overlay", NULL, OF_DISK(overlay), parse_switch, "only read the store, and hold changes in memory"},
    {"compress", "ALGORITHM", OF_DISK(compression), parse_compression, "lz4 or zstd, for held data that goes idle"},
    {"spill", "DIR", OF_DISK(spill_path), parse_any_path, "let what is held outgrow --memory, into this folder"},
    {"overcommit", NULL, OF_DISK(overcommit), parse_switch, "allow a device or mount that can run out of RAM"},
    {"preload", NULL, OF_DISK(preload), parse_switch, "read the store in at start, as far as it fits"},
    {"warm-start", NULL, OF_DISK(warm_start), parse_switch, "read in at start what was cached the last time"},
    {"pageout", "POLICY", OF_DISK(pageout), parse_pageout, "s3-fifo (default), one-pass or second-lap"},
    {"read-cache", "STORE", OF_DISK(read_cache), parse_any_path, "keep what is read on this fast store too"},
    {"read-cache-size", "SIZE", OF_DISK(read_cache_bytes), parse_read_cache_size, "create the read cache as a file"},
    {"write-log", "STORE", OF_DISK(write_log), parse_any_path, "make flushes durable on this fast store"},
    {"write-log-size", "SIZE", OF_DISK(write_log_bytes), parse_write_log_size, "create the write log as a file"},
    {"stripe", "SIZE", OF_DISK(stripe_bytes), parse_stripe, "the interleave of several stores (their own, or 64K)"},
    {"force", NULL, OF_DISK(force), parse_switch, "erase what a new stripe or an SSD holds"},
    {"discard", NULL, OF_DISK(discard), parse_switch, "let trims make holes in a preallocated image"},
    {"max-rate", "SIZE", OF_DISK(max_rate), parse_rate, "cap background writing, a second, for each store; or off"},
    {"durability", "MODE", OF_DISK(durability), parse_durability, "safe (default), through or deferred"},
    {"journal", "STORE", OF_DISK(journal), parse_any_path, "for deferred; default: STORE.weir-journal"},
    {"delay", "TIME", OF_DISK(delay_ns), parse_duration, "the age at which data is written (5s)"},
    {"store-timeout", "TIME", OF_DISK(store_timeout_ns), parse_timeout,
     "how long a store may fail before requests do (30s)"},
    {"read-only", NULL, OF_DISK(read_only), parse_switch, "refuse writes"},
    {"socket", "PATH", OF_SERVER(socket_path), parse_socket_path, "default: NAME.nbd in the run folder"},
    {"listen", "HOST:PORT", OF_SERVER(listen_text), parse_listen, "serve on TCP; port 0 takes any free one"},
    {"vhost-user", "PATH", OF_DISK(vhost_user_path), parse_socket_path, "also serve a virtual machine, on this socket"},
    {"tls-certificates", "DIR", OF_SERVER(tls_certificates_path), parse_any_path,
     "require TLS, and a client certificate"},
    {"tls-psk", "FILE", OF_SERVER(tls_psk_path), parse_any_path, "require TLS, and one of these pre-shared keys"},
    {"insecure", NULL, OF_SERVER(insecure), parse_switch, "let --listen reach beyond loopback, unprotected"},
    {"config", "FILE", OF_SERVER(config_path), parse_any_path, "serve the disks that this INI file describes"},
    {0},
};
_Static_assert(COUNT_OF(settings_table) <= SETTINGS_MAX, "each setting needs a bit of `given`");

int settings_add_disk(struct settings *settings, struct failure *failure)
{
    struct disk_settings *disks = reallocarray(settings->disks, settings->disk_count + 1, sizeof *disks);
    if (!disks)
        return fail_out_of_memory(failure);
    settings->disks = disks;
    disks[settings->disk_count++] = (struct disk_settings){
        .durability = DURABILITY_SAFE,
        .delay_ns = 5 * SECOND_NS,
        .store_timeout_ns = 30 * SECOND_NS,
    };
    return 0;
}

struct disk_policy settings_policy(const struct disk_settings *disk)
{
    return disk_policy_for((struct disk_mode){
        .durability = disk->durability,
        .has_store = disk->store_count > 0,
        .spills = disk->spill_path != NULL,
        .compresses = disk->compression != COMPRESSION_NONE,
        .overlay = disk->overlay,
        .read_only = disk->read_only,
    });
}

const struct setting *settings_find(const char *name)
{
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (strcmp(setting->name, name) == 0)
            return setting;
    return NULL;
}

int settings_apply(struct settings *settings, const struct setting *setting, const char *value, struct failure *failure)
{
    ASSERT(setting->scope == SETTING_SERVER || settings->disk_count > 0);
    void *owner = setting->scope == SETTING_DISK ? (void *)&settings->disks[settings->disk_count - 1] : settings;
    settings->given |= setting_bit(setting);
    int error = setting->parse((char *)owner + setting->field_offset, value, failure);
    return error && error != -ENOMEM ? -EINVAL : error;
}

int settings_set(struct settings *settings, const char *key, const char *value, struct failure *failure)
{
    const struct setting *setting = settings_find(key);
    if (!setting)
        return fail(failure, EINVAL, QUOTED " is not an option; see \"weir serve --help\"", key);
    struct failure cause;
    int error = settings_apply(settings, setting, value, &cause);
    return error ? fail(failure, -error, "--%s: %s", key, cause.text) : 0;
}

static void free_texts(enum setting_scope scope, void *owner)
{
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        void *field = (char *)owner + setting->field_offset;
        if (setting->scope == scope && setting->is_text)
            free(*(char **)field);
    }
}

void settings_free_disk(struct disk_settings *disk)
{
    free_texts(SETTING_DISK, disk);
    for (unsigned store = 0; store < disk->store_count; store++)
        free(disk->stores[store]);
    snapshot_link_close(disk->base);
    *disk = (struct disk_settings){0};
}

void settings_free(struct settings *settings)
{
    for (unsigned i = 0; i < settings->disk_count; i++)
        settings_free_disk(&settings->disks[i]);
    free(settings->disks);
    free_texts(SETTING_SERVER, settings);
    free(settings->start_folder);
    promise_close(settings->promise);
    if (settings->listen_addresses)
        freeaddrinfo(settings->listen_addresses);
    *settings = (struct settings){0};
}

struct path_text settings_path_from_start(const struct settings *settings, const char *path)
{
    struct path_text full;
    if (path[0] == '/' || !settings->start_folder)
        (void)snprintf(full.text, sizeof full.text, "%s", path);
    else
        (void)snprintf(full.text, sizeof full.text, "%s/%s", settings->start_folder, path);
    return full;
}

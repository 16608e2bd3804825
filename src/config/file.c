/* Gives the sections and keys of the INI file their meaning. docs/reference/config.md has the rules. */
#include "config/private.h"

#include "store/stack/stack.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { KEY_MAX = 64 };

struct reading {
    struct config_listener listener;
    struct settings *settings;
    int folder_length;    /* relative paths start from this much of the INI file's own path */
    unsigned server_line; /* the line of [weir], or 0 */

    enum setting_scope scope; /* this and the rest describe the open section */
    unsigned section_line, key_count;
};

int config_blame_line(const struct settings *settings, unsigned line, int error, struct failure *failure)
{
    struct failure cause = *failure;
    if (!line)
        return fail(failure, -error, "%.300s: %s", settings->config_path, cause.text);
    return fail(failure, -error, "%.300s:%u: %s", settings->config_path, line, cause.text);
}

int config_blame_disk(const struct settings *settings, const struct disk_settings *disk, int error,
                      struct failure *failure)
{
    if (!disk->config_line)
        return error;
    struct failure cause = *failure;
    fail(failure, -error, "[disk %s]: %s", disk->name, cause.text);
    return config_blame_line(settings, disk->config_line, error, failure);
}

static struct disk_settings *last_disk(const struct reading *reading)
{
    return &reading->settings->disks[reading->settings->disk_count - 1];
}

static unsigned *line_of(const struct reading *reading, const struct setting *setting)
{
    unsigned *lines = setting->scope == SETTING_DISK ? last_disk(reading)->key_lines : reading->settings->key_lines;
    return &lines[setting - settings_table];
}

static int end_section(struct reading *reading, struct failure *failure)
{
    if (!reading->section_line || reading->scope == SETTING_SERVER || reading->key_count > 0)
        return 0;
    reading->listener.line = reading->section_line;
    return fail(failure, EINVAL, "[disk %s] is empty; give it a store, or a size for a memory disk",
                last_disk(reading)->name);
}

static int begin_server(struct reading *reading, struct failure *failure)
{
    if (reading->server_line)
        return fail(failure, EINVAL, "[weir] is already on line %u; make the two sections one", reading->server_line);
    reading->server_line = reading->listener.line;
    reading->scope = SETTING_SERVER;
    return 0;
}

static int begin_disk(struct reading *reading, const char *name, struct failure *failure)
{
    struct settings *settings = reading->settings;
    if (!*name)
        return fail(failure, EINVAL, "the disk has no name; write [disk NAME]");
    for (unsigned i = 0; i < settings->disk_count; i++)
        if (strcmp(settings->disks[i].name, name) == 0)
            return fail(failure, EINVAL, "[disk %s] is already on line %u; give this one another name", name,
                        settings->disks[i].config_line);
    if (settings->disk_count == SETTINGS_MAX_DISKS)
        return fail(failure, EINVAL, "a server has at most %d disks; start another for the rest", SETTINGS_MAX_DISKS);
    int error = settings_add_disk(settings, failure);
    if (error)
        return error;
    last_disk(reading)->config_line = reading->listener.line;
    reading->scope = SETTING_DISK;
    return settings_apply(settings, settings_find("name"), name, failure);
}

static int take_heading(struct config_listener *listener, char *text, struct failure *failure)
{
    struct reading *reading = CONTAINER_OF(listener, struct reading, listener);
    int error = end_section(reading, failure);
    if (error)
        return error;
    reading->section_line = listener->line;
    reading->key_count = 0;

    if (strcasecmp(text, "weir") == 0)
        return begin_server(reading, failure);
    size_t word_length = strcspn(text, " \t");
    if (word_length == strlen("disk") && strncasecmp(text, "disk", word_length) == 0)
        return begin_disk(reading, config_unwrap(text + word_length), failure);
    return fail(failure, EINVAL, "[%.200s] is not a section; write [weir] or [disk NAME]", text);
}

/* "Max_Rate" and "--max-rate" both mean max-rate. */
static const struct setting *find_key(const char *key, struct failure *failure)
{
    char plain[KEY_MAX];
    (void)snprintf(plain, sizeof plain, "%s", key + strspn(key, "-"));
    for (char *letter = plain; *letter; letter++)
        *letter = (char)(*letter == '_' ? '-' : tolower((unsigned char)*letter));
    const struct setting *found = settings_find(plain);
    if (found)
        return found;

    struct spelling spelling = {.typed = plain};
    for (const struct setting *setting = settings_table; setting->name; setting++)
        spelling_offer(&spelling, setting->name);
    if (spelling.best)
        fail(failure, EINVAL, "\"%.200s\" is not a key; did you mean \"%s\"?", key, spelling.best);
    else
        fail(failure, EINVAL, "\"%.200s\" is not a key; write KEY = VALUE, with an option of \"weir serve --help\"",
             key);
    return NULL;
}

static int check_place(const struct reading *reading, const struct setting *setting, struct failure *failure)
{
    if (setting == settings_find("config"))
        return fail(failure, EINVAL, "one file cannot include another; copy its sections here");
    if (setting == settings_find("name"))
        return fail(failure, EINVAL, "a disk takes its name from its heading; write [disk NAME]");
    if (!reading->section_line || setting->scope != reading->scope)
        return fail(failure, EINVAL, "%s",
                    setting->scope == SETTING_SERVER ? "this is for the whole server; put it under [weir]"
                                                     : "this is for one disk; put it under [disk NAME]");
    unsigned earlier_line = *line_of(reading, setting);
    if (earlier_line && setting != settings_find("store"))
        return fail(failure, EINVAL, "it is already set on line %u; remove one of the two", earlier_line);
    return 0;
}

/* Where a relative path begins in the value, or NULL if the value has none. */
static const char *find_relative_path(const struct setting *setting, const char *value)
{
    const char *kind = setting->value_name ? setting->value_name : "", *path = NULL;
    if (strcmp(kind, "STORE") == 0)
        path = source_path_of(value);
    else if (!strcmp(kind, "PATH") || !strcmp(kind, "DIR") || !strcmp(kind, "FILE"))
        path = value;
    return path && *path && *path != '/' ? path : NULL;
}

static int take_value(struct reading *reading, const struct setting *setting, const char *value,
                      struct failure *failure)
{
    if (!value && setting->value_name)
        return fail(failure, EINVAL, "it needs a value; write %s = %s", setting->name, setting->value_name);
    if (reading->settings->overridden & setting_bit(setting))
        return 0;
    const char *path = value ? find_relative_path(setting, value) : NULL;
    if (!path)
        return settings_apply(reading->settings, setting, value ? value : "true", failure);
    char full[PATH_MAX + CONFIG_LINE_MAX];
    (void)snprintf(full, sizeof full, "%.*s%.*s%s", (int)(path - value), value, reading->folder_length,
                   reading->settings->config_path, path);
    return settings_apply(reading->settings, setting, full, failure);
}

static int take_key(struct config_listener *listener, const char *key, const char *value, struct failure *failure)
{
    struct reading *reading = CONTAINER_OF(listener, struct reading, listener);
    const struct setting *setting = find_key(key, failure);
    if (!setting)
        return -EINVAL;
    struct failure cause;
    int error = check_place(reading, setting, &cause);
    if (!error)
        error = take_value(reading, setting, value, &cause);
    if (error)
        return fail(failure, -error, "%s: %s", setting->name, cause.text);
    *line_of(reading, setting) = listener->line;
    reading->key_count++;
    return 0;
}

static int refuse_disk_options(const struct settings *settings, struct failure *failure)
{
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (setting->scope == SETTING_DISK && settings->given & setting_bit(setting))
            return fail(failure, EINVAL,
                        "--%s is for one disk, so it cannot go with --config; put it under [disk NAME] in %s",
                        setting->name, settings->config_path);
    return 0;
}

static int read_file(struct settings *settings, FILE *file, struct failure *failure)
{
    struct reading reading = {
        .listener = {.heading = take_heading, .key = take_key},
        .settings = settings,
    };
    /* A pipe, such as /dev/stdin, is in no folder that paths could be relative to. */
    const char *path = settings->config_path, *slash = strrchr(path, '/');
    struct stat status;
    if (slash && fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) && strcmp(path, "/dev/stdin") != 0)
        reading.folder_length = (int)(slash + 1 - path);

    settings->overridden = settings->given;
    settings->disk_count = 0;
    int error = config_parse(file, &reading.listener, failure);
    if (!error)
        error = end_section(&reading, failure);
    if (error)
        return config_blame_line(settings, reading.listener.line, error, failure);
    if (settings->disk_count == 0)
        return fail(failure, EINVAL, "%s has no disk; add a [disk NAME] section with a store or a size", path);
    return 0;
}

int config_read(struct settings *settings, struct failure *failure)
{
    int error = refuse_disk_options(settings, failure);
    if (error)
        return error;
    FILE *file = fopen(settings_path_from_start(settings, settings->config_path).text, "re");
    if (!file)
        return fail(failure, errno, "--config: cannot open %s: %s", settings->config_path, strerror(errno));
    error = read_file(settings, file, failure);
    (void)fclose(file);
    return error;
}

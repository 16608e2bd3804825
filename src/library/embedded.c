/* weir_open runs a disk, with an engine of its own, inside the caller's process. */
#include "library/handle.h"
#include "runtime/runtime.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* How long weir_close waits for I/O that is stuck in the kernel. */
enum { HALT_TIMEOUT_SECONDS = 10 };

/*
 * What the engine's threads use. It is allocated apart from the handle, because it is never freed if a store is stuck.
 */
struct instance {
    struct settings settings;
    struct resources *resources;
    struct engine *engine;
    struct disk_thread *thread;
};

struct embedded {
    struct weir_disk handle;
    struct disk *disk;
    struct instance *instance;
};

struct waiter {
    struct disk_request request;
    sem_t ended;
};

static void wake_waiter(struct disk_request *request)
{
    sem_post(&CONTAINER_OF(request, struct waiter, request)->ended);
}

static int perform(struct weir_disk *handle, struct direct_request request, const void *bytes)
{
    const struct iovec segment = {(void *)bytes, (size_t)request.length};
    struct waiter waiter;
    waiter.request = (struct disk_request){
        .op = direct_disk_op((enum direct_op)request.op),
        .offset = request.offset,
        .length = request.length,
        .segments = &segment,
        .done = wake_waiter,
    };
    sem_init(&waiter.ended, 0, 0);
    int cancellation = cancellation_defer();
    if (!disk_submit(CONTAINER_OF(handle, struct embedded, handle)->disk, &waiter.request))
        (void)TEMP_FAILURE_RETRY(sem_wait(&waiter.ended));
    cancellation_restore(cancellation);
    sem_destroy(&waiter.ended);
    return waiter.request.error;
}

/* An overwrite cannot wait or be cancelled, so it is spared what perform does about those. */
static int change_embedded(struct weir_disk *handle, struct direct_request request, const void *bytes)
{
    if (request.op != DIRECT_WRITE || !request.length)
        return perform(handle, request, bytes);
    uint64_t done =
        disk_overwrite(CONTAINER_OF(handle, struct embedded, handle)->disk, bytes, request.length, request.offset);
    if (done == request.length)
        return 0;
    request.offset += done;
    request.length -= done;
    return perform(handle, request, (const char *)bytes + done);
}

static int read_embedded(struct weir_disk *handle, void *buffer, size_t length, uint64_t offset)
{
    return perform(handle, (struct direct_request){DIRECT_READ, offset, length}, buffer);
}

static int get_embedded_stats(struct weir_disk *handle, struct direct_stats *of_disk, struct weir_stats *stats)
{
    *of_disk = direct_stats_of(CONTAINER_OF(handle, struct embedded, handle)->disk);
    stats->mapping = WEIR_MAP_DIRECT;
    return 0;
}

static int close_instance(struct instance *instance, bool undo)
{
    if (!engine_halt(instance->engine, HALT_TIMEOUT_SECONDS))
        return -ETIMEDOUT;
    engine_close(instance->engine);
    resources_destroy(instance->resources, undo);
    settings_free(&instance->settings);
    free(instance);
    return 0;
}

static int close_embedded(struct weir_disk *handle)
{
    int sync_error = perform(handle, (struct direct_request){.op = DIRECT_SYNC}, NULL);
    int halt_error = close_instance(CONTAINER_OF(handle, struct embedded, handle)->instance, false);
    return sync_error ? sync_error : halt_error;
}

static const struct handle_ops embedded_ops = {read_embedded, change_embedded, get_embedded_stats, close_embedded};

static bool needs_server(const struct setting *setting)
{
    if (setting->scope == SETTING_SERVER)
        return strcmp(setting->name, "memory") != 0;
    return strcmp(setting->name, "vhost-user") == 0;
}

/* Takes the option at *next, with its value if that is the next argument. */
static int take_option(struct settings *settings, const char *const **next, struct failure *failure)
{
    const char *word = *(*next)++, *end = strchrnul(word, '=');
    char name[64] = "";
    if (word[1] == '-')
        (void)snprintf(name, sizeof name, "%.*s", (int)MIN(end - word - 2, (ptrdiff_t)sizeof name), word + 2);
    const struct setting *setting = settings_find(name);
    if (!setting)
        return fail(failure, EINVAL, "\"%.200s\" is not an option; see \"weir serve --help\"", word);
    if (needs_server(setting))
        return fail(failure, EINVAL,
                    "--%s is not for an embedded disk; run \"weir serve\" with it, and use weir_connect",
                    setting->name);
    if (!*end && setting->value_name && !**next)
        return fail(failure, EINVAL, "--%s needs a value: %s", setting->name, setting->value_name);
    const char *value = *end ? end + 1 : setting->value_name ? *(*next)++ : "true";
    return settings_set(settings, setting->name, value, failure);
}

static int read_settings(struct settings *settings, const char *const *next, struct failure *failure)
{
    int error = settings_add_disk(settings, failure);
    for (bool only_stores = false; !error && *next;) {
        if (only_stores || **next != '-') {
            error = settings_set(settings, "store", *next++, failure);
        } else if (strcmp(*next, "--") == 0) {
            only_stores = true;
            next++;
        } else {
            error = take_option(settings, &next, failure);
        }
    }
    return error ? error : runtime_finish_settings(settings, failure);
}

struct opening {
    const char *const *arguments;
    struct embedded *embedded;
    struct failure failure;
    int error;
};

static int open_instance(struct instance *instance, const char *const *arguments, struct failure *failure)
{
    struct settings *settings = &instance->settings;
    int error = read_settings(settings, arguments, failure);
    if (error)
        return error;
    const struct disk_settings *disk = &settings->disks[0];
    error = resources_create(disk, disk->share.most_bytes, &instance->resources, failure);
    if (!error)
        error = engine_open(&(struct engine_options){0}, &instance->engine, failure);
    if (!error)
        error = engine_open_disk(instance->engine, disk->name ? disk->name : "embedded", instance->resources,
                                 &instance->thread, failure);
    return error;
}

static void *run_opening(void *argument)
{
    struct opening *opening = argument;
    struct embedded *embedded = opening->embedded;
    embedded->instance = calloc(1, sizeof *embedded->instance);
    if (!embedded->instance) {
        opening->error = fail_out_of_memory(&opening->failure);
        return NULL;
    }
    opening->error = open_instance(embedded->instance, opening->arguments, &opening->failure);
    if (opening->error) {
        (void)close_instance(embedded->instance, true);
        return NULL;
    }
    embedded->disk = disk_thread_disk(embedded->instance->thread);
    embedded->handle.size_bytes = disk_size(embedded->disk);
    embedded->handle.read_only = disk_is_read_only(embedded->disk);
    return NULL;
}

/*
 * Opens the disk on a thread that has every signal blocked. The engine's threads inherit that mask, and a SIGPIPE or
 * SIGXFSZ that the opening raises ends with the thread instead of reaching the program.
 */
static int open_on_own_thread(struct opening *opening)
{
    sigset_t all, callers;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int code = pthread_create(&thread, NULL, run_opening, opening);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (code)
        return fail(&opening->failure, code, "cannot start a thread: %s", strerror(code));
    int cancellation = cancellation_defer();
    pthread_join(thread, NULL);
    cancellation_restore(cancellation);
    return opening->error;
}

static int open_embedded(struct opening *opening, struct weir_disk **disk)
{
    if (disk)
        *disk = NULL;
    if (!disk || !opening->arguments)
        return fail(&opening->failure, EINVAL, "weir_open needs a list of arguments, and a place for the handle");
    opening->embedded = handle_allocate(sizeof *opening->embedded, &embedded_ops);
    if (!opening->embedded)
        return fail_out_of_memory(&opening->failure);
    int error = open_on_own_thread(opening);
    if (error)
        handle_free(&opening->embedded->handle);
    else
        *disk = &opening->embedded->handle;
    return error;
}

_Static_assert(sizeof(struct failure) <= WEIR_MESSAGE_BYTES, "the header promises room for any message");

int weir_open(const char *const *arguments, struct weir_disk **disk, char *message, size_t message_bytes)
{
    struct opening opening = {.arguments = arguments};
    int error = open_embedded(&opening, disk);
    if (message)
        (void)snprintf(message, message_bytes, "%s", error ? opening.failure.text : "");
    return error;
}

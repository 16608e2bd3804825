/* The loader's thread: it reads pages into the cache behind the clients' own reads, and saves the list of them. */
#include "runtime/loader.h"

#include "runtime/warm_list.h"

#include <pthread.h>
#include <stdlib.h>

/* The disk paces the reads. The loader only keeps enough requests waiting for scattered pages to keep a store busy. */
enum { REQUESTS = 48 };
#define REQUEST_BYTES (128 * KIB)

/* The pause between two saves doubles from the first to the longest, so that even a short run leaves a list. */
#define FIRST_SAVE_PAUSE_NS SECOND_NS
#define LONGEST_SAVE_PAUSE_NS (60 * SECOND_NS)
/* A pause is also at least this many times as long as the save before it took. */
enum { PAUSE_PER_SAVE = 100 };
/* A stop waits this long for the last save. A cache too large to be listed by then keeps its previous list. */
#define LAST_SAVE_NS (5 * SECOND_NS)

struct load_request {
    struct disk_request request;
    struct loader *loader;
    SLIST_ENTRY(load_request) link;
};

struct loader {
    const struct disk_settings *settings;
    struct disk *disk;
    const char *log_name;
    struct journal_name list_path;
    pthread_t thread;
    _Atomic uint64_t save_deadline_ns;

    /* These belong to the thread. */
    uint64_t next_save_ns, save_pause_ns;
    uint64_t saved_traffic_bytes; /* what clients had read and written at the last save */

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    bool is_stopping;
    struct loader_status status;
    struct load_progress *progress; /* the part of the status that the requests count towards */
    int load_error;                 /* the first that a request of this load met; -ENOBUFS once memory is full */
    unsigned busy_count;
    SLIST_HEAD(, load_request) idle;
    struct load_request requests[REQUESTS];
};

/* ---- Loading ---- */

static void request_ended(struct disk_request *request)
{
    struct load_request *load = CONTAINER_OF(request, struct load_request, request);
    struct loader *loader = load->loader;
    pthread_mutex_lock(&loader->lock);
    if (!request->error)
        loader->progress->loaded_bytes += request->length;
    else if (!loader->load_error)
        loader->load_error = request->error;
    SLIST_INSERT_HEAD(&loader->idle, load, link);
    loader->busy_count--;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->lock);
}

/* Waits for a free request. Returns NULL if the load must not go on. */
static struct load_request *take_request(struct loader *loader)
{
    pthread_mutex_lock(&loader->lock);
    while (SLIST_EMPTY(&loader->idle) && !loader->is_stopping)
        pthread_cond_wait(&loader->changed, &loader->lock);
    struct load_request *load = loader->is_stopping || loader->load_error ? NULL : SLIST_FIRST(&loader->idle);
    if (load) {
        SLIST_REMOVE_HEAD(&loader->idle, link);
        loader->busy_count++;
    }
    pthread_mutex_unlock(&loader->lock);
    return load;
}

/* Asks for these bytes of the disk, and returns whether the load may go on. */
static bool load_span(struct loader *loader, struct span bytes, unsigned flags)
{
    for (uint64_t offset = bytes.start; offset < bytes.end; offset += REQUEST_BYTES) {
        struct load_request *load = take_request(loader);
        if (!load)
            return false;
        load->request = (struct disk_request){
            .op = DISK_PREFETCH,
            .flags = DISK_BACKGROUND | flags,
            .offset = offset,
            .length = MIN(REQUEST_BYTES, bytes.end - offset),
            .done = request_ended,
        };
        if (disk_submit(loader->disk, &load->request))
            request_ended(&load->request);
    }
    return true;
}

static void begin_load(struct loader *loader, struct load_progress *progress, uint64_t goal_bytes)
{
    pthread_mutex_lock(&loader->lock);
    loader->progress = progress;
    loader->load_error = 0;
    progress->goal_bytes = goal_bytes;
    pthread_mutex_unlock(&loader->lock);
}

/* Waits for the load's requests. Returns false if the disk stopped first. */
static bool end_load(struct loader *loader)
{
    pthread_mutex_lock(&loader->lock);
    while (loader->busy_count && !loader->is_stopping)
        pthread_cond_wait(&loader->changed, &loader->lock);
    struct load_progress *progress = loader->progress;
    bool has_ended = !loader->busy_count && loader->load_error != -ESHUTDOWN &&
                     (loader->load_error || !loader->is_stopping || progress->loaded_bytes == progress->goal_bytes);
    if (has_ended) {
        progress->is_loading = false;
        progress->error = loader->load_error == -ENOBUFS ? 0 : loader->load_error;
        if (!progress->error)
            progress->goal_bytes = progress->loaded_bytes;
    }
    pthread_mutex_unlock(&loader->lock);
    return has_ended;
}

/* The disk may have been larger when the list was saved. */
static struct span bytes_of_run(const struct loader *loader, struct cached_run run)
{
    uint64_t size_bytes = disk_size(loader->disk);
    return (struct span){MIN(run.pages.start * FRAME_BYTES, size_bytes), MIN(run.pages.end * FRAME_BYTES, size_bytes)};
}

static uint64_t count_listed_bytes(const struct loader *loader, FILE *file)
{
    struct warm_list list;
    uint64_t count = 0;
    if (warm_list_rewind(&list, file))
        return 0;
    for (struct cached_run run; warm_list_next(&list, &run) > 0;) {
        struct span bytes = bytes_of_run(loader, run);
        count += bytes.end - bytes.start;
    }
    return count;
}

/* Asks for the listed pages of one heat, and returns whether the load may go on. */
static bool load_heat(struct loader *loader, FILE *file, enum heat heat)
{
    struct warm_list list;
    if (warm_list_rewind(&list, file))
        return false;
    for (struct cached_run run; warm_list_next(&list, &run) > 0;)
        if (run.heat == heat && !load_span(loader, bytes_of_run(loader, run), heat >= HEAT_REUSED ? DISK_HOT : 0))
            return false;
    return true;
}

static void ignore_list(struct loader *loader, int error)
{
    if (loader->log_name)
        log_warning(loader->log_name, "--warm-start ignores %s: %s; the cache starts cold", loader->list_path.text,
                    warm_file_error_text(error));
    pthread_mutex_lock(&loader->lock);
    loader->status.list_is_ignored = true;
    pthread_mutex_unlock(&loader->lock);
}

/* Returns as end_load does. */
static bool load_list(struct loader *loader)
{
    FILE *file;
    int error = warm_file_open(loader->list_path.text, &file);
    if (error && error != -ENOENT)
        ignore_list(loader, error);
    begin_load(loader, &loader->status.warm_start, error ? 0 : count_listed_bytes(loader, file));
    if (!error) {
        for (int heat = HEAT_LEVELS - 1; heat >= 0 && load_heat(loader, file, (enum heat)heat); heat--)
            continue;
        (void)fclose(file);
    }
    return end_load(loader);
}

/* ---- Saving ---- */

/* A disk that no client has used since the last save has nothing new to list, and leaves the state folder asleep. */
static void save_list(struct loader *loader)
{
    struct disk_stats stats;
    disk_get_stats(loader->disk, &stats);
    uint64_t traffic_bytes = stats.hit_bytes + stats.miss_bytes + stats.written_bytes, listed_bytes = 0;
    if (traffic_bytes == loader->saved_traffic_bytes)
        return;
    int error = warm_file_save(&loader->list_path, loader->disk, &loader->save_deadline_ns, &listed_bytes);
    if (error == -EWOULDBLOCK)
        return;
    if (!error)
        loader->saved_traffic_bytes = traffic_bytes;
    if (error && error != loader->status.save_error && loader->log_name)
        log_warning(loader->log_name, "--warm-start cannot save %s: %s; the next start may be cold",
                    loader->list_path.text, strerror(-error));
    pthread_mutex_lock(&loader->lock);
    loader->status.save_error = error;
    if (!error)
        loader->status.saved_bytes = listed_bytes;
    pthread_mutex_unlock(&loader->lock);
}

static void save_if_due(struct loader *loader)
{
    uint64_t began_ns = clock_now_ns();
    if (began_ns < loader->next_save_ns)
        return;
    save_list(loader);
    uint64_t now_ns = clock_now_ns();
    loader->save_pause_ns = MIN(2 * loader->save_pause_ns, LONGEST_SAVE_PAUSE_NS);
    loader->next_save_ns = now_ns + MAX(loader->save_pause_ns, PAUSE_PER_SAVE * (now_ns - began_ns));
}

/* Returns false if the disk is stopping. */
static bool await_next_save(struct loader *loader)
{
    const struct timespec due = clock_timespec_of(loader->next_save_ns);
    pthread_mutex_lock(&loader->lock);
    while (!loader->is_stopping && !pthread_cond_clockwait(&loader->changed, &loader->lock, CLOCK_MONOTONIC, &due))
        continue;
    bool goes_on = !loader->is_stopping;
    pthread_mutex_unlock(&loader->lock);
    return goes_on;
}

/* ---- The thread ---- */

/* A preload can take hours, so the list is saved meanwhile. */
static void preload(struct loader *loader)
{
    uint64_t goal_bytes = loader->status.preload.goal_bytes;
    begin_load(loader, &loader->status.preload, goal_bytes);
    for (uint64_t offset = 0; offset < goal_bytes; offset += REQUEST_BYTES) {
        if (!load_span(loader, (struct span){offset, MIN(offset + REQUEST_BYTES, goal_bytes)}, 0))
            break;
        save_if_due(loader);
    }
    end_load(loader);
}

static void *run_loader(void *argument)
{
    struct loader *loader = argument;
    const struct disk_settings *settings = loader->settings;
    pthread_setname_np(pthread_self(), "weir-loader");
    /* A disk that stops before it has read its list in keeps that list, which is worth more than the part it read. */
    if (settings->warm_start && !load_list(loader))
        return NULL;
    loader->next_save_ns = settings->warm_start ? clock_now_ns() + FIRST_SAVE_PAUSE_NS : NEVER_NS;
    if (settings->preload)
        preload(loader);
    if (!settings->warm_start)
        return NULL;
    while (await_next_save(loader))
        save_if_due(loader);
    save_list(loader);
    return NULL;
}

int loader_start(const struct resources *resources, struct disk *disk, const char *log_name, struct loader **result)
{
    const struct disk_settings *settings = resources->settings;
    if (!settings->warm_start && !settings->preload)
        return 0;
    struct loader *loader = malloc(sizeof *loader);
    if (!loader)
        return -ENOMEM;
    *loader = (struct loader){
        .settings = settings,
        .disk = disk,
        .log_name = log_name,
        .list_path = warm_file_path(resources),
        .save_deadline_ns = NEVER_NS,
        .save_pause_ns = FIRST_SAVE_PAUSE_NS,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .status.warm_start.is_loading = settings->warm_start,
        .status.preload.is_loading = settings->preload,
        .status.list_path = loader->list_path.text,
    };
    loader->status.preload.goal_bytes = MIN(disk_size(disk), settings->share.preload_bytes);
    for (struct load_request *load = loader->requests; load < loader->requests + REQUESTS; load++) {
        load->loader = loader;
        SLIST_INSERT_HEAD(&loader->idle, load, link);
    }
    int code = pthread_create(&loader->thread, NULL, run_loader, loader);
    if (code)
        free(loader);
    else
        *result = loader;
    return -code;
}

void loader_stop(struct loader *loader)
{
    if (!loader)
        return;
    loader->save_deadline_ns = clock_now_ns() + LAST_SAVE_NS;
    pthread_mutex_lock(&loader->lock);
    loader->is_stopping = true;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->lock);
    pthread_join(loader->thread, NULL);
}

void loader_free(struct loader *loader)
{
    free(loader);
}

struct loader_status loader_get_status(struct loader *loader)
{
    if (!loader)
        return (struct loader_status){0};
    pthread_mutex_lock(&loader->lock);
    struct loader_status status = loader->status;
    pthread_mutex_unlock(&loader->lock);
    return status;
}

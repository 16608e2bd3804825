/*
 * What every other folder stands on: arithmetic, assertions, the clock, messages, units, the event loop and sockets.
 *
 * The first three sections are only macros and inline functions. Code that links nothing from this folder, such as
 * the Ceph plug-in, may use those.
 */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX */
#include <sys/queue.h>
#include <sys/types.h>
#include <sys/un.h>
#include <time.h>

/* ---- Constants and arithmetic ---- */

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define MICROSECOND_NS UINT64_C(1000)
#define MILLISECOND_NS UINT64_C(1000000)
#define SECOND_NS UINT64_C(1000000000)
#define NEVER_NS UINT64_MAX

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* Tells the processor that this is a spin, so that it favours the core's other thread. */
static inline void spin_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return divide_up(value, unit) * unit;
}

static inline uint64_t round_down(uint64_t value, uint64_t unit)
{
    return value - value % unit;
}

static inline uint64_t clamp(uint64_t value, uint64_t least, uint64_t most)
{
    return MAX(least, MIN(value, most));
}

static inline bool is_all_zero(const char *bytes, size_t length)
{
    return !length || (!*bytes && !memcmp(bytes, bytes + 1, length - 1));
}

/* How long the bytes take at that rate: 0 for no bytes, and never more than a few years, even at a rate of 0. */
static inline uint64_t transfer_ns(uint64_t bytes, uint64_t bytes_per_second)
{
    const double most_seconds = 1e8;
    return bytes ? (uint64_t)(MIN((double)bytes / (double)bytes_per_second, most_seconds) * SECOND_NS) : 0;
}

/* The pause before the next try after one more failure. It doubles each time. Pass 0 as `last_ns` after a success. */
static inline uint64_t backoff_next_ns(uint64_t last_ns, uint64_t first_ns, uint64_t longest_ns)
{
    return MIN(MAX(2 * last_ns, first_ns), longest_ns);
}

/* ---- Assertions ---- */

/* These check Weir's own logic. One that fails ends the process; if that is a worker, the keeper starts another. */

#ifdef NDEBUG
#error "Weir's assertions guard people's data, so it is not built with NDEBUG"
#endif

/* For a check that is cheap enough to be made in every build. */
#define ASSERT(condition) assert(condition)

/* For a check on a hot path, or a costly one. It is made in the simulator, the unit tests and the sanitizer builds. */
#ifdef WEIR_CHECKED
#define ASSERT_SLOW(condition) assert(condition)
#else
#define ASSERT_SLOW(condition) ((void)(0 && (condition)))
#endif

/* ---- The clock ---- */

static inline uint64_t clock_ns_of(struct timespec time)
{
    return (uint64_t)time.tv_sec * SECOND_NS + (uint64_t)time.tv_nsec;
}

static inline struct timespec clock_timespec_of(uint64_t time_ns)
{
    return (struct timespec){(time_t)(time_ns / SECOND_NS), (long)(time_ns % SECOND_NS)};
}

/* Monotonic, and the same in every process of the machine. */
static inline uint64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return clock_ns_of(now);
}

/* A deadline for pthread_timedjoin_np or sem_timedwait, which go by the wall clock. */
static inline struct timespec clock_join_deadline(uint64_t timeout_ns)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return clock_timespec_of(clock_ns_of(now) + timeout_ns);
}

/* ---- Failures and the log ---- */

/* Why something could not be set up, in words for a person. The function that fails never prints it. */
struct failure {
    char text[1024]; /* one line: the thing, the cause and the way out */
};

/* Fills in the text and returns -code, for `return fail(...)`. */
__attribute__((format(printf, 3, 4))) int fail(struct failure *failure, int code, const char *format, ...);

int fail_out_of_memory(struct failure *failure);

/*
 * Writes "weir: MESSAGE\n" to standard error in one write, whatever other threads and processes write there. Control
 * characters are escaped, so a file name cannot forge a line or drive the terminal. A message that does not fit in
 * PIPE_BUF ends in "...". errno is kept.
 *
 * Only the server and the commands log. Code that runs inside another program, through libweir, must not.
 */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

/*
 * The lines of a server's log, which also have the time and the name of a disk. An event is routine, and a warning is
 * something that an operator should look at. Either line is dropped if nobody reads standard error.
 */
__attribute__((format(printf, 2, 3))) void log_event(const char *disk_name, const char *format, ...);
__attribute__((format(printf, 2, 3))) void log_warning(const char *disk_name, const char *format, ...);

/* What stands between the disk's name and the message of a warning. */
#define LOG_WARNING_MARK "warning: "

/* Keeps a fault that repeats from flooding the log: it allows a few lines at once, and then one now and then. */
struct log_limit {
    uint64_t paid_until_ns; /* each line moves this on by a period; it starts at 0 */
};

/* When the next line may be written. Call log_limit_count for each line that is. */
uint64_t log_limit_due_ns(const struct log_limit *limit);
void log_limit_count(struct log_limit *limit, uint64_t now_ns);

/* Both steps in one, for a caller that leaves out the lines which are not allowed. */
bool log_limit_allows(struct log_limit *limit);

/* ---- Sizes and durations as people write them ---- */

/*
 * The parsers ignore the locale, and return 0, -EINVAL or -ERANGE. Their failures quote the text but do not know the
 * option, so callers put its name in front. Zero is accepted, but a value that would only round to zero is refused.
 */

/* "4096", "64k", "1.5GiB", "2 TB": always powers of 1024, rounded down to a byte, at most INT64_MAX. */
int units_parse_size(const char *text, uint64_t *bytes, struct failure *failure);

/* A size, or a percentage of whole_bytes such as "12.5%", up to 100%. */
int units_parse_share(const char *text, uint64_t whole_bytes, uint64_t *bytes, struct failure *failure);

/* "50us", "200ms", "1.5s", "2m", "1h", "1d"; a bare number is seconds. At most INT64_MAX. */
int units_parse_duration(const char *text, uint64_t *duration_ns, struct failure *failure);

/* Returned by value, so that units_format_size(bytes).text can be an argument. It lasts until that statement ends. */
struct units_text {
    char text[24];
};

struct units_text units_format_size(uint64_t bytes);           /* "512 B", "1.5 KiB", "256 MiB" */
struct units_text units_format_duration(uint64_t duration_ns); /* "200ms", "1.5s", "2m 5s", "3d 4h" */

/* ---- Other text ---- */

/* Writes text for a URI. It escapes all but RFC 3986's unreserved characters, "/" for paths and ":" for IPv6. */
void percent_encode(FILE *stream, const char *text);

/*
 * Finds the word that somebody meant to type. Set `typed`, zero the rest, and offer each candidate. `best` stays NULL
 * unless a candidate is close.
 */
struct spelling {
    const char *typed;
    const char *best;
    unsigned best_distance;
};

void spelling_offer(struct spelling *spelling, const char *candidate);

/* ---- A progress bar on standard error, for the writing that a sync or a stop waits for ---- */

/* The time between two drawings. It also passes before the first, so that a quick command shows no bar. */
#define PROGRESS_INTERVAL_NS (100 * MILLISECOND_NS)

/* What is still to be written. */
struct progress_left {
    uint64_t data_bytes, zeroing_bytes;
    uint64_t sync_ns; /* NEVER_NS if it is not known */
};

/* The caller embeds it, zeroed. */
struct progress {
    uint64_t most_bytes, longest_ns; /* the most that has been left at any time, which counts as 0% done */
    bool drawn;
};

/* Whether standard error is a terminal that has this process in the foreground, or does no job control for it. */
bool progress_is_wanted(void);

void progress_draw(struct progress *progress, const struct progress_left *left);
void progress_erase(struct progress *progress);

/* ---- The machine ---- */

enum { MACHINE_MAX_CORES = 64 };

/* How many cores this process may run on, up to MACHINE_MAX_CORES. A server has an I/O thread for each. */
unsigned machine_count_cores(void);

/* How much memory a process can have before the kernel reclaims hard or kills it. */
struct memory_limit {
    uint64_t bytes;
    bool from_cgroup;
    const char *source; /* for a sentence: "the machine's RAM" or "the cgroup's memory limit" */
};

/* The least of RAM and the limits of this process's cgroup and its visible ancestors, in cgroup v1 or v2. */
struct memory_limit memory_limit_find(void);

/* The same for the process whose "cgroup" and "mountinfo" files are in proc_dir. */
struct memory_limit memory_limit_of(const char *proc_dir);

struct memory_limit memory_limit_of_ram(void);

/* Visits each of that process's cgroups whose limit is below RAM, once, from the innermost outwards. */
typedef void memory_limit_visitor(struct memory_limit limit, const char *folder, void *context);
void memory_limit_walk(const char *proc_dir, memory_limit_visitor *visit, void *context);

/* ---- The event loop ---- */

/*
 * An event loop for one thread: descriptors, timers, and tasks posted from other threads.
 *
 * Callers embed the structures below, zeroed except for the callback, and find their own structure with CONTAINER_OF.
 * So nothing here allocates after loop_create. While the loop runs, other threads may call only loop_post, loop_stop
 * and loop_add (and so acceptor_open). A callback may remove and free any watch or timer, its own included.
 */
struct loop;

struct loop_watch {
    void (*ready)(struct loop_watch *watch, uint32_t events);
    int fd;
};

struct loop_timer {
    void (*expired)(struct loop_timer *timer);
    uint64_t due_ns; /* this and the rest are the loop's own */
    bool armed;
    LIST_ENTRY(loop_timer) link;
};

struct loop_task {
    void (*run)(struct loop_task *task);
    atomic_bool posted; /* this and the rest are the loop's own */
    struct loop_task *next;
};

/* These return 0 or a negative errno. `events` are epoll's; they are level-triggered. */
int loop_create(struct loop **loop);
int loop_add(struct loop *loop, struct loop_watch *watch, uint32_t events);
int loop_change(struct loop *loop, struct loop_watch *watch, uint32_t events);
void loop_remove(struct loop *loop, struct loop_watch *watch);

/* Arms or moves a one-shot timer, on clock_now_ns's scale and finer than a millisecond. NEVER_NS disarms it. */
void loop_set_timer(struct loop *loop, struct loop_timer *timer, uint64_t due_ns);

/*
 * Runs the task on the loop's thread before it next sleeps, in the order posted. Posting a task that has not started
 * yet does nothing. From the loop's own thread it costs no system call, so it also serves to batch work.
 */
void loop_post(struct loop *loop, struct loop_task *task);

/* Withdraws a task if it is posted, so that it can be freed. No other thread may be posting that task meanwhile. */
void loop_cancel(struct loop *loop, struct loop_task *task);

/*
 * Says that a peer has just been answered and may ask again at once. If peers have lately done so, the loop polls
 * for some microseconds before it next sleeps, which saves both sides the cost of a wake-up.
 */
void loop_expect_event(struct loop *loop);

enum loop_peer {
    LOOP_PEER_CLIENT, /* a process, which an answer wakes directly */
    LOOP_PEER_KERNEL, /* a loop device, whose answers and requests pass through the kernel's threads */
};

/* As loop_expect_event, which is for a client. The kind of peer sets how long the loop polls. */
void loop_expect_peer(struct loop *loop, enum loop_peer peer);

/* Whether any task waits to be run. A task that spins asks this, so as to hold no other up. */
bool loop_has_tasks(struct loop *loop);

/* Runs until loop_stop, and may be run again afterwards. */
void loop_run(struct loop *loop);
void loop_stop(struct loop *loop);
void loop_destroy(struct loop *loop);

/* ---- Sockets ---- */

/* The longest path that a Unix socket can have. */
enum { SOCKET_PATH_MAX = sizeof(((struct sockaddr_un *)0)->sun_path) - 1 };

struct sockaddr;

/* Whether only this machine can reach the address. */
bool socket_address_is_local(const struct sockaddr *address);

/*
 * Accepts connections on a loop. A connection that cannot be taken now stays in the socket's queue, and is tried again
 * after a pause. The caller embeds the structure.
 */
struct acceptor {
    /* The caller sets these and zeroes the rest. */
    void (*admit)(struct acceptor *acceptor, int fd);   /* the socket is non-blocking, and now the callee's */
    bool (*must_wait)(const struct acceptor *acceptor); /* optional; true leaves the connection queued for now */

    struct loop *loop;
    struct loop_watch watch;
    struct loop_timer pause;
};

/* The listening socket is non-blocking, and stays the caller's. Returns 0 or a negative errno. */
int acceptor_open(struct acceptor *acceptor, struct loop *loop, int listening_fd);

/* It is safe on an acceptor that was never opened, or that failed to open. */
void acceptor_close(struct acceptor *acceptor);

/* The process at the other end of a Unix socket. Returns 0 if there is none, or it is outside this PID namespace. */
pid_t socket_peer_pid(int socket_fd);

/* The most descriptors in a struct passed_fds, and the kernel's limit for one packet. */
enum { PASSING_MAX_FDS = 8, PASSING_PACKET_FDS = 253 };

/* Descriptors that have arrived over a Unix socket. */
struct passed_fds {
    int all[PASSING_MAX_FDS]; /* whoever keeps one leaves -1 in its place */
    unsigned count;
    bool some_lost; /* there was no room for them, here or in the process */
};

/*
 * Sends bytes with descriptors, which stay the caller's. `flags` are sendmsg's, and there is never a SIGPIPE. Returns a
 * count of bytes or a negative errno, and never -EINTR.
 */
ssize_t passing_send(int socket_fd, const void *bytes, size_t length, int flags, const int *fds, unsigned fd_count);

/* Receives bytes, and adds any descriptors to `fds`, which starts zeroed. It returns as passing_send does. */
ssize_t passing_receive(int socket_fd, void *bytes, size_t length, int flags, struct passed_fds *fds);

/* Receives a packet for its descriptors alone, without waiting. Returns how many it put in `fds`. */
unsigned passing_receive_many(int socket_fd, int *fds, unsigned room);

/* Hands that descriptor over to the caller. Returns -1 if there is none. */
int passing_take(struct passed_fds *fds, unsigned index);

/* Closes the descriptors that nobody took, and zeroes the structure. */
void passing_close(struct passed_fds *fds);

/*
 * Opens the descriptor's file anew, with its own flags and locks. Returns a negative errno, as it does without /proc.
 */
int descriptor_reopen(int fd, int flags);

/* Closes the descriptor after a call has failed. Returns that call's errno, as a negative number. */
int close_after_error(int fd);

/* ---- Files in RAM ---- */

/* Returns a sparse memfd of that size, or a negative errno. It starts with the header, which may be empty. */
int memfd_make(const char *name, uint64_t size_bytes, const void *header, size_t header_bytes);

/* The same, with a size that nobody can change, so that no holder can cut it short under another's mapping. */
int memfd_make_sealed(const char *name, uint64_t size_bytes, const void *header, size_t header_bytes);

/* ---- Memory that is shared with forked processes, and that a hand-over can carry ---- */

/* Returns zeroed memory, or NULL with errno set. */
void *shared_memory_create(size_t bytes);

/* Maps the memory behind a descriptor of shared_memory_fd, which it takes. Returns NULL unless the size is the same. */
void *shared_memory_map(int fd, size_t bytes);

int shared_memory_fd(const void *memory);

/* Frees this process's mapping. NULL is allowed. */
void shared_memory_free(void *memory);

/* ---- Hand-overs ---- */

/*
 * A hand-over carries named values and copies of descriptors to another process, which may run another version of Weir.
 * docs/internals/live-changes.md has the rules for changing what it carries.
 *
 * One function serves both sides. While a hand-over is being written, each call below copies its variable in. While one
 * is being read, the same call fills the variable in, or leaves it alone if the writer did not know that key. The first
 * error sticks, later calls do nothing, and handover_send or handover_finish reports it.
 */
struct handover;

/* Begins to write one. Returns NULL when out of memory. */
struct handover *handover_create(void);

/* Returns a socket in which a copy of all that was written lies waiting, or a negative errno. */
int handover_send(const struct handover *handover, struct failure *failure);

/* Begins to read the hand-over that lies in such a socket, which it closes. After a failure, *result is NULL. */
int handover_receive(int socket_fd, struct handover **result, struct failure *failure);

/* Ends the reading. It fails if a value that is not zero was left unread, since something would then be lost. */
int handover_finish(const struct handover *handover, struct failure *failure);

/* Closes the descriptors that arrived and were not read. NULL is allowed. */
void handover_free(struct handover *handover);

bool handover_is_reading(const struct handover *handover);
bool handover_has_failed(const struct handover *handover);
void handover_fail(struct handover *handover, const char *cause);

/* In a writer: notes that the reader does not need this descriptor, because it opens its own. */
void handover_leave_out_fd(struct handover *handover, int fd);

/* Whether this descriptor has been written to it, or left out on purpose. */
bool handover_has_fd(const struct handover *handover, int fd);

/* The keys between these two calls lie in a group of that name. Groups nest. */
__attribute__((format(printf, 2, 3))) void handover_enter(struct handover *handover, const char *format, ...);
void handover_leave(struct handover *handover);

/* A plain value, which holds no pointer and no descriptor. Both sides must agree on its size. */
void handover_bytes(struct handover *handover, const char *key, void *value, size_t bytes);
#define HANDOVER_VALUE(handover, key, variable) handover_bytes(handover, key, (void *)&(variable), sizeof(variable))

/* A string, or NULL. The reader gets one to free. */
void handover_text(struct handover *handover, const char *key, char **text);

/* A descriptor, or -1. The reader gets its own copy, under another number. */
void handover_fd(struct handover *handover, const char *key, int *fd);

/* Takes the writer's result of shared_memory_create, and returns each side's. NULL means that the hand-over failed. */
void *handover_shared(struct handover *handover, const char *key, void *memory, size_t bytes);

/* For the structure that the next calls describe: returns the writer's own, or zeroed memory for the reader to free. */
void *handover_object(struct handover *handover, void *object, size_t bytes);

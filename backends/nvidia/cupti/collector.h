/* The library that the CUDA driver and NVTX load into a profiled process. It needs no CUDA header.
 *
 * Each process writes two files, which files.py reads: events of a fixed size, and facts, one JSON list on each line.
 * Facts are written first, so an event never names a text or a frame that the files lack.
 */
#pragma once
#define _GNU_SOURCE
#include "torch_hook.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MS 1000000L

enum {
    KERNEL = 1, COPY, SET, CALL, RANGE_START, RANGE_END, HOST_SPAN, DETAIL_START, DETAIL_END, PAUSE, DUE, REFUSED,
    OPERATOR
};

typedef struct {
    int64_t start, end;
    uint64_t bytes;
    uint16_t type, device;
    uint32_t lane, correlation, name, detail[6];
} Event;

/* CUPTI's clock too, unless it says otherwise: the fact "clock" holds the difference. */
static inline int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static inline void pause_for(int64_t ns) { nanosleep(&(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL); }

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

/* As CUPTI numbers threads. */
static inline uint32_t this_thread(void) { return (uint32_t)(uintptr_t)pthread_self(); }

/* output.c. All but `slot` may be called from any thread. Once memory runs out, they record nothing more. */
typedef struct {
    struct Slot {
        uint64_t key, value;
    } *slots;
    size_t size, used;
    uint64_t spare; /* stands for every key once the table cannot grow */
} Table;
uint64_t *slot(Table *table, uint64_t key); /* 0 when new; valid until the next call */
uint64_t value_in(const Table *table, uint64_t key); /* 0 when absent */
void emit(Event event);
void fact(const char *format, ...) __attribute__((format(printf, 1, 2)));
uint32_t text_id(const char *text, bool *is_new); /* from 1 */
const char *kept(const char *text);               /* a copy that is never freed, or NULL */
void out_of_memory(void);
uint64_t setting(const char *variable); /* at start-up only: getenv races with the program's setenv */
bool write_whole(int file, const char *data, size_t size);
bool write_out(void); /* false once nothing more can be written */
void forget_output(void);
extern uint64_t events_written;
extern char process_name[]; /* that of its files, without the ending */

/* activity.c */
typedef struct {
    int (*Subscribe)(void **, void *, void *), (*Unsubscribe)(void *);
    int (*EnableCallback)(uint32_t, void *, int, uint32_t), (*GetCallbackName)(int, uint32_t, const char **);
    int (*ActivityRegisterCallbacks)(void *, void *), (*ActivityEnable)(int), (*ActivityDisable)(int);
    int (*ActivityFlushAll)(uint32_t), (*ActivityGetNextRecord)(uint8_t *, size_t, void **);
    int (*ActivityGetNumDroppedRecords)(void *, uint32_t, size_t *);
    int (*Subscribe_v2)(void **, void *, void *, void *); /* from CUDA 13 */
    int (*GetGraphNodeId)(void *, uint64_t *);
    int (*GetVersion)(uint32_t *), (*GetTimestamp)(uint64_t *), (*GetResultString)(int, const char **);
} Cupti;
extern Cupti cupti;
extern _Atomic uint64_t kernels_recorded;
/* By correlation, the launches that count towards the limit: in a program that marks windows, those of its latest. */
extern _Atomic uint32_t counted_from, counted_until;
int start_activity(void);
void stop_activity(void);
void flush_activity(bool unfinished_too);
void note_failure(int error, const char *message);
void on_fatal_error(int error, const char *message);
void describe_devices(void);

/* loading.c */
bool load_cupti(void);
typedef struct {
    const char *name;
    void *function; /* NULL to leave it alone */
} Replacement;
void redirect(const Replacement *replacements, size_t count);

/* calls.c */
enum { DRIVER = 1, RUNTIME = 2, RESOURCE = 3, STATE = 6 };                      /* domains of callbacks */
enum { AT_SITE = 0, AT_PARAMETERS = 16, AT_RESULT = 24, AT_CALL_CORRELATION = 64 }; /* in CUpti_CallbackData */
extern _Atomic bool detailed, launched, sampling;
extern _Atomic int64_t detail_start;
int subscribe(void);
void enable_callback(int domain, uint32_t id);
void enable_calls(void);
void unsubscribe(void);
void end_detail(void);
void write_totals(void);
void sample_host(void); /* samples the next detailed stretch, or the next silence in a quiet one */

/* polling.c. Each is about the calling thread. */
void end_polling(void);
int64_t polling_since(int domain, const void *data, const char **name); /* after a query: 0 unless it ends a wait */

/* schedule.c */
bool next_is_detailed(uint64_t work, bool *is_new);
void restart_schedule(void); /* with a detailed stretch */

/* python_stacks.c */
void find_python(void);
uint32_t calling_stack(uint32_t *module); /* 0 for none, and so is the module */
void update_caller(Caller *caller);       /* from that of the operator around this one */
uint32_t sampled_stack(uint32_t *thread, bool resting);

/* operators.c */
void want_operators(void);
void attach_to_torch(void);
bool has_operators(void);
void listen_to_operators(bool on);
void count_call(bool gives_work); /* of the calling thread */
void write_operator_cost(void);

/* hook_build.c */
bool find_torch(char *path); /* of PATH_MAX bytes */
AttachHook *hook_for(const char *torch); /* NULL once a fact says why not */

/* modules.c */
void find_modules_api(void);
void forget_modules(void);
uint32_t module_of(void *const *owners, int count, bool may_name); /* of methods on a stack, outermost first */

/* graphs.c */
extern _Atomic bool following_graphs;
void follow_graphs(void);
void on_graph_node(uint32_t event, const void *resource, uint32_t running_call);
uint32_t captured_call(uint64_t node); /* its correlation, or 0 */

/* binaries.c */
extern _Atomic bool keeping;
extern _Atomic uint32_t modules_loaded;
extern __thread uint64_t loaded_in_call; /* the module that this thread's running call loaded last, or 0 */
void want_binaries(void);
void on_module(uint32_t event, const void *resource);
void keep_note(const char *kind, const uint64_t *numbers, size_t count, const void *bytes, size_t size);
void write_binaries(void); /* on the writer's thread */

/* arguments.c. `parameters` are those of a call to the driver. */
typedef enum { NO_ARGUMENTS, IN_CALL, IN_CALL_WITHOUT_EXTRA, IN_CONFIG, IN_NODE, IN_ANY_NODE, IN_ANY_NODE_V2 } Passing;
bool want_arguments(void); /* false if the driver cannot tell them */
void keep_arguments(Passing passing, void *const *parameters, uint32_t correlation, bool captured);
void note_module_handle(void *const *parameters);
void note_graph_change(uint32_t correlation);

/* ranges.c */
extern _Atomic int open_ranges;

/* injection.c */
extern _Atomic bool started, stopped, dying; /* CUDA has; recording has; the process ends once all is saved */
extern int64_t clock_offset;                 /* how far CUPTI's clock is ahead of `now` */
void wake_writer(void);

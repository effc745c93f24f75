/* Host activity: CUDA calls from CUPTI's callbacks, and samples of the launching thread between them. */
#include "collector.h"
#include <semaphore.h>
#include <stdatomic.h>

#define MAX_CALLBACK_ID 2048
#define PARKED_NS (3000 * MS) /* keeps a dying program out of the driver while its records are saved */
#define MIN_SAMPLE_GAP_NS 50000
#define MAX_SAMPLE_GAP_NS (2 * MS)
#define SAMPLES_PER_SILENCE 50 /* the longer no call is made, the rarer the samples */
#define QUIET_SILENCE_NS (2 * MS) /* in a quiet stretch, a host that gives no work for this long is sampled */
#define RESTING_NS (1000 * MS)

enum { FATAL_ERROR = 1, AT_ERROR = 0, AT_MESSAGE = 8 }; /* of the domain STATE, which older CUPTIs lack */
enum { FLAGS_PARAMETER = 2, DEVICE_LAUNCH = 4 };        /* of the functions that instantiate a graph */
typedef enum {
    IGNORED,
    OTHER,
    QUERY,
    MANAGED,
    MODULE_LOAD,
    ADD_NODE, /* these two only while arguments are kept */
    GRAPH_CHANGE,
    INSTANTIATE,
    INSTANTIATE_WITH_PARAMETERS,
    CAPTURE_START,
    CAPTURE_END,
    WINDOW_START,
    WINDOW_END,
    WORK, /* and all that follow */
    GRAPH_LAUNCH,
    LAUNCH,
    LAUNCH_WITH_CONFIG
} Role;

/* The first that is part of a function's name decides. */
static const struct {
    const char *part;
    Role role;
    Passing passing;
} ROLES[] = {{"GraphLaunch", GRAPH_LAUNCH},
             {"BeginCapture", CAPTURE_START},
             {"BeginRecapture", CAPTURE_START},
             {"EndCapture", CAPTURE_END},
             {"GraphInstantiateWithFlags", INSTANTIATE},
             {"cudaGraphInstantiate_v12", INSTANTIATE},
             {"GraphInstantiateWithParams", INSTANTIATE_WITH_PARAMETERS},
             {"GraphAddKernelNode", ADD_NODE, IN_NODE},
             {"GraphAddNode_v2", ADD_NODE, IN_ANY_NODE_V2},
             {"GraphAddNode", ADD_NODE, IN_ANY_NODE},
             {"KernelNodeSetParams", GRAPH_CHANGE},
             {"GraphNodeSetParams", GRAPH_CHANGE},
             {"GraphExecNodeSetParams", GRAPH_CHANGE},
             {"GraphExecUpdate", GRAPH_CHANGE},
             {"Graph", IGNORED},
             {"HostFunc", IGNORED},
             {"Pool", IGNORED},
             {"MultiDevice", WORK},
             {"LaunchKernelEx", LAUNCH_WITH_CONFIG, IN_CONFIG},
             {"LaunchKernel", LAUNCH, IN_CALL},
             {"LaunchCooperativeKernel", LAUNCH, IN_CALL_WITHOUT_EXTRA},
             {"Memcpy", WORK},
             {"Memset", WORK},
             {"Synchronize", OTHER},
             {"EventQuery", QUERY},
             {"StreamQuery", QUERY},
             {"ProfilerStart", WINDOW_START},
             {"ProfilerStop", WINDOW_END},
             {"ModuleLoad", MODULE_LOAD},
             {"LibraryLoad", OTHER},
             {"Get", IGNORED},
             {"llocManaged", MANAGED},
             {"Malloc", OTHER},
             {"Alloc", OTHER},
             {"Free", OTHER},
             {"MemCreate", OTHER},
             {"MemRelease", OTHER},
             {"MemMap", OTHER},
             {"MemUnmap", OTHER},
             {"HostRegister", OTHER},
             {"HostUnregister", OTHER}};

_Atomic bool detailed, launched, sampling;
_Atomic int64_t detail_start;
static void *subscriber;
static struct {
    Role role;
    Passing passing;
    const char *name;
    _Atomic uint32_t name_id;
} functions[RUNTIME + 1][MAX_CALLBACK_ID];
static pthread_mutex_t schedule_lock = PTHREAD_MUTEX_INITIALIZER; /* also for `due`, `captures` and `windows` */
static Event due = {.type = DUE};
static _Atomic unsigned captures;
static unsigned windows;
static sem_t detail_began;
static _Atomic int64_t last_call, submissions, recording_ns, calls_recorded;
static __thread struct {
    int depth;
    bool gives_work, may_be_polling;
    uint32_t work; /* the correlation of the call that is running, if it gives the GPU or a graph work */
    Event call;
} own;

static void set_detailed(bool wanted) {
    if (wanted == detailed) return;
    if (wanted) detail_start = now();
    detailed = wanted;
    listen_to_operators(wanted);
    emit((Event){.start = last_call = now(), .type = wanted ? DETAIL_START : DETAIL_END});
    if (wanted) sem_post(&detail_began);
}

static void write_due(void) {
    emit(due);
    due.name = 0;
}

/* Lists the launches that CUPTI owes a record, so that a loss shows. An event holds as many as its `name` says, each
 * as a 16-bit distance from its `correlation`. */
static void expect_record(uint32_t correlation) {
    int32_t distance = correlation - due.correlation;
    if (due.name == sizeof due.detail / sizeof(int16_t) || (due.name && distance != (int16_t)distance)) write_due();
    if (!due.name) due = (Event){.start = now(), .type = DUE, .correlation = correlation};
    memcpy((int16_t *)due.detail + due.name, &(int16_t){correlation - due.correlation}, sizeof(int16_t));
    due.name++;
}

static void schedule(uint64_t work, Role role, uint32_t correlation) {
    if (!launched) {
        launched = true;
        fact("[\"launched\",true]");
        wake_writer();
    }
    bool is_new = false;
    pthread_mutex_lock(&schedule_lock);
    atomic_store_explicit(&submissions, submissions + 1, memory_order_relaxed);
    if (!stopped) set_detailed(next_is_detailed(work, &is_new) || (captures && following_graphs));
    if (!stopped && role != WORK && !captures) expect_record(correlation); /* a captured launch does not run */
    pthread_mutex_unlock(&schedule_lock);
    if (is_new) attach_to_torch();
}

/* A program that opens a window in every step must still get quiet ones, so ever fewer windows restart the schedule. */
static void open_window(uint32_t correlation) {
    pthread_mutex_lock(&schedule_lock);
    if (!windows || counted_until != UINT32_MAX) {
        counted_from = correlation;
        counted_until = UINT32_MAX;
    }
    if (!windows) kernels_recorded = 0;
    windows++;
    if (!stopped && !(windows & (windows - 1))) restart_schedule(), set_detailed(true);
    pthread_mutex_unlock(&schedule_lock);
}

static void count_capture(bool begins) {
    pthread_mutex_lock(&schedule_lock);
    captures += begins ? 1 : captures ? -1 : 0;
    if (begins && following_graphs) set_detailed(true);
    pthread_mutex_unlock(&schedule_lock);
}

/* What the program sets up, as far as it tells of GPU work that will have no record. */
static void note_set_up(Role role, const uint64_t *parameters) {
    static _Atomic bool managed, device_graph;
    if (role == MANAGED && !atomic_exchange(&managed, true)) fact("[\"managed_memory\",true]");
    if ((role != INSTANTIATE && role != INSTANTIATE_WITH_PARAMETERS) || !parameters) return;
    uint64_t flags = parameters[FLAGS_PARAMETER];
    if (role == INSTANTIATE_WITH_PARAMETERS && flags) flags = *(const uint64_t *)flags;
    if (flags & DEVICE_LAUNCH && !atomic_exchange(&device_graph, true))
        fact("[\"device_graph\",%lld]", (long long)now());
}

static void enter(int domain, uint32_t id, const void *data) {
    typeof(**functions) *function = &functions[domain][id];
    const uint64_t *parameters = FIELD(const uint64_t *, data, AT_PARAMETERS);
    uint32_t correlation = FIELD(uint32_t, data, AT_CALL_CORRELATION);
    Role role = function->role;
    bool is_work = role >= WORK, names_kernel = role >= LAUNCH && parameters;
    if (own.may_be_polling) end_polling(), own.may_be_polling = false;
    own.gives_work |= is_work;
    own.work = is_work ? correlation : 0;
    loaded_in_call = 0;
    count_call(is_work);
    if (is_work)
        schedule(names_kernel ? parameters[role == LAUNCH_WITH_CONFIG] : (uintptr_t)function, role, correlation);
    if (role == CAPTURE_START) count_capture(true);
    if (role == WINDOW_START) open_window(correlation);
    if (role == WINDOW_END && counted_from && counted_until == UINT32_MAX) counted_until = correlation;
    /* Only its call tells whether work belongs to a range, so a quiet stretch keeps that much. */
    if (!detailed && !(is_work && open_ranges > 0) && role != WINDOW_START && role != WINDOW_END) return;
    if (!function->name_id) function->name_id = text_id(function->name, NULL);
    Event *call = &own.call;
    *call = (Event){
        .start = now(), .type = CALL, .lane = this_thread(), .name = function->name_id, .correlation = correlation};
    if (!detailed) return;
    call->detail[0] = calling_stack(&call->detail[2]);
    int64_t began = call->start;
    last_call = call->start = now();
    recording_ns += call->start - began;
    calls_recorded++;
}

static void leave(Role role, const void *data) {
    own.work = 0;
    if (own.call.type) {
        own.call.end = now();
        emit(own.call);
        own.call.type = 0;
    }
    if (stopped) return;
    const int *result = FIELD(const int *, data, AT_RESULT);
    bool failed = result && *result;
    if (role > WORK && failed)
        emit((Event){.start = now(), .type = REFUSED, .correlation = FIELD(uint32_t, data, AT_CALL_CORRELATION)});
    if (role == CAPTURE_END || (role == CAPTURE_START && failed)) count_capture(false);
    if (role < WORK && !failed) note_set_up(role, FIELD(const uint64_t *, data, AT_PARAMETERS));
}

/* A watchdog polls too, but no work waits for it. */
static void leave_query(int domain, const char *name, const void *data) {
    if (own.depth || !own.gives_work || !detailed || stopped) return;
    own.may_be_polling = true;
    int64_t start = polling_since(domain, data, &name);
    if (!start) return;
    int64_t end = last_call = now();
    uint32_t module, stack = calling_stack(&module);
    emit((Event){start, end, .type = CALL, .lane = this_thread(), .name = text_id(name, NULL),
                 .correlation = FIELD(uint32_t, data, AT_CALL_CORRELATION), .detail = {stack, true, module}});
}

/* Only the driver's calls have a kernel's handle, and its arguments in one form. */
static void keep_from_driver(uint32_t id, const void *data) {
    void *const *parameters = FIELD(void *const *, data, AT_PARAMETERS);
    const int *result = FIELD(const int *, data, AT_RESULT);
    if (!parameters || !result || *result) return;
    if (functions[DRIVER][id].role == MODULE_LOAD) note_module_handle(parameters);
    if (functions[DRIVER][id].passing && own.work)
        keep_arguments(functions[DRIVER][id].passing, parameters, own.work, captures);
}

/* A runtime call makes driver calls. The outermost is the program's. */
static void on_call(void *unused, int domain, uint32_t id, const void *data) {
    (void)unused;
    if (domain == STATE && id == FATAL_ERROR)
        on_fatal_error(FIELD(int, data, AT_ERROR), FIELD(const char *, data, AT_MESSAGE));
    if (domain == RESOURCE && !stopped) on_graph_node(id, data, own.work), on_module(id, data);
    if ((domain != DRIVER && domain != RUNTIME) || id >= MAX_CALLBACK_ID) return;
    bool entering = !FIELD(int, data, AT_SITE);
    Role role = functions[domain][id].role;
    if (dying && entering && !own.depth) pause_for(PARKED_NS);
    if (domain == DRIVER && !entering && keeping && !stopped) keep_from_driver(id, data);
    if (role == ADD_NODE) { /* this and the next are no part of the timeline */
        own.work = entering ? FIELD(uint32_t, data, AT_CALL_CORRELATION) : 0;
        loaded_in_call = 0;
    } else if (role == GRAPH_CHANGE) {
        if (!stopped) note_graph_change(FIELD(uint32_t, data, AT_CALL_CORRELATION));
    } else if (role == QUERY) { /* allocators and watchdogs query all the time, so this does as little as it can */
        if (!entering) leave_query(domain, functions[domain][id].name, data);
    } else if (entering) {
        if (!own.depth++ && !stopped) enter(domain, id, data);
    } else if (own.depth && !--own.depth) {
        leave(role, data);
    }
}

int subscribe(void) {
    sem_init(&detail_began, 0, 0);
    return cupti.Subscribe(&subscriber, on_call, NULL);
}

void unsubscribe(void) { cupti.Unsubscribe(subscriber); }

void enable_callback(int domain, uint32_t id) { cupti.EnableCallback(1, subscriber, domain, id); }

/* Only once: if a callback is switched off while a thread is in that call, CUPTI never sees the call end, and gives all
 * of that thread's later work one correlation id. */
void enable_calls(void) {
    set_detailed(true);
    enable_callback(STATE, FATAL_ERROR);
    for (int domain = DRIVER; domain <= RUNTIME; domain++) {
        for (uint32_t id = 1; id < MAX_CALLBACK_ID; id++) {
            const char *name = NULL;
            if (cupti.GetCallbackName(domain, id, &name) || !name) continue;
            size_t i = 0;
            while (i < COUNT(ROLES) && !strstr(name, ROLES[i].part)) i++;
            Role role = i < COUNT(ROLES) ? ROLES[i].role : IGNORED;
            if ((role == ADD_NODE || role == GRAPH_CHANGE) && (!keeping || domain != DRIVER)) continue;
            if (role == IGNORED || !(functions[domain][id].name = kept(name))) continue;
            functions[domain][id].role = role;
            functions[domain][id].passing = ROLES[i].passing;
            enable_callback(domain, id);
        }
    }
}

void end_detail(void) {
    pthread_mutex_lock(&schedule_lock);
    set_detailed(false);
    pthread_mutex_unlock(&schedule_lock);
}

void write_totals(void) {
    pthread_mutex_lock(&schedule_lock);
    due.end = now(); /* tells how long the process ran, even with no launch left to list */
    write_due();
    pthread_mutex_unlock(&schedule_lock);
    if (calls_recorded) fact("[\"call_cost_ns\",%lld]", (long long)(recording_ns / calls_recorded));
}

/* A sample stands for the time from halfway since the one before, to halfway to the next. In a quiet stretch, sampling
 * ends when the host has given more work than `given`. */
static void sample_stretch(bool in_detail, int64_t given, int64_t since) {
    Event span = {.type = HOST_SPAN};
    for (int64_t before = since;;) {
        bool last = detailed != in_detail || stopped || (!in_detail && submissions != given);
        uint32_t thread = 0;
        int64_t time = now(), boundary = before + (time - before) / 2, silence = time - (in_detail ? last_call : since);
        uint32_t stack = last ? 0 : sampled_stack(&thread, silence > RESTING_NS);
        if (stack != span.detail[0] || thread != span.lane) {
            span.end = boundary;
            if (span.detail[0]) emit(span);
            span = (Event){.start = boundary, .type = HOST_SPAN, .lane = thread, .detail = {stack}};
        }
        if (last) return;
        before = time;
        int64_t gap = MAX(silence / SAMPLES_PER_SILENCE, now() - time); /* half a core at most */
        pause_for(MIN(MAX(gap, in_detail ? MIN_SAMPLE_GAP_NS : QUIET_SILENCE_NS / 2), MAX_SAMPLE_GAP_NS));
    }
}

/* A slow step can come at any time, and only a sample tells where the host was in it. */
void sample_host(void) {
    int64_t given = submissions, since = now(), until = since + QUIET_SILENCE_NS;
    if (sem_timedwait(&detail_began, &(struct timespec){until / (1000 * MS), until % (1000 * MS)})) {
        if (submissions == given) sample_stretch(false, given, since);
        return;
    }
    sampling = true;
    sample_stretch(true, 0, now());
    sampling = false;
}

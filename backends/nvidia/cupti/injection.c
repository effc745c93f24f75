/* Starts the recording when the driver loads the library, and saves it however the process ends. */
#include "collector.h"
#include <errno.h>
#include <semaphore.h>
#include <signal.h>

#define WRITE_EVERY_NS (100 * MS)
#define LAST_WRITE_MS 2000 /* less than the time between stallwise's SIGTERM and its SIGKILL */
#define LAST_SAMPLE_MS 200
#define SAME_CLOCK_NS MS
enum { ANOTHER_SUBSCRIBER = 39 };

/* Those of hosts/standalone/supervise.py, in its order. */
static const char *const RANK_VARIABLES[] = {"RANK",        "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK",
                                             "PMI_RANK",    "FLUX_TASK_RANK",       "SLURM_PROCID",
                                             "PALS_RANKID", "PMIX_RANK"};

_Atomic bool started, stopped, dying;
int64_t clock_offset;
static _Atomic bool ending, saved, before_exec;
static pid_t owner; /* the process that records, and not a fork of it */
static uint64_t launch_limit;
static const char *load_over; /* a file that appears once a server's load has ended */
static sem_t wake, terminated;

void wake_writer(void) { sem_post(&wake); }

static void describe_once(void) {
    static bool described;
    if (launched && !described) describe_devices(), described = true;
}

static void write_everything(void) {
    describe_once();
    write_totals();
    write_operator_cost();
    flush_activity(true);
    write_out();
    fact("[\"ended\",%llu]", (unsigned long long)events_written);
    write_out();
    write_binaries();
}

static void *write_regularly(void *unused) {
    bool at_limit = false, full = false;
    while (!ending && !at_limit && !full) {
        int64_t until = now() + WRITE_EVERY_NS;
        sem_timedwait(&wake, &(struct timespec){until / (1000 * MS), until % (1000 * MS)});
        describe_once();
        if (before_exec) write_everything(), before_exec = false;
        if (!ending) flush_activity(false);
        full = !write_out();
        if (!ending) write_binaries();
        at_limit = launch_limit && kernels_recorded >= launch_limit && !ending;
        if (load_over && !access(load_over, F_OK)) break;
    }
    if (at_limit) dying = true;
    stopped = true;
    end_detail();
    for (int waited = 0; waited < LAST_SAMPLE_MS && sampling; waited++) pause_for(MS);
    if (full) stop_activity();
    write_everything();
    if (at_limit) fact("[\"limit_reached\",true]"), write_out();
    saved = true;
    if (at_limit) kill(owner, SIGKILL);
    return unused;
}

static void *sample_regularly(void *unused) {
    while (!stopped) sample_host();
    return unused;
}

/* Safe in a signal handler: the writer's thread does the work, and is not waited for if it is stuck. */
static void save(void) {
    if (getpid() != owner) return;
    ending = true;
    wake_writer();
    for (int waited = 0; waited < LAST_WRITE_MS && !saved; waited++) pause_for(MS);
}

static void terminate(void) {
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
}

static bool handles_sigterm(void (*handler)(int)) {
    struct sigaction current;
    return !sigaction(SIGTERM, NULL, &current) && current.sa_handler == handler;
}

/* The interrupted thread may hold a lock that CUPTI needs for its flush, so it must run on as far as its next call. */
static void on_terminate(int number) {
    (void)number;
    if (!handles_sigterm(on_terminate)) return; /* called by a handler of the program's, which decides */
    if (getpid() != owner) return terminate();
    dying = true;
    sem_post(&terminated);
}

static void *save_when_terminated(void *unused) {
    while (sem_wait(&terminated)) continue;
    save();
    terminate();
    return unused;
}

static void save_at_exit(void) {
    save();
    if (dying && getpid() == owner) terminate();
}

static void exit_at_once(int code) {
    save_at_exit();
    _exit(code);
}

/* An exec may fail, so the recording is saved but not ended. */
static void save_before_exec(void) {
    if (getpid() != owner) return;
    before_exec = true;
    wake_writer();
    for (int waited = 0; waited < LAST_WRITE_MS && before_exec && !saved; waited++) pause_for(MS);
}

static int after_failed_exec(int result) {
    int error = errno;
    if (getpid() == owner && !ending) fact("[\"ended\",null]");
    errno = error;
    return result;
}

#define SAVING_FIRST(exec) (save_before_exec(), after_failed_exec(exec))
typedef char *const Words[];
static int our_execv(const char *path, Words words) { return SAVING_FIRST(execv(path, words)); }
static int our_execvp(const char *name, Words words) { return SAVING_FIRST(execvp(name, words)); }
static int our_execve(const char *path, Words words, Words env) { return SAVING_FIRST(execve(path, words, env)); }
static int our_execvpe(const char *name, Words words, Words env) { return SAVING_FIRST(execvpe(name, words, env)); }
static int our_fexecve(int file, Words words, Words env) { return SAVING_FIRST(fexecve(file, words, env)); }

/* CUPTI serves one client, and the program's own profiler comes first. */
static void give_way(void) {
    if (getpid() != owner || ending) return;
    fact("[\"unavailable\",\"busy\",0]");
    stop_activity();
    save();
    unsubscribe();
}

static int subscribe_for_program(void **subscriber, void *callback, void *data) {
    give_way();
    return cupti.Subscribe(subscriber, callback, data);
}

static int subscribe_v2_for_program(void **subscriber, void *callback, void *data, void *options) {
    give_way();
    return cupti.Subscribe_v2(subscriber, callback, data, options);
}

static int register_for_program(void *give_buffer, void *take_buffer) {
    give_way();
    return cupti.ActivityRegisterCallbacks(give_buffer, take_buffer);
}

static int enable_for_program(int kind) {
    give_way();
    return cupti.ActivityEnable(kind);
}

static void after_fork(void) {
    forget_output();
    dying = false;
    if (owner) stopped = true; /* CUDA cannot be used in such a child */
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

static void note_rank_and_clock(void) {
    for (size_t i = 0; i < COUNT(RANK_VARIABLES); i++) {
        const char *value = getenv(RANK_VARIABLES[i]);
        if (value && *value >= '0' && *value <= '9') fact("[\"rank\",\"%s\",%d]", RANK_VARIABLES[i], atoi(value));
    }
    uint64_t theirs = 0;
    int64_t before = now(), error = cupti.GetTimestamp(&theirs), after = now(), time = theirs;
    if (!error && (time < before - SAME_CLOCK_NS || time > after + SAME_CLOCK_NS))
        fact("[\"clock\",%lld]", (long long)(clock_offset = time - after));
}

static bool connect_to_cupti(void) {
    if (!load_cupti()) return false;
    int error = subscribe();
    if (!error && (error = start_activity())) stop_activity(), unsubscribe();
    if (error == ANOTHER_SUBSCRIBER) fact("[\"unavailable\",\"busy\",%d]", error);
    if (error && error != ANOTHER_SUBSCRIBER) note_failure(error, NULL);
    return !error;
}

/* The program's signals must go to its own threads. */
static bool start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool runs = !pthread_create(&thread, NULL, run, NULL);
    if (runs) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return runs;
}

static void take_over_endings_and_cupti(void) {
    atexit(save_at_exit);
    at_quick_exit(save_at_exit);
    /* SIGTERM does not end a container's first process. */
    if (owner != 1 && handles_sigterm(SIG_DFL)) signal(SIGTERM, on_terminate);
    const Replacement ours[] = {{"_exit", exit_at_once},
                                {"_Exit", exit_at_once},
                                {"execv", our_execv},
                                {"execvp", our_execvp},
                                {"execve", our_execve},
                                {"execvpe", our_execvpe},
                                {"fexecve", our_fexecve},
                                {"cuptiSubscribe", subscribe_for_program},
                                {"cuptiSubscribe_v2", cupti.Subscribe_v2 ? subscribe_v2_for_program : NULL},
                                {"cuptiActivityRegisterCallbacks", register_for_program},
                                {"cuptiActivityEnable", enable_for_program}};
    redirect(ours, COUNT(ours));
}

EXPORTED int InitializeInjection(void) {
    if (started) return 1;
    started = true;
    if (!write_out() || !connect_to_cupti()) {
        stopped = true;
        write_out();
        return 1;
    }
    owner = getpid();
    launch_limit = setting("STALLWISE_TIMELINE_LAUNCHES");
    if (setting("STALLWISE_TIMELINE_AWAITS_WINDOW")) {
        counted_from = UINT32_MAX;
        counted_until = 0;
    }
    if ((load_over = getenv("STALLWISE_TIMELINE_UNTIL"))) load_over = kept(load_over);
    sem_init(&wake, 0, 0);
    sem_init(&terminated, 0, 0);
    note_rank_and_clock();
    find_python();
    want_operators();
    attach_to_torch();
    want_binaries();
    enable_calls();
    write_out();
    if (start_thread(sample_regularly) && start_thread(save_when_terminated) && start_thread(write_regularly)) {
        take_over_endings_and_cupti();
    } else {
        out_of_memory();
        stop_activity();
        write_out();
    }
    return 1;
}

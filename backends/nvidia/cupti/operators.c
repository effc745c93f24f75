/* PyTorch's operators, which torch_hook.cpp hands over during detailed stretches. */
#include "collector.h"
#include <limits.h>
#include <stdatomic.h>

/* Work on the CPU may run millions of operators between two launches. Past this many, only those that call CUDA count. */
#define MAX_IDLE_OPERATORS 10000
#define MAX_USUAL_NS 10000 /* only a stack that is new takes longer to read, and steady steps have none */

static Listen *_Atomic switch_hook;
static bool wanted;
static _Atomic int64_t recording_ns, operators_timed;
static __thread struct {
    Caller caller; /* of the innermost operator that is running */
    uint64_t calls;
    int idle_left; /* 0 on a thread that has given the GPU no work, such as a loader's */
} own;

bool has_operators(void) { return switch_hook; }

void listen_to_operators(bool on) {
    if (!switch_hook || stopped) return; /* at exit, PyTorch's list of callbacks may be gone */
    if (on) forget_modules();
    switch_hook(on);
}

void count_call(bool gives_work) {
    own.calls++;
    if (gives_work) own.idle_left = MAX_IDLE_OPERATORS;
}

static bool begin_operator(Operator *running) {
    if (stopped) { /* as in a forked loader */
        switch_hook(false);
        return false;
    }
    int64_t began = now();
    running->outer = own.caller;
    running->calls_before = own.calls;
    update_caller(&own.caller);
    running->start = now();
    recording_ns += MIN(running->start - began, MAX_USUAL_NS);
    operators_timed++;
    return true;
}

static void end_operator(Operator *running, const char *name, const char *inputs) {
    Caller caller = own.caller;
    own.caller = running->outer;
    if (stopped || (own.calls == running->calls_before && !own.idle_left)) return;
    own.idle_left -= own.idle_left > 0;
    emit((Event){running->start, now(), running->sequence + 1, .type = OPERATOR, .lane = this_thread(),
                 .name = text_id(name, NULL),
                 .detail = {caller.stack, caller.module, text_id(inputs, NULL), running->thread, running->for_thread}});
}

void write_operator_cost(void) {
    if (operators_timed) fact("[\"operator_cost_ns\",%lld]", (long long)(recording_ns / operators_timed));
}

void want_operators(void) { wanted = setting("STALLWISE_TIMELINE_OPERATORS"); }

/* PyTorch may be imported after CUDA has started, so this is tried until it is there. */
void attach_to_torch(void) {
    static _Atomic bool found;
    char torch[PATH_MAX];
    if (!wanted || found || !find_torch(torch) || atomic_exchange(&found, true)) return;
    int64_t began = now();
    AttachHook *attach = hook_for(torch);
    if (launched)
        emit((Event){began + clock_offset, now() + clock_offset, .type = PAUSE, .lane = this_thread(),
                     .name = text_id("Loading the hook for operators", NULL)});
    if (!attach) return;
    switch_hook = attach((OperatorSink){begin_operator, end_operator});
    follow_graphs();
    listen_to_operators(detailed);
}

/* What the collector shares with the hook that it compiles against PyTorch. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Where in Python an operator was called. */
typedef struct {
    uintptr_t frame;
    uint32_t stack, module;
} Caller;

/* An operator that is running. The hook sets the first three, and the rest is the collector's. */
typedef struct {
    int64_t sequence;            /* shared by a forward operator and its backward one; -1 for none */
    uint32_t thread, for_thread; /* as PyTorch numbers them: its own, and a backward operator's forward one's */
    int64_t start;
    uint64_t calls_before;
    Caller outer;
} Operator;

typedef struct {
    bool (*begin)(Operator *); /* false if it is not to be recorded */
    void (*end)(Operator *, const char *name, const char *inputs);
} OperatorSink;

typedef void Listen(bool on);
typedef Listen *AttachHook(OperatorSink); /* the hook exports one as `attach_hook`, and starts out switched off */

/* Stands in for libcupti and the driver. Each fake_ function is one CUDA call, whose work ends at once. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PUT(type, record, offset, value) (*(type *)((char *)(record) + (offset)) = (value))
enum { RECORD_BYTES = 152, DRIVER = 1, RUNTIME = 2, RESOURCE = 3, STATE = 6, NOT_READY = 600 };
enum { LAUNCH = 1, COPY, SYNCHRONIZE, QUERY, GRAPH_LAUNCH = 11, LOAD, LAUNCH_EX, ADD_NODE, ADD_ANY_NODE, UPDATE, NAME_COUNT };
enum { MODULE_LOADED = 6, MODULE_UNLOADING = 7, INVALID_VALUE = 1, INVALID_HANDLE = 400 };
enum { NODE_CREATED = 13, NODE_CLONED = 20, MAX_NODES = 64, CLONES = 1 << 20 };
static const char *NAMES[][NAME_COUNT] = {
    [DRIVER] = {0, "cuLaunchKernel", "cuMemcpyHtoD_v2", "cuCtxSynchronize", "cuEventQuery", "cuProfilerStart",
                "cuProfilerStop", "cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuMemAllocManaged",
                "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuModuleLoadData", "cuLaunchKernelEx",
                "cuGraphAddKernelNode_v2", "cuGraphAddNode_v2", "cuGraphExecUpdate_v2"},
    [RUNTIME] = {0, "cudaLaunchKernel_v7000", "cudaMemcpy_v3020", "cudaDeviceSynchronize_v3020", "cudaEventQuery_v3020",
                 "cudaProfilerStart_v4000", "cudaProfilerStop_v4000", "cudaStreamBeginCapture_v10000",
                 "cudaStreamEndCapture_v10000", "cudaMallocManaged_v6000", "cudaGraphInstantiateWithFlags_v11040",
                 "cudaGraphLaunch_v10000", "cudaLibraryLoadData_v12060", "cudaLaunchKernelExC_v11060",
                 "cudaGraphAddKernelNode_v10000", "cudaGraphAddNode_v12030", "cudaGraphExecUpdate_v10020"}};

static void (*_Atomic callback)(void *, int, uint32_t, void *);
static void (*request)(uint8_t **, size_t *, size_t *), (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *buffer;
static size_t size, used;
static _Atomic size_t enabled, dropped, listens[STATE + 1][NODE_CLONED + 1];
static _Alignas(8) uint8_t nodes[MAX_NODES][RECORD_BYTES]; /* of the one graph. A node's handle is its id, from 1. */
static _Atomic int capturing, node_count;
static _Atomic uint32_t correlation;
/* For a program to set: which GPU works, where it sits, and what the next calls return. */
int fake_device, fake_pci_bus, fake_result;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

int cuptiGetVersion(uint32_t *version) {
    return *version = setting("FAKE_CUPTI_VERSION", 130001), setting("FAKE_CUPTI_VERSION_ERROR", 0);
}
int cuptiGetResultString(int error, const char **name) {
    return error == 41 ? *name = "CUPTI_ERROR_CONFIDENTIAL_COMPUTING_NOT_SUPPORTED", 0 : 1;
}
int cuptiSubscribe(void **handle, void *function, void *data) { return callback ? 39 : (callback = function, 0); }
int cuptiUnsubscribe(void *handle) { return callback = 0, 0; }
int cuptiEnableCallback(uint32_t on, void *handle, int domain, uint32_t id) { return listens[domain][id] = on, 0; }
int cuptiGetCallbackName(int domain, uint32_t id, const char **name) {
    return id >= NAME_COUNT || !(*name = NAMES[domain][id]);
}
int cuptiActivityRegisterCallbacks(void *first, void *second) {
    pthread_mutex_lock(&lock);
    request = first, complete = second;
    return pthread_mutex_unlock(&lock);
}
int cuptiActivityEnable(int kind) { return enabled = 1, setting("FAKE_CUPTI_ERROR", 0); }
int cuptiActivityDisable(int kind) { return enabled = 0; }
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    return dropped -= *count = dropped, 0;
}

int cuptiGetGraphNodeId(void *node, uint64_t *id) { return *id = (uintptr_t)node, 0; }

int cuptiGetTimestamp(uint64_t *time) {
    struct timespec now;
    clock_gettime(setting("FAKE_CUPTI_CLOCK", CLOCK_REALTIME), &now);
    return *time = now.tv_sec * 1000000000L + now.tv_nsec, 0;
}

int cuptiActivityGetNextRecord(uint8_t *records, size_t valid, uint8_t **record) {
    *record = *record ? *record + RECORD_BYTES : records;
    return *record >= records + valid;
}

static void hand_over(void) {
    if (buffer) complete(0, 0, buffer, size, used);
    buffer = 0, size = used = 0;
}

int cuptiActivityFlushAll(uint32_t flags) {
    pthread_mutex_lock(&lock);
    hand_over();
    return pthread_mutex_unlock(&lock);
}

int cuDeviceGetName(char *name, int length, int device) { return device > 1 || !strcpy(name, "Stand-in GPU"); }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const int VALUES[82] = {[10] = 32,   [13] = 1980000, [16] = 132, [36] = 2619000,
                                   [37] = 5120, [39] = 2048,    [75] = 9};
    return *value = attribute == 33 ? fake_pci_bus : VALUES[attribute], 0;
}

static void tell(int domain, uint32_t id, void *data) {
    typeof(*callback) *function = callback;
    if (function && listens[domain][id]) function(0, domain, id, data);
}

static void tell_of_node(uint32_t id, uintptr_t node, uintptr_t original) {
    tell(RESOURCE, id, (void *[]){0, 0, (uintptr_t[]){0, 0, node, original}});
}

static void run(uint8_t *record, int at_correlation, uint32_t id) {
    size_t unlimited;
    uint64_t time;
    cuptiGetTimestamp(&time);
    PUT(uint64_t, record, 16, time), PUT(uint64_t, record, 24, time + 2000);
    PUT(uint32_t, record, at_correlation, id);
    pthread_mutex_lock(&lock);
    if (used + RECORD_BYTES > size) hand_over(), request(&buffer, &size, &unlimited);
    if (buffer) memcpy(buffer + used, record, RECORD_BYTES), used += RECORD_BYTES;
    pthread_mutex_unlock(&lock);
}

typedef struct {
    uint64_t id, size; /* up to `cubin`, as CUpti_ModuleResourceData */
    const char *cubin;
    int loaded;
} Module;

static void load(Module *module) {
    if (module && !module->loaded++) tell(RESOURCE, MODULE_LOADED, (void *[]){0, 0, module});
}

static void call_with(int result, uint32_t id, void *parameters, Module *module, uint8_t *record, int at_correlation) {
    uint64_t data[9] = {[2] = (uintptr_t)parameters, [3] = (uintptr_t)&result, [8] = ++correlation};
    for (int domain = RUNTIME; domain >= DRIVER; domain--) tell(domain, id, data);
    load(module);
    if (record && (capturing || id == ADD_NODE || id == ADD_ANY_NODE)) {
        memcpy(nodes[node_count], record, RECORD_BYTES);
        tell_of_node(NODE_CREATED, ++node_count, 0);
    } else if (record && enabled && !result) {
        run(record, at_correlation, data[8]);
    }
    for (int i = 0; id == GRAPH_LAUNCH && i < node_count; i++) run(nodes[i], 92, data[8]);
    data[0] = 1;
    for (int domain = DRIVER; domain <= RUNTIME; domain++) tell(domain, id, data);
}

static void call_for(int result, uint32_t id, const void *argument, uint8_t *record, int at_correlation) {
    call_with(result, id, (const void *[8]){argument, argument, argument}, 0, record, at_correlation);
}

static void call(uint32_t id, const void *argument, uint8_t *record, int at_correlation) {
    call_for(fake_result, id, argument, record, at_correlation);
}

static void *injected(const char *variable, const char *function) {
    return dlsym(dlopen(getenv(variable), RTLD_NOW), function);
}

void fake_init(void) { ((int (*)(void))injected("CUDA_INJECTION64_PATH", "InitializeInjection"))(); }
void fake_synchronize(void) { call(SYNCHRONIZE, 0, 0, 0); }
void fake_query(intptr_t event, int ready) { call_for(ready ? 0 : NOT_READY, QUERY, (void *)event, 0, 0); }
int fake_hears_queries(void) { return listens[RUNTIME][QUERY] + listens[DRIVER][QUERY]; }
void fake_drop(void *symbol) { dropped++, call(LAUNCH, symbol, 0, 0); }

/* A call that leaves no record, with `argument` as each of its parameters. */
void fake_call(const char *name, intptr_t argument) {
    for (int id = 1; id < NAME_COUNT; id++)
        if (!strncmp(NAMES[RUNTIME][id], name, strlen(name))) call(id, (void *)argument, 0, 0);
}

/* The kernels that are launched between these two make the graph that cudaGraphLaunch replays. */
void fake_begin_capture(void) { fake_call("cudaStreamBeginCapture", 0), capturing = 1; }
void fake_end_capture(void) {
    capturing = 0, fake_call("cudaStreamEndCapture", 0);
    for (int node = 1; node <= node_count; node++) {
        tell_of_node(NODE_CLONED, CLONES + node, node);
        PUT(uint64_t, nodes[node - 1], 144, CLONES + node);
    }
}

void fake_fatal_error(int error, const char *message) {
    tell(STATE, 1, (uintptr_t[]){error, (uintptr_t)message});
    enabled = 0, callback = 0;
}

static void give_other_buffer(uint8_t **records, size_t *bytes, size_t *most) { *records = malloc(*bytes = 1 << 16); }
static void take_other_buffer(void *context, uint32_t stream, uint8_t *records) { free(records); }
void fake_second_client(void) {
    cuptiActivityFlushAll(0);
    cuptiActivityRegisterCallbacks(give_other_buffer, take_other_buffer);
}

static const char *lasting(const char *symbol) {
    static __thread const char *last;
    return last && !strcmp(last, symbol) ? last : (last = strdup(symbol));
}

/* The address of the symbol stands for the kernel. */
void *fake_launch(void *symbol) {
    _Alignas(8) uint8_t record[RECORD_BYTES] = {10};
    PUT(uint32_t, record, 40, fake_device);
    memcpy(record + 52, (int[]){70000, 2, 1, 128, 1, 1}, 24);
    PUT(uint32_t, record, 48, 7), PUT(const void *, record, 104, lasting(symbol));
    return call(LAUNCH, symbol, record, 92), NULL;
}

/* A module is loaded by cuModuleLoadData, in its first launch, or in a call that the collector does not follow. */
enum { BY_CALL, IN_LAUNCH, UNSEEN };
static Module modules[64];
static struct Function {
    Module *module;
    const char *symbol, *sizes; /* a byte for each parameter */
} functions[64];

/* The handle may be one that was unloaded, as the driver's may. */
void fake_load(int handle, const char *cubin, long size, int when) {
    static uint32_t ids;
    Module *module = &modules[handle];
    *module = (Module){ids++, size, cubin};
    if (when == BY_CALL) call_with(0, LOAD, (void *[]){&module}, module, 0, 0);
    if (when == UNSEEN) load(module);
}
void fake_unload(int handle) { tell(RESOURCE, MODULE_UNLOADING, (void *[]){0, 0, &modules[handle]}); }
void fake_function(int handle, int module, const char *symbol, const char *sizes) {
    functions[handle] = (struct Function){&modules[module], strdup(symbol), strdup(sizes)};
}

int cuKernelGetFunction(void **function, void *kernel) { return INVALID_HANDLE; }
int cuFuncGetModule(Module **module, struct Function *function) {
    if ((uintptr_t)function - (uintptr_t)functions >= sizeof functions) return INVALID_HANDLE;
    return *module = function->module, 0;
}
#ifndef OLD_DRIVER
int cuFuncGetParamInfo(struct Function *function, size_t index, size_t *offset, size_t *size) {
    if (index >= strlen(function->sizes)) return INVALID_VALUE;
    *offset = *size = 0;
    for (size_t i = 0; i <= index; i++) *offset += *size, *size = function->sizes[i], *offset += -*offset % *size;
    return 0;
}
#endif

/* Each allocation is 1 MiB at a multiple of 4 GiB. */
int cuPointerGetAttributes(unsigned count, int *which, uint64_t **values, uint64_t pointer) {
    if ((uint32_t)pointer < 1 << 20) *values[0] = pointer >> 32 << 32, *values[1] = 1 << 20;
    return 0;
}

/* Launches with a pointer to each value, with one buffer, or with a configuration; or adds a node to the graph. */
enum { VALUES, BUFFER, CONFIG, NODE, ANY_NODE };
void fake_run(int handle, char *block, size_t size, int how) {
    struct Function *function = &functions[handle];
    void *values[16], *extra[] = {(void *)1, block, (void *)2, &size, 0};
    for (size_t i = 0, offset = 0; function->sizes[i]; offset += function->sizes[i++])
        values[i] = block + (offset += -offset % function->sizes[i]);
    const uint32_t shape[] = {64, 2, 1, 128, 1, 1, 512};
    void *plain[8] = {function, [6] = how == BUFFER ? 0 : values, how == BUFFER ? extra : 0};
    void *any_node[10] = {[2] = function, [7] = values}, **node = any_node + 2, *adding[] = {[4] = node, any_node};
    void *configured[] = {(void *)shape, function, values, 0};
    memcpy(plain + 1, shape, sizeof shape), memcpy(node + 1, shape, sizeof shape);
    _Alignas(8) uint8_t record[RECORD_BYTES] = {10};
    memcpy(record + 52, shape, 24);
    PUT(uint32_t, record, 48, 7), PUT(const void *, record, 104, lasting(function->symbol));
    void *parameters = how >= NODE ? adding : how == CONFIG ? configured : plain;
    uint32_t id = (int[]){LAUNCH, LAUNCH, LAUNCH_EX, ADD_NODE, ADD_ANY_NODE}[how];
    call_with(fake_result, id, parameters, function->module, record, 92);
}

void fake_launch_from_another_thread(void *symbol) {
    pthread_t thread;
    pthread_create(&thread, 0, fake_launch, symbol);
    pthread_join(thread, 0);
}

void fake_copy(int kind, int source, int destination, int bytes) {
    _Alignas(8) uint8_t record[RECORD_BYTES] = {1, 0, 0, 0, kind, source, destination};
    PUT(uint64_t, record, 8, bytes);
    call(COPY, 0, record, 44);
}

static void *nvtx[6][16], **slots[6][16];
static int get_module(int module, void ****table, unsigned *count) {
    for (int i = 0; i < 16; i++) slots[module][i] = &nvtx[module][i];
    return *table = slots[module], *count = 16;
}
static const void *get_export_table(uint32_t id) {
    static const void *table[] = {0, get_module};
    return table;
}

static void *nvtx_function(int module, int id) {
    if (!nvtx[1][9]) ((int (*)(void *))injected("NVTX_INJECTION64_PATH", "InitializeInjectionNvtx2"))(get_export_table);
    return nvtx[module][id];
}

void fake_push(const char *name) { ((int (*)(const char *))nvtx_function(1, 9))(name); }
void fake_pop(void) { ((int (*)(void))nvtx_function(1, 11))(); }

void fake_range_in(const char *domain, const char *name) {
    void *handle = ((void *(*)(const char *))nvtx_function(5, 12))(domain);
    ((int (*)(void *, void *))nvtx_function(5, 4))(handle, (uintptr_t[6]){[4] = 1, (uintptr_t)name});
    ((int (*)(void *))nvtx_function(5, 5))(handle);
}

void fake_numbered_ranges(int count) {
    char name[64];
    for (int i = 0; i < count; i++) sprintf(name, "range number %d", i), fake_push(name), fake_pop();
}

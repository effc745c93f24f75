/* Notes the arguments of a sample of launches, and of every kernel in a graph. */
#include "collector.h"
#include <stdatomic.h>

#define FIRST_LAUNCHES 4 /* of a kernel in one shape are all noted, and of the later ones as many in each e-fold */
#define BEFORE_FOCUS 256
#define AFTER_FOCUS 512
#define MAX_SHAPES (1 << 18)
#define MAX_ARGUMENT_BYTES (32 << 10)
#define MAX_ALLOCATIONS 64
#define MAX_LOOK_UPS 128
#define LOWEST_POINTER (1ull << 32)
#define HIGHEST_POINTER (1ull << 57)

enum { NO_SUCH_PARAMETER = 1 };                /* CUDA_ERROR_INVALID_VALUE */
enum { RANGE_ADDRESS = 11, RANGE_BYTES = 12 }; /* CUpointer_attribute */
enum { BUFFER_POINTER = 1, BUFFER_BYTES = 2 }; /* keys in a launch's `extra` */
enum { NODE_PARAMETER = 4 };                   /* of the functions that add a node; one further in cuGraphAddNode_v2 */
enum { KERNEL_NODE = 0, AT_KERNEL = 16 };      /* in CUgraphNodeParams */
enum { CORRELATION, MODULE, LOADED_IN_CALL, SHARED_BYTES, ALLOCATIONS }; /* the numbers of a note */

typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
} Shape;

typedef struct {
    void *function;
    const Shape *shape;
    void **values, **extra;
} Launch;

static struct {
    int (*KernelGetFunction)(void **, void *), (*FuncGetModule)(void **, void *);
    int (*FuncGetParamInfo)(void *, size_t, size_t *, size_t *);
    int (*PointerGetAttributes)(unsigned, int *, void **, uint64_t);
} driver;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table shapes, functions;
static uint64_t launches, focus; /* the launch that was asked about, or the first of a window */

bool want_arguments(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    focus = setting("STALLWISE_TIMELINE_FOCUS");
#define FIND(name) (driver.name = dlsym(library, "cu" #name))
    return library && FIND(KernelGetFunction) && FIND(FuncGetModule) && FIND(FuncGetParamInfo) &&
           FIND(PointerGetAttributes);
}

/* A kernel's count starts again once new code has run, so that a tuner's winner is noted after its many trials. The
 * later launches are drawn at random, because a fixed stride could always miss one of a step's launches. */
static bool is_due(Launch launch) {
    uint64_t function = mix(1, (uintptr_t)launch.function), key = mix(function, open_ranges);
    for (int i = 0; i < 3; i++) key = mix(key, (uint64_t)launch.shape->grid[i] << 32 | launch.shape->block[i]);
    pthread_mutex_lock(&lock);
    uint64_t number = launches++;
    bool due = focus && number + BEFORE_FOCUS >= focus && number < focus + AFTER_FOCUS;
    if (shapes.used < MAX_SHAPES) {
        slot(&functions, function);
        uint32_t era = functions.used + modules_loaded + (counted_from && counted_from != UINT32_MAX);
        uint64_t *seen = slot(&shapes, key);
        uint32_t count = *seen >> 32 == era ? (uint32_t)*seen + 1 : 1;
        *seen = (uint64_t)era << 32 | count;
        due |= !count || mix(mix(1, count), number) % count < FIRST_LAUNCHES;
    }
    pthread_mutex_unlock(&lock);
    return due;
}

/* The driver is asked each time: a handle can come back as another kernel's, and a stale layout would read too far. */
static bool measure_block(void *function, size_t *count, size_t *size) {
    size_t offset, bytes;
    int error;
    for (*count = *size = 0; !(error = driver.FuncGetParamInfo(function, *count, &offset, &bytes)); ++*count)
        if ((*size = MAX(*size, offset + bytes)) > MAX_ARGUMENT_BYTES || *count > MAX_ARGUMENT_BYTES) return false;
    return error == NO_SUCH_PARAMETER;
}

static bool copy_block(Launch launch, size_t count, char *block, size_t size) {
    for (size_t i = 0, offset, bytes; launch.values && i < count; i++) {
        if (driver.FuncGetParamInfo(launch.function, i, &offset, &bytes) || !launch.values[i]) return false;
        memcpy(block + offset, launch.values[i], bytes);
    }
    if (launch.values || !size) return true;
    const void *given[BUFFER_BYTES + 1] = {0};
    for (void **pair = launch.extra; pair && *pair; pair += 2) {
        if ((uintptr_t)*pair > BUFFER_BYTES) return false;
        given[(uintptr_t)*pair] = pair[1];
    }
    if (!given[BUFFER_POINTER] || !given[BUFFER_BYTES]) return false;
    return memcpy(block, given[BUFFER_POINTER], MIN(size, *(const size_t *)given[BUFFER_BYTES]));
}

/* As pairs of an address and a size. Any word may be a pointer, since structures are passed by value. */
static size_t find_allocations(const uint64_t *words, size_t count, uint64_t *found) {
    size_t used = 0;
    for (size_t i = 0, asked = 0; i < count && asked < MAX_LOOK_UPS && used < 2 * MAX_ALLOCATIONS; i++) {
        bool skip = words[i] < LOWEST_POINTER || words[i] >= HIGHEST_POINTER;
        for (size_t at = 0; at < used && !skip; at += 2) skip = words[i] - found[at] < found[at + 1];
        if (skip) continue;
        asked++;
        uint64_t *range = memset(found + used, 0, 2 * sizeof *found);
        int error =
            driver.PointerGetAttributes(2, (int[]){RANGE_ADDRESS, RANGE_BYTES}, (void *[]){range, range + 1}, words[i]);
        if (!error && words[i] - range[0] < range[1]) used += 2;
    }
    return used;
}

static void note_launch(Launch launch, uint32_t correlation) {
    void *function = NULL, *module = NULL;
    if (!driver.KernelGetFunction(&function, launch.function) && function) launch.function = function;
    size_t count, size;
    if (driver.FuncGetModule(&module, launch.function) || !measure_block(launch.function, &count, &size)) return;
    uint64_t *block = calloc(size / sizeof *block + 1, sizeof *block);
    if (block && copy_block(launch, count, (char *)block, size)) {
        uint64_t numbers[ALLOCATIONS + 2 * MAX_ALLOCATIONS] = {[CORRELATION] = correlation,
                                                               [MODULE] = (uintptr_t)module,
                                                               [LOADED_IN_CALL] = loaded_in_call,
                                                               [SHARED_BYTES] = launch.shape->shared_bytes};
        size_t found = find_allocations(block, size / sizeof *block, numbers + ALLOCATIONS);
        keep_note("launch", numbers, ALLOCATIONS + found, block, size);
    }
    free(block);
}

/* Only after a call that succeeded: the driver has then read the same memory, and has loaded a lazy module. */
void keep_arguments(Passing passing, void *const *parameters, uint32_t correlation, bool captured) {
    Launch launch;
    if (passing >= IN_NODE) {
        void *const *node = parameters[NODE_PARAMETER + (passing == IN_ANY_NODE_V2)];
        if (!node || (passing != IN_NODE && FIELD(int, node, 0) != KERNEL_NODE)) return;
        if (passing != IN_NODE) node = &FIELD(void *const, node, AT_KERNEL);
        launch = (Launch){node[0] ? node[0] : node[7], (const Shape *)(node + 1), node[5], node[6]};
    } else if (passing == IN_CONFIG) {
        launch = (Launch){parameters[1], parameters[0], parameters[2], parameters[3]};
    } else {
        launch = (Launch){parameters[0], (const Shape *)(parameters + 1), parameters[6]};
        if (passing == IN_CALL) launch.extra = parameters[7];
    }
    if (captured || passing >= IN_NODE || is_due(launch)) note_launch(launch, correlation);
}

void note_module_handle(void *const *parameters) {
    if (loaded_in_call && parameters[0])
        keep_note("handle", (uint64_t[]){loaded_in_call, *(const uintptr_t *)parameters[0]}, 2, NULL, 0);
}

/* The replays that follow may have other arguments than the nodes were made with. */
void note_graph_change(uint32_t correlation) {
    static _Atomic bool noted;
    if (!atomic_exchange(&noted, true)) fact("[\"graph_changed\",%u]", correlation);
}

/* GPU work from CUPTI's activity records, and the GPUs that did it.
 *
 * The offsets are the same in the headers of CUDA 11.8, 12.0, 12.4, 12.9, 13.0 and 13.5: records grow at their end.
 */
#include "collector.h"

/* CUPTI hands a buffer over only when all its work has ended, so a small one loses less to a kill. */
#define BUFFER_BYTES (256 << 10)

enum { KIND_MEMCPY = 1, KIND_MEMSET = 2, KIND_KERNEL = 10, KIND_OVERHEAD = 17, KIND_PEER_COPY = 22 };
enum { FLUSH_FINISHED = 0, FLUSH_EVERYTHING = 1 };
enum { AT_COPY_KINDS = 4, AT_BYTES = 8, AT_START = 16, AT_END = 24, AT_DEVICE = 32, AT_STREAM = 40 };
enum { AT_CORRELATION = 44, AT_PEER_CORRELATION = 60 };
enum { AT_KERNEL_DEVICE = 40, AT_KERNEL_STREAM = 48, AT_GRID = 52, AT_KERNEL_CORRELATION = 92, AT_NAME = 104 };
enum { AT_GRAPH_NODE = 60, AT_PEER_GRAPH_NODE = 72, AT_KERNEL_GRAPH_NODE = 144 };
enum { AT_OVERHEAD_KIND = 4, AT_OVERHEAD_THREAD = 16, AT_OVERHEAD_START = 24, AT_OVERHEAD_END = 32 };

static const int KINDS[] = {KIND_KERNEL, KIND_MEMCPY, KIND_MEMSET, KIND_PEER_COPY, KIND_OVERHEAD};
/* By the upper half of the kind. The others are the driver's own work, which the program pays for anyway. */
static const char *const PAUSES[] = {
    [1] = "CUPTI buffer flush", [2] = "CUPTI instrumentation", [3] = "CUPTI resource", [7] = "CUPTI buffer request"};

_Atomic uint64_t kernels_recorded;
_Atomic uint32_t counted_from, counted_until = UINT32_MAX;
static _Atomic bool cupti_ended; /* any call would start it anew */
static char *(*demangle)(const char *, char *, size_t *, int *);

static uint32_t kernel_name(const char *symbol) {
    bool is_new;
    uint32_t id = text_id(symbol, &is_new);
    char *name = is_new && demangle && !strncmp(symbol, "_Z", 2) ? demangle(symbol, NULL, NULL, NULL) : NULL;
    if (name) fact("[\"demangled\",%u,%u]", id, text_id(name, NULL));
    free(name);
    return id;
}

static uint32_t captured_for(const void *record, int at_node) {
    uint64_t node; /* records are packed */
    memcpy(&node, (const char *)record + at_node, sizeof node);
    return captured_call(node);
}

static void translate(const void *record) {
    int kind = FIELD(int, record, 0);
    Event event = {.start = FIELD(int64_t, record, AT_START), .end = FIELD(int64_t, record, AT_END)};
    if (kind == KIND_KERNEL) {
        const char *symbol = FIELD(const char *, record, AT_NAME);
        event.type = KERNEL;
        event.device = FIELD(uint32_t, record, AT_KERNEL_DEVICE);
        event.lane = FIELD(uint32_t, record, AT_KERNEL_STREAM);
        event.correlation = FIELD(uint32_t, record, AT_KERNEL_CORRELATION);
        event.name = symbol ? kernel_name(symbol) : 0;
        event.bytes = captured_for(record, AT_KERNEL_GRAPH_NODE);
        memcpy(event.detail, (const char *)record + AT_GRID, sizeof event.detail);
        kernels_recorded += event.end && event.correlation >= counted_from && event.correlation <= counted_until;
    } else if (kind == KIND_MEMCPY || kind == KIND_PEER_COPY || kind == KIND_MEMSET) {
        event.type = kind == KIND_MEMSET ? SET : COPY;
        event.bytes = FIELD(uint64_t, record, AT_BYTES);
        event.device = FIELD(uint32_t, record, AT_DEVICE);
        event.lane = FIELD(uint32_t, record, AT_STREAM);
        event.correlation = FIELD(uint32_t, record, kind == KIND_PEER_COPY ? AT_PEER_CORRELATION : AT_CORRELATION);
        event.detail[3] = captured_for(record, kind == KIND_PEER_COPY ? AT_PEER_GRAPH_NODE : AT_GRAPH_NODE);
        for (int i = 0; i < 3 && event.type == COPY; i++) event.detail[i] = FIELD(uint8_t, record, AT_COPY_KINDS + i);
    } else if (kind == KIND_OVERHEAD) {
        uint32_t pause = FIELD(uint32_t, record, AT_OVERHEAD_KIND) >> 16;
        if (pause >= COUNT(PAUSES) || !PAUSES[pause]) return;
        event =
            (Event){FIELD(int64_t, record, AT_OVERHEAD_START), FIELD(int64_t, record, AT_OVERHEAD_END), .type = PAUSE,
                    .lane = FIELD(uint32_t, record, AT_OVERHEAD_THREAD), .name = text_id(PAUSES[pause], NULL)};
    } else {
        return;
    }
    emit(event);
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
    if (!*buffer) out_of_memory();
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    (void)size;
    for (void *record = NULL; used && !cupti.ActivityGetNextRecord(buffer, used, &record);) translate(record);
    size_t dropped = 0;
    if (!cupti.ActivityGetNumDroppedRecords(context, stream, &dropped) && dropped) fact("[\"dropped\",%zu]", dropped);
    free(buffer);
}

int start_activity(void) {
    void *cxx = dlopen("libstdc++.so.6", RTLD_LAZY);
    demangle = cxx ? dlsym(cxx, "__cxa_demangle") : NULL;
    int error = cupti.ActivityRegisterCallbacks(give_buffer, take_buffer);
    for (size_t i = 0; i < COUNT(KINDS) && !error; i++) error = cupti.ActivityEnable(KINDS[i]);
    return error;
}

void stop_activity(void) {
    for (size_t i = 0; i < COUNT(KINDS) && !cupti_ended; i++) cupti.ActivityDisable(KINDS[i]);
}

void flush_activity(bool unfinished_too) {
    if (!cupti_ended) cupti.ActivityFlushAll(unfinished_too ? FLUSH_EVERYTHING : FLUSH_FINISHED);
}

void note_failure(int error, const char *message) {
    if (!message && cupti.GetResultString && cupti.GetResultString(error, &message)) message = NULL;
    if (message) fact("[\"cupti_said\",%u]", text_id(message, NULL));
    fact("[\"unavailable\",\"failed\",%d]", error);
}

void on_fatal_error(int error, const char *message) {
    cupti_ended = stopped = true;
    note_failure(error, message);
}

void describe_devices(void) {
    /* Values of CUdevice_attribute. */
    static const struct {
        const char *name;
        int number;
    } ATTRIBUTES[] = {{"warp_size", 10},      {"clock_khz", 13},  {"sms", 16},      {"pci_bus", 33},
                      {"memory_khz", 36},     {"bus_bits", 37},   {"l2_bytes", 38}, {"threads_per_sm", 39},
                      {"pci_domain", 50},     {"major", 75},      {"minor", 76},    {"shared_bytes_per_sm", 81}};
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver) return;
    int (*get_name)(char *, int, int) = dlsym(driver, "cuDeviceGetName");
    int (*get_attribute)(int *, int, int) = dlsym(driver, "cuDeviceGetAttribute");
    char name[256];
    for (int device = 0, value; get_name && get_attribute && !get_name(name, sizeof name, device); device++) {
        fact("[\"device\",%d,\"name\",%u]", device, text_id(name, NULL));
        for (size_t i = 0; i < COUNT(ATTRIBUTES); i++)
            if (!get_attribute(&value, ATTRIBUTES[i].number, device))
                fact("[\"device\",%d,\"%s\",%d]", device, ATTRIBUTES[i].name, value);
    }
}

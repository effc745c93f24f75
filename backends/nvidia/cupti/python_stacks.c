/* Python stacks, read from CPython's own structures.
 *
 * The GIL is never taken: waiting for it inside a CUDA call can deadlock, and a sampler that needs it sees only the
 * lines that release it. A thread's own frames stand still during its call. Another thread's may be freed at any time,
 * so they are copied through the kernel, which fails where a plain read would crash.
 */
#include "collector.h"
#include <stdatomic.h>
#include <sys/uio.h>

#define MAX_DEPTH 256
#define MAX_TEXT 1024
#define MAX_LINE_TABLE (1 << 20)
#define FRAME_BYTES 112
#define CODE_BYTES 144
#define MAX_CODE_BYTES 208
#define MAX_THREADS 4096
#define RESTING_GLANCES 16 /* for each whole sample */
enum { AT_TYPE = 8, AT_LENGTH = 16, AT_BYTES_DATA = 32, AT_STRING_STATE = 32, AT_CELL_CONTENT = 16 };
enum { AT_NEWER_THREAD = 0, AT_OLDER_THREAD = 8, AT_INTERPRETER = 16 }; /* in PyThreadState */
enum { FIRST_C_OWNER = 3, STRING_COMPACT = 1 << 5, STRING_ASCII = 1 << 6 };

/* Offsets in 64-bit builds with a GIL. -1 stands where a version lacks the field. */
typedef struct {
    int minor;
    int current, in_cframe, thread, serial;                            /* PyThreadState, _PyCFrame */
    int code, previous, instruction, owner;                            /* a frame */
    int first_line, file, name, line_table, first_traceable, bytecode; /* PyCodeObject */
    int ascii_data;                                                    /* a string */
    int locals, argument_count;                                        /* a frame, PyCodeObject */
} Layout;
static const Layout LAYOUTS[] = {{9, 24, -1, 176, 256, 32, 24, 104, -1, 40, 104, 112, 120, -1, -1, 48, 360, 16},
                                 {10, 24, -1, 176, 256, 32, 24, 96, -1, 40, 104, 112, 120, -1, -1, 48, 352, 16},
                                 {11, 56, 8, 152, 240, 32, 48, 56, 69, 72, 112, 120, 136, 168, 184, 48, 72, 56},
                                 {12, 56, 0, 136, 224, 0, 8, 56, 70, 68, 112, 120, 136, 176, 192, 40, 72, 52},
                                 {13, 72, -1, 152, 224, 0, 8, 56, 70, 68, 112, 120, 136, 184, 200, 40, 72, 52},
                                 {14, 72, -1, 152, 224, 0, 8, 56, 74, 68, 112, 120, 136, 192, 208, 40, 80, 52}};

/* The first argument of these is a module that is being called. Lightning calls the last two itself. */
static const char *const MODULE_METHODS[] = {"_wrapped_call_impl", "forward", "training_step", "validation_step"};

typedef bool Peek(void *into, uintptr_t from, size_t size);
typedef struct {
    uintptr_t at, code, file, name, line_table;
    int64_t offset;
    int first_line;
} Frame;

static const Layout *layout;
static void *(*own_state)(void), *code_type, *string_type, *cell_type;
static int (*is_initialized)(void);
static pid_t process;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table stacks;
static uint32_t stack_count;
static void *_Atomic launcher; /* the state of the Python thread that last called CUDA, until that thread ends */
static void *_Atomic main_state;
static _Atomic uint64_t launcher_serial; /* Python numbers its threads as it starts them */
static pthread_key_t thread_end;

static bool peek_own(void *into, uintptr_t from, size_t size) { return from && memcpy(into, (void *)from, size); }

static bool peek_other(void *into, uintptr_t from, size_t size) {
    struct iovec local = {into, size}, remote = {(void *)from, size};
    return process_vm_readv(process, &local, 1, &remote, 1, 0) == (ssize_t)size;
}

static uintptr_t word_of(const void *state, int offset) {
    uintptr_t word;
    return state && peek_other(&word, (uintptr_t)state + offset, sizeof word) ? word : 0;
}

static bool read_string(Peek *peek, uintptr_t string, char text[4 * MAX_TEXT]) {
    uint64_t head[5];
    uint32_t raw[MAX_TEXT];
    if (!peek(head, string, sizeof head) || FIELD(void *, head, AT_TYPE) != string_type) return false;
    int state = FIELD(uint8_t, head, AT_STRING_STATE), width = state >> 2 & 7;
    size_t length = MIN(FIELD(size_t, head, AT_LENGTH), MAX_TEXT - 1);
    int data = layout->ascii_data + (state & STRING_ASCII ? 0 : layout->minor < 12 ? 24 : 16);
    if (!(state & STRING_COMPACT) || (width != 1 && width != 2 && width != 4)) return false;
    if (!peek(raw, string + data, length * width)) return false;
    for (size_t i = 0; i < length; i++) { /* to UTF-8 */
        uint32_t point = width == 1 ? ((uint8_t *)raw)[i] : width == 2 ? ((uint16_t *)raw)[i] : raw[i];
        int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        *text++ = more ? 0xff80 >> more | point >> 6 * more : point;
        while (more--) *text++ = 0x80 | (point >> 6 * more & 0x3f);
    }
    *text = 0;
    return true;
}

/* The three formats are in CPython's lnotab_notes.txt and locations.md. */
static int decode_line(const uint8_t *at, const uint8_t *end, int line, int64_t offset) {
    for (int64_t address = 0; at < end && address <= offset;) {
        if (layout->minor < 11) {
            address += at[0];
            if (layout->minor == 9 ? address <= offset : (int8_t)at[1] != INT8_MIN) line += (int8_t)at[1];
            at += 2;
            continue;
        }
        int form = *at >> 3 & 15;
        address += 2 * ((*at++ & 7) + 1);
        if (form == 11 || form == 12) line += form - 10;
        if (form == 13 || form == 14) {
            uint32_t change = 0;
            for (int i = 0; i < 5 && at + i < end && (!i || at[i - 1] & 64); i++) change |= (at[i] & 63u) << 6 * i;
            line += change & 1 ? -(int)(change >> 1) : (int)(change >> 1);
        }
        while (at < end && !(*at & 128)) at++;
    }
    return line;
}

static int line_of(Peek *peek, const Frame *frame) {
    size_t size;
    if (!peek(&size, frame->line_table + AT_LENGTH, sizeof size) || size > MAX_LINE_TABLE) return 0;
    uint8_t *table = calloc(size + 1, 1);
    bool whole = table && peek(table, frame->line_table + AT_BYTES_DATA, size);
    int line = whole ? decode_line(table, table + size, frame->first_line, frame->offset) : 0;
    free(table);
    return line;
}

static uintptr_t innermost_frame(Peek *peek, void *state) {
    uintptr_t at = 0;
    if (!state || !peek(&at, (uintptr_t)state + layout->current, sizeof at)) return 0;
    return layout->in_cframe < 0 || peek(&at, at + layout->in_cframe, sizeof at) ? at : 0;
}

/* Innermost first. Returns how many, or 0 if they changed under us. */
static int walk(Peek *peek, void *state, Frame *frames, int limit) {
    uintptr_t at = innermost_frame(peek, state);
    uint64_t copy[MAX_CODE_BYTES / 8];
    int count = 0, complete = 0;
    for (int steps = 0; at && count < limit; at = FIELD(uintptr_t, copy, layout->previous)) {
        size_t size = layout->owner < 0 ? FRAME_BYTES : layout->owner + 1;
        if (++steps > 2 * MAX_DEPTH || !peek(copy, at, size)) return 0;
        if (layout->owner >= 0 && FIELD(uint8_t, copy, layout->owner) >= FIRST_C_OWNER) continue;
        Frame *frame = &frames[count++];
        frame->at = at;
        frame->code = FIELD(uintptr_t, copy, layout->code) & ~(uintptr_t)7;
        if (layout->bytecode < 0)
            frame->offset = FIELD(int, copy, layout->instruction) * (layout->minor == 9 ? 1 : 2);
        else
            frame->offset = FIELD(uintptr_t, copy, layout->instruction) - frame->code - layout->bytecode;
    }
    for (Frame *frame = frames; frame < frames + count; frame++) {
        if (!peek(copy, frame->code, MAX(layout->bytecode, CODE_BYTES))) return 0;
        if (FIELD(void *, copy, AT_TYPE) != code_type) return 0;
        /* Python hides a frame that has not reached its first line, such as its own under a class's __init__. */
        if (layout->bytecode >= 0 && frame->offset < 2L * FIELD(int, copy, layout->first_traceable)) continue;
        frame->file = FIELD(uintptr_t, copy, layout->file);
        frame->name = FIELD(uintptr_t, copy, layout->name);
        frame->line_table = FIELD(uintptr_t, copy, layout->line_table);
        frame->first_line = FIELD(int, copy, layout->first_line);
        frames[complete++] = *frame;
    }
    return complete;
}

/* A freed code object's address is used again, so the key holds more. */
static uint64_t key_of(uint32_t caller, const Frame *frame) {
    uint64_t key = mix(mix(mix(mix(1, caller), frame->code), frame->offset), frame->first_line);
    return mix(mix(mix(key, frame->file), frame->name), frame->line_table);
}

/* A stack is a frame on top of a shorter stack. */
static uint32_t push(Peek *peek, uint32_t caller, const Frame *frame) {
    uint64_t *id = slot(&stacks, key_of(caller, frame));
    if (*id) return *id;
    static char file[4 * MAX_TEXT], name[4 * MAX_TEXT];
    if (!read_string(peek, frame->file, file) || !read_string(peek, frame->name, name)) return caller;
    int line = line_of(peek, frame);
    fact("[\"stack\",%u,%u,%u,%d,%u]", ++stack_count, caller, text_id(file, NULL), line, text_id(name, NULL));
    return *id = stack_count;
}

static uint32_t push_all(Peek *peek, uint32_t beneath, const Frame *frames, int count) {
    pthread_mutex_lock(&lock);
    while (count--) beneath = push(peek, beneath, &frames[count]);
    pthread_mutex_unlock(&lock);
    return beneath;
}

static uint32_t other_stack(void *state) {
    Frame frames[MAX_DEPTH];
    return push_all(peek_other, 0, frames, walk(peek_other, state, frames, MAX_DEPTH));
}

static bool is_module_method(const Frame *frame) {
    if (!(FIELD(uint8_t, frame->name, AT_STRING_STATE) & STRING_ASCII)) return false;
    if (!(FIELD(uint8_t, frame->name, AT_STRING_STATE) & STRING_COMPACT)) return false;
    size_t i = 0;
    while (i < COUNT(MODULE_METHODS) && strcmp((char *)frame->name + layout->ascii_data, MODULE_METHODS[i])) i++;
    return i < COUNT(MODULE_METHODS) && FIELD(int, frame->code, layout->argument_count);
}

/* NULL if the function has deleted it. One that an inner function uses is kept in a cell. */
static void *first_argument(const Frame *frame) {
    void *object = (void *)(FIELD(uintptr_t, frame->at, layout->locals) & ~(uintptr_t)7);
    return object && FIELD(void *, object, AT_TYPE) == cell_type ? FIELD(void *, object, AT_CELL_CONTENT) : object;
}

static uint32_t own_stack(void *state, uint32_t beneath, uint32_t *module, bool may_name) {
    Frame frames[MAX_DEPTH];
    void *owners[MAX_DEPTH];
    int count = walk(peek_own, state, frames, MAX_DEPTH), methods = 0;
    for (int i = has_operators() ? count : 0; i--;)
        if (is_module_method(&frames[i]) && (owners[methods] = first_argument(&frames[i]))) methods++;
    *module = module_of(owners, methods, may_name);
    return push_all(peek_own, beneath, frames, count);
}

static bool waits_for_backward(void *state) {
    Frame frame;
    char file[4 * MAX_TEXT];
    return walk(peek_other, state, &frame, 1) && read_string(peek_other, frame.file, file) &&
           strstr(file, "torch/autograd/");
}

/* An interpreter lists its threads by age. A link that is read as its thread ends leads nowhere. */
static void *last_thread(void *state, int link) {
    uintptr_t interpreter = word_of(state, AT_INTERPRETER);
    for (int i = 0; i < MAX_THREADS && interpreter && word_of(state, AT_INTERPRETER) == interpreter; i++) {
        void *next = (void *)word_of(state, link);
        if (!next) return state;
        state = next;
    }
    return NULL;
}

static void forget_launcher(void *state) { atomic_compare_exchange_strong(&launcher, &state, NULL); }

static void become_launcher(void *own) {
    if (!main_state) main_state = last_thread(own, AT_OLDER_THREAD);
    pthread_setspecific(thread_end, own);
    launcher_serial = FIELD(uint64_t, own, layout->serial);
    launcher = own;
}

uint32_t calling_stack(uint32_t *module) {
    *module = 0;
    if (!layout || !is_initialized()) return 0; /* at exit, Python frees the frames of threads that still run */
    void *own = own_state(), *other = launcher;
    /* PyTorch runs backward on a thread of its own, for the Python thread that waits. */
    if (other && other != own && waits_for_backward(other)) return own_stack(own, other_stack(other), module, false);
    uint32_t stack = own_stack(own, 0, module, false);
    if (stack && other != own) become_launcher(own);
    return stack;
}

void update_caller(Caller *caller) {
    void *own = layout && is_initialized() ? own_state() : NULL;
    uintptr_t frame = innermost_frame(peek_own, own);
    if (frame == caller->frame) return;
    caller->frame = frame;
    caller->stack = own_stack(own, 0, &caller->module, true);
}

/* A server may start a thread for each request. Between two it waits in the main one; then the next one takes over. */
static void *sampled_thread(void) {
    void *state = launcher;
    if (state) return state;
    state = last_thread(main_state, AT_NEWER_THREAD);
    return word_of(state, layout->serial) > launcher_serial ? state : main_state;
}

/* Of a thread that has long been `resting`, mostly the innermost frame alone is looked at. */
uint32_t sampled_stack(uint32_t *thread, bool resting) {
    static uint64_t last_key;
    static uint32_t stack, glances;
    if (!layout) return 0;
    Frame frame;
    void *state = sampled_thread();
    *thread = word_of(state, layout->thread);
    uint64_t key = resting && walk(peek_other, state, &frame, 1) ? key_of(*thread, &frame) : 0;
    if (!key || key != last_key || ++glances % RESTING_GLANCES == 0) stack = other_stack(state);
    last_key = key;
    return stack;
}

void find_python(void) {
    const char *(*get_version)(void) = dlsym(RTLD_DEFAULT, "Py_GetVersion");
    own_state = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    is_initialized = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    code_type = dlsym(RTLD_DEFAULT, "PyCode_Type");
    string_type = dlsym(RTLD_DEFAULT, "PyUnicode_Type");
    cell_type = dlsym(RTLD_DEFAULT, "PyCell_Type");
    find_modules_api();
    int minor;
    if (!get_version || !own_state || !is_initialized || sscanf(get_version(), "3.%d", &minor) != 1) return;
    if (pthread_key_create(&thread_end, forget_launcher)) return;
    bool has_gil = !dlsym(RTLD_DEFAULT, "_Py_DecRefShared");
    for (size_t i = 0; i < COUNT(LAYOUTS); i++)
        if (LAYOUTS[i].minor == minor && has_gil) layout = &LAYOUTS[i];
    if (!layout) fact("[\"unknown_python\",\"3.%d%s\"]", minor, has_gil ? "" : "t");
    process = getpid();
    if (layout && !peek_other(&minor, (uintptr_t)&process, sizeof minor)) fact("[\"no_sampling\",true]");
    if (layout && is_initialized() && own_state()) become_launcher(own_state());
}

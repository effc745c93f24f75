/* Keeps the cubins that a process loads, and a file of notes on them and on launches, which kept.py reads.
 *
 * The program's threads only copy bytes into a queue. The writer's thread formats and writes them.
 */
#include "collector.h"
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>

#define MAX_CUBIN_BYTES (512u << 20)
#define MAX_WITH_LARGE_BYTES (384u << 20) /* libraries must leave room for the user's own kernels, which are small */
#define LARGE_CUBIN_BYTES (1 << 20)
#define MAX_NOTE_BYTES (32 << 20)

enum { MODULE_LOADED = 6, MODULE_UNLOADING = 7 };
enum { AT_MODULE_DATA = 16, AT_MODULE_ID = 0, AT_CUBIN_BYTES = 8, AT_CUBIN = 16 }; /* in CUpti_ModuleResourceData */

typedef struct Note {
    struct Note *next;
    const char *kind;
    size_t count, size; /* of the numbers, and of the bytes that follow them */
    uint64_t numbers[];
} Note;

static const char LOADED[] = "loaded";
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Note *queue, **queue_end = &queue;
static const char *folder;
static _Atomic size_t cubin_bytes, note_bytes;
_Atomic bool keeping;
_Atomic uint32_t modules_loaded;
__thread uint64_t loaded_in_call;

/* After one note is lost all are, because a later one could then be misread. */
void keep_note(const char *kind, const uint64_t *numbers, size_t count, const void *bytes, size_t size) {
    size_t head = sizeof(Note) + count * sizeof *numbers;
    bool fits = keeping && (note_bytes += head + (kind == LOADED ? 0 : size)) <= MAX_NOTE_BYTES;
    Note *note = fits ? malloc(head + size) : NULL;
    if (!note) {
        keeping = false;
        return;
    }
    *note = (Note){.kind = kind, .count = count, .size = size};
    memcpy(note->numbers, numbers, count * sizeof *numbers);
    if (size) memcpy(note->numbers + count, bytes, size);
    pthread_mutex_lock(&lock);
    *queue_end = note;
    queue_end = &note->next;
    pthread_mutex_unlock(&lock);
}

/* The cubin is valid only during this callback. */
void on_module(uint32_t event, const void *resource) {
    if (!keeping || (event != MODULE_LOADED && event != MODULE_UNLOADING)) return;
    const void *module = FIELD(const void *, resource, AT_MODULE_DATA);
    if (!module) return;
    uint64_t number = FIELD(uint32_t, module, AT_MODULE_ID) + 1ull; /* 0 is for none */
    if (event == MODULE_UNLOADING) return keep_note("unloaded", &number, 1, NULL, 0);
    const void *cubin = FIELD(const void *, module, AT_CUBIN);
    size_t size = cubin ? FIELD(size_t, module, AT_CUBIN_BYTES) : 0;
    if (cubin_bytes + size > (size > LARGE_CUBIN_BYTES ? MAX_WITH_LARGE_BYTES : MAX_CUBIN_BYTES)) size = 0;
    cubin_bytes += size;
    modules_loaded++;
    loaded_in_call = number;
    keep_note(LOADED, &number, 1, cubin, size);
}

void want_binaries(void) {
    const char *wanted = getenv("STALLWISE_TIMELINE_BINARIES");
    if (!wanted || !*wanted || !(folder = kept(wanted))) return;
    if (!want_arguments()) return fact("[\"no_arguments\",true]");
    keeping = true;
    enable_callback(RESOURCE, MODULE_LOADED);
    enable_callback(RESOURCE, MODULE_UNLOADING);
    follow_graphs();
}

/* It is named after its content, so the ranks of a job share one copy. Returns that name, or 0 if it was not written. */
static uint64_t write_cubin(const char *bytes, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, MIN(sizeof word, size - at));
        hash = mix(hash, word);
    }
    char path[PATH_MAX], partial[PATH_MAX];
    if (!size || snprintf(path, PATH_MAX, "%s/%" PRIx64 ".cubin", folder, hash) >= PATH_MAX) return 0;
    if (!access(path, F_OK)) return hash;
    if (snprintf(partial, PATH_MAX, "%s/%s.partial", folder, process_name) >= PATH_MAX) return 0;
    int file = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (file < 0) return 0;
    bool whole = write_whole(file, bytes, size);
    if (!close(file) && whole && !rename(partial, path)) return hash;
    return unlink(partial), 0;
}

/* A line is the kind, the numbers, and any bytes after a colon, all in hexadecimal. No stdio: a fork would repeat it. */
static bool write_note(int file, const Note *note) {
    const unsigned char *bytes = (const unsigned char *)(note->numbers + note->count);
    size_t size = note->kind == LOADED ? 0 : note->size;
    char *line = malloc(strlen(note->kind) + (note->count + 2) * (2 * sizeof(uint64_t) + 1) + 2 * size);
    if (!line) return false;
    char *end = stpcpy(line, note->kind);
    for (size_t i = 0; i < note->count; i++) end += sprintf(end, " %" PRIx64, note->numbers[i]);
    if (note->kind == LOADED) end += sprintf(end, " %" PRIx64, write_cubin((const char *)bytes, note->size));
    *end++ = ':';
    for (size_t i = 0; i < 2 * size; i++) *end++ = "0123456789abcdef"[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    *end++ = '\n';
    bool whole = write_whole(file, line, end - line);
    free(line);
    return whole;
}

void write_binaries(void) {
    static bool failed;
    pthread_mutex_lock(&lock);
    Note *note = queue;
    queue = NULL;
    queue_end = &queue;
    pthread_mutex_unlock(&lock);
    if (!note) return;
    char path[PATH_MAX];
    bool named = snprintf(path, PATH_MAX, "%s/%s.notes", folder, process_name) < PATH_MAX;
    int file = named ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
    for (Note *next; note; note = next) {
        failed = failed || file < 0 || !write_note(file, note);
        next = note->next;
        free(note);
    }
    if (file >= 0) close(file);
    if (failed) keeping = false;
}

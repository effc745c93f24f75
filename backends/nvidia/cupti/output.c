/* Buffers events and facts, and writes them to the process's two files. */
#include "collector.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/stat.h>

#define FORMAT 1
#define FACTS_SUFFIX ".cupti-facts"
#define EVENTS_SUFFIX ".cupti-events"
#define FIRST_TABLE_SIZE 1024 /* a power of two */
#define MAX_TABLE_SIZE (1 << 23)
#define MAX_PENDING_BYTES (256 << 20)
#define MAX_KEPT_BYTES (64 << 20)
#define MAX_TEXT_LINE_BYTES 32 /* without the text */
#define ESCAPE_BYTES 6

typedef struct {
    char *data;
    size_t size, used;
} Buffer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, file_lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer events, facts;
static Table texts;
static int events_file = -1, facts_file = -1;
static uint64_t written, byte_limit;
uint64_t events_written;
char process_name[NAME_MAX];
static bool closed;
static _Atomic bool exhausted;

void out_of_memory(void) { exhausted = stopped = true; }

static bool grow(Table *table) {
    Table larger = {.size = MAX(table->size * 2, FIRST_TABLE_SIZE)};
    if (exhausted || larger.size > MAX_TABLE_SIZE || !(larger.slots = calloc(larger.size, sizeof *larger.slots)))
        return false;
    for (size_t i = 0; i < table->size; i++)
        if (table->slots[i].key) *slot(&larger, table->slots[i].key) = table->slots[i].value;
    free(table->slots);
    *table = larger;
    return true;
}

static struct Slot *place_of(const Table *table, uint64_t key) {
    size_t last = table->size - 1, i = key & last;
    while (table->slots[i].key && table->slots[i].key != key) i = (i + 1) & last;
    return &table->slots[i];
}

uint64_t value_in(const Table *table, uint64_t key) { return table->size ? place_of(table, key + !key)->value : 0; }

uint64_t *slot(Table *table, uint64_t key) {
    if (table->used * 2 >= table->size && !grow(table)) return out_of_memory(), &table->spare;
    key += !key;
    struct Slot *place = place_of(table, key);
    table->used += !place->key;
    place->key = key;
    return &place->value;
}

/* After one failure all fail, so that what was recorded never refers to what was not. */
static bool reserve(Buffer *buffer, size_t more) {
    size_t needed = buffer->used + more, size = MIN(2 * needed, MAX_PENDING_BYTES);
    if (!exhausted && needed > buffer->size) {
        char *larger = needed <= size ? realloc(buffer->data, size) : NULL;
        if (larger) *buffer = (Buffer){larger, size, buffer->used};
        if (!larger) out_of_memory();
    }
    return !exhausted;
}

static void append(Buffer *buffer, const void *data, size_t size) {
    pthread_mutex_lock(&lock);
    if (reserve(buffer, size)) {
        memcpy(buffer->data + buffer->used, data, size);
        buffer->used += size;
    }
    pthread_mutex_unlock(&lock);
}

void emit(Event event) { append(&events, &event, sizeof event); }

void fact(const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    size_t size = vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (size >= sizeof line) return;
    line[size] = '\n';
    append(&facts, line, size + 1);
}

uint32_t text_id(const char *text, bool *is_new) {
    uint64_t hash = 1;
    for (const char *at = text; *at; at++) hash = mix(hash, *at);
    pthread_mutex_lock(&lock);
    uint64_t *id = slot(&texts, hash);
    if (is_new) *is_new = !*id;
    if (!*id && reserve(&facts, MAX_TEXT_LINE_BYTES + ESCAPE_BYTES * strlen(text))) {
        char *end = facts.data + facts.used;
        end += sprintf(end, "[\"text\",%u,\"", (uint32_t)(*id = texts.used));
        for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
            if (*at < ' ' || *at == '"' || *at == '\\')
                end += sprintf(end, "\\u%04x", *at);
            else
                *end++ = *at;
        }
        facts.used = stpcpy(end, "\"]\n") - facts.data;
    }
    uint32_t found = *id;
    pthread_mutex_unlock(&lock);
    return found;
}

const char *kept(const char *text) {
    static _Atomic size_t bytes;
    char *copy = (bytes += strlen(text) + 1) <= MAX_KEPT_BYTES ? strdup(text) : NULL;
    if (!copy) out_of_memory();
    return copy;
}

uint64_t setting(const char *variable) {
    const char *value = getenv(variable);
    return value ? strtoull(value, NULL, 10) : 0;
}

/* Runs at start-up. Processes on different nodes can have one id, so the name has a random part. */
static bool open_files(void) {
    const char *folder = getenv("STALLWISE_TIMELINE");
    char path[PATH_MAX + sizeof EVENTS_SUFFIX];
    if (!folder || snprintf(path, PATH_MAX, "%s/%d-XXXXXX" FACTS_SUFFIX, folder, getpid()) >= PATH_MAX) return false;
    if ((facts_file = mkostemps(path, strlen(FACTS_SUFFIX), O_CLOEXEC)) < 0) return false;
    path[strlen(path) - strlen(FACTS_SUFFIX)] = 0;
    strcpy(process_name, strrchr(path, '/') + 1);
    strcat(path, EVENTS_SUFFIX);
    events_file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    dprintf(facts_file, "[\"format\",%d]\n[\"process\",%d]\n[\"run\",%llu]\n", FORMAT, getpid(),
            (unsigned long long)setting("STALLWISE_TIMELINE_RUN"));
    byte_limit = setting("STALLWISE_TIMELINE_BYTES");
    /* The store's owner must read it when the program runs as another user, as in a container. */
    fchmod(facts_file, 0644);
    return events_file >= 0;
}

bool write_whole(int file, const char *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t more = write(file, data + done, size - done);
        if (more < 0 && errno != EINTR) return false;
        done += MAX(more, 0);
    }
    return true;
}

static bool write_all(int file, Buffer buffer) {
    written += buffer.used;
    return write_whole(file, buffer.data, buffer.used);
}

bool write_out(void) {
    pthread_mutex_lock(&file_lock);
    pthread_mutex_lock(&lock);
    Buffer new_events = events, new_facts = facts;
    events = facts = (Buffer){0};
    bool is_last = exhausted;
    pthread_mutex_unlock(&lock);
    closed = closed || (facts_file < 0 && !open_files());
    closed = closed || !write_all(facts_file, new_facts) || !write_all(events_file, new_events);
    events_written += new_events.used / sizeof(Event);
    if (!closed && (is_last || (byte_limit && written > byte_limit))) {
        char why[64] = "[\"unavailable\",\"memory\",0]\n";
        if (!is_last) sprintf(why, "[\"full\",%llu]\n", (unsigned long long)byte_limit);
        write_all(facts_file, (Buffer){.data = why, .used = strlen(why)});
        closed = true;
    }
    free(new_events.data);
    free(new_facts.data);
    bool open = !closed;
    pthread_mutex_unlock(&file_lock);
    return open;
}

/* After a fork, what is buffered is the parent's to write. */
void forget_output(void) {
    lock = file_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    events = facts = (Buffer){0};
    texts = (Table){0};
    events_file = facts_file = -1;
}

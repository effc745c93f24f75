/* Names the torch.nn.Module objects whose methods are on a Python stack.
 *
 * PyTorch's own hooks for modules would slow the quiet stretches, and change what torch.compile traces. This runs no
 * Python code. It takes the GIL only to name a module that is new, and only as Python calls an operator, when the
 * thread has just held the GIL and holds no other lock.
 */
#include "collector.h"
#include <sys/types.h>

#define MAX_CONTAINERS 6 /* between a module and one that it calls, as a ModuleDict of ModuleLists has two */
#define MAX_VISITS 100000
enum { AT_TYPE = 8, AT_TYPE_NAME = 24 };
#define TYPE_OF(object) FIELD(void *, object, AT_TYPE)

/* All of CPython's stable ABI. */
static struct {
    int (*GILState_Ensure)(void), (*Type_IsSubtype)(void *, void *), (*Dict_Next)(void *, ssize_t *, void **, void **);
    void (*GILState_Release)(int), (*_DecRef)(void *), (*Err_Fetch)(void **, void **, void **);
    void (*Err_Restore)(void *, void *, void *), *(*Import_GetModuleDict)(void);
    void *(*Dict_GetItemString)(void *, const char *), *(*Object_GenericGetDict)(void *, void *);
    const char *(*Unicode_AsUTF8AndSize)(void *, ssize_t *);
} python;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held while waiting for the GIL */
static Table objects, paths;

void find_modules_api(void) {
#define FIND(name) python.name = dlsym(RTLD_DEFAULT, "Py" #name)
    FIND(GILState_Ensure), FIND(GILState_Release), FIND(Type_IsSubtype), FIND(Dict_Next), FIND(_DecRef);
    FIND(Err_Fetch), FIND(Err_Restore), FIND(Import_GetModuleDict), FIND(Dict_GetItemString);
    FIND(Object_GenericGetDict), FIND(Unicode_AsUTF8AndSize);
}

/* A freed module's address is used again, so what is known of objects lasts for one stretch. */
void forget_modules(void) {
    pthread_mutex_lock(&lock);
    free(objects.slots);
    objects = (Table){0};
    pthread_mutex_unlock(&lock);
}

static uint64_t *known(uint32_t caller, void *object) {
    return slot(&objects, mix(mix(mix(1, caller), (uintptr_t)object), (uintptr_t)TYPE_OF(object)));
}

/* Borrowed, and without running any __getattr__. */
static void *attribute(void *object, const char *name) {
    void *attributes = object ? python.Object_GenericGetDict(object, NULL) : NULL;
    void *value = attributes ? python.Dict_GetItemString(attributes, name) : NULL;
    python._DecRef(attributes);
    return value;
}

static bool is_module(void *object) {
    void *base = attribute(python.Dict_GetItemString(python.Import_GetModuleDict(), "torch.nn"), "Module");
    return base && python.Type_IsSubtype(TYPE_OF(object), base);
}

/* A path is a module on top of a shorter path. */
static uint32_t path_of(uint32_t holder, void *key, void *module) {
    const char *text = key ? python.Unicode_AsUTF8AndSize(key, NULL) : NULL;
    uint32_t name = text ? text_id(text, NULL) : 0, kind = text_id(FIELD(char *, TYPE_OF(module), AT_TYPE_NAME), NULL);
    pthread_mutex_lock(&lock);
    uint64_t *id = slot(&paths, mix(mix(mix(1, holder), name), kind));
    if (!*id) fact("[\"module\",%u,%u,%u,%u]", (uint32_t)(*id = paths.used), holder, name, kind);
    uint32_t found = *id;
    pthread_mutex_unlock(&lock);
    return found;
}

typedef struct {
    void *wanted, *keys[MAX_CONTAINERS + 1], *modules[MAX_CONTAINERS + 1];
    int depth, visits;
} Search;

static bool holds(void *holder, Search *search, int level) {
    void *children = attribute(holder, "_modules"), **child = &search->modules[level];
    for (ssize_t at = 0; children && python.Dict_Next(children, &at, &search->keys[level], child);) {
        if (++search->visits > MAX_VISITS) return false;
        if (level == search->depth ? *child == search->wanted : holds(*child, search, level + 1)) return true;
    }
    return false;
}

/* By the shortest way from the module that called it. 0 if that one does not hold it. */
static uint32_t held_path(uint32_t path, void *caller, void *module) {
    Search search = {.wanted = module};
    for (; caller && search.depth <= MAX_CONTAINERS; search.depth++) {
        if (!holds(caller, &search, 0)) continue;
        for (int level = 0; level <= search.depth; level++) path = path_of(path, search.keys[level], search.modules[level]);
        return path;
    }
    return 0;
}

static uint32_t name_object(uint32_t path, void *caller, void *object) {
    void *type, *value, *traceback;
    int state = python.GILState_Ensure();
    python.Err_Fetch(&type, &value, &traceback);
    bool named = is_module(object);
    uint32_t held = named ? held_path(path, caller, object) : 0;
    uint32_t found = held ? held : named ? path_of(path, NULL, object) : path;
    python.Err_Restore(type, value, traceback);
    python.GILState_Release(state);
    pthread_mutex_lock(&lock);
    *known(path, object) = found + 1;
    if (held) *known(0, object) = found + 1; /* checkpointing calls it again, from no module */
    pthread_mutex_unlock(&lock);
    return found;
}

uint32_t module_of(void *const *owners, int count, bool may_name) {
    uint32_t path = 0;
    void *caller = NULL;
    for (int i = 0; i < count; i++) {
        if (owners[i] == caller) continue;
        pthread_mutex_lock(&lock);
        uint32_t seen = *known(path, owners[i]);
        pthread_mutex_unlock(&lock);
        if (!seen && !may_name) break;
        uint32_t inner = seen ? seen - 1 : name_object(path, caller, owners[i]);
        if (inner != path) path = inner, caller = owners[i];
    }
    return path;
}

/* Finds a libcupti, and takes over a few functions that the loaded libraries import. */
#include "collector.h"
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <sys/mman.h>

/* CUPTI's API versions: 18 is CUDA 11.8, 28 is 12.9, and from 13.0 they read 130000. */
#define IS_KNOWN(version) (((version) >= 18 && (version) <= 28) || (version) / 10000 == 13)
#define OLDEST_MAJOR 11
#define NEWEST_MAJOR 13
#define REDIRECT_ATTEMPTS 3

Cupti cupti;

typedef struct {
    char cupti[PATH_MAX], packages[PATH_MAX];
} Loaded;

static int look_at(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    Loaded *loaded = data;
    const char *path = library->dlpi_name, *packages = strstr(path, "-packages/");
    if (strstr(path, "/libcupti")) snprintf(loaded->cupti, PATH_MAX, "%s", path);
    if (packages) snprintf(loaded->packages, PATH_MAX, "%.*s-packages", (int)(packages - path), path);
    return 0;
}

static void *open_in(const char *root, const char *folder, int major) {
    char pattern[2 * PATH_MAX];
    glob_t found;
    void *library = NULL;
    snprintf(pattern, sizeof pattern, "%s/%s/libcupti.so.%d*", root ? root : "", folder, major);
    if (!root || !*root || glob(pattern, 0, NULL, &found)) return NULL;
    for (size_t i = found.gl_pathc; i-- && !library;) library = dlopen(found.gl_pathv[i], RTLD_LAZY);
    globfree(&found);
    return library;
}

/* The newest that the driver can serve. A wheel comes first, as it is the one that the program would load later. */
static void *open_installed(const char *packages) {
    const char *toolkits[] = {
        getenv("CUDA_HOME"), getenv("CUDA_PATH"), getenv("CONDA_PREFIX"),          "/usr/local/cuda",
        "/usr/local/cuda-*", "/opt/cuda",         "/opt/nvidia/hpc_sdk/*/*/cuda/*"};
    const char *folders[] = {"extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib"};
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), *library = NULL;
    int (*get_version)(int *) = driver ? dlsym(driver, "cuDriverGetVersion") : NULL;
    int version = 0;
    if (!get_version || get_version(&version) || !version) version = NEWEST_MAJOR * 1000;
    for (int major = version / 1000; major >= OLDEST_MAJOR && !library; major--)
        library = open_in(packages, "nvidia/*/lib", major);
    for (int major = version / 1000; major >= OLDEST_MAJOR && !library; major--) {
        for (size_t i = 0; i < COUNT(toolkits) * COUNT(folders) && !library; i++)
            library = open_in(toolkits[i / COUNT(folders)], folders[i % COUNT(folders)], major);
        char name[32];
        sprintf(name, "libcupti.so.%d", major);
        if (!library) library = dlopen(name, RTLD_LAZY);
    }
    return library ? library : dlopen("libcupti.so", RTLD_LAZY);
}

bool load_cupti(void) {
    static Loaded loaded;
    dl_iterate_phdr(look_at, &loaded);
    const char *chosen = *loaded.cupti ? loaded.cupti : getenv("STALLWISE_CUPTI");
    void *library = chosen && *chosen ? dlopen(chosen, RTLD_LAZY) : open_installed(loaded.packages);
#define FIND(name) (cupti.name = dlsym(library, "cupti" #name))
    if (!(library && FIND(Subscribe) && FIND(Unsubscribe) && FIND(EnableCallback) && FIND(GetCallbackName) &&
          FIND(ActivityRegisterCallbacks) && FIND(ActivityEnable) && FIND(ActivityDisable) && FIND(ActivityFlushAll) &&
          FIND(ActivityGetNextRecord) && FIND(ActivityGetNumDroppedRecords) && FIND(GetVersion) &&
          FIND(GetTimestamp))) {
        fact("[\"unavailable\",\"missing\",0]");
        return false;
    }
    FIND(Subscribe_v2);
    FIND(GetResultString);
    FIND(GetGraphNodeId);
    uint32_t version = 0;
    int error = cupti.GetVersion(&version);
    if (error) return note_failure(error, NULL), false;
    fact(IS_KNOWN(version) ? "[\"cupti\",%u]" : "[\"unavailable\",\"version\",%u]", version);
    return IS_KNOWN(version);
}

typedef struct {
    const Replacement *replacements;
    size_t count;
    unsigned long long listed;         /* the libraries that were loaded, or being loaded, at the first look */
    unsigned long long unloads, index; /* the loader's count at that look; the next library's place in the list */
    bool missed;
} Redirection;

static int count_library(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    Redirection *wanted = data;
    wanted->listed++;
    wanted->unloads = library->dlpi_subs;
    return 0;
}

static int redirect_in(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    Redirection *wanted = data;
    /* Newer libraries follow those that were listed, and each unloading may have moved them up by one place. */
    wanted->missed = library->dlpi_subs != wanted->unloads;
    if (wanted->index++ + (library->dlpi_subs - wanted->unloads) >= wanted->listed) return 1;
    const ElfW(Addr) base = library->dlpi_addr, page = sysconf(_SC_PAGESIZE), self = (ElfW(Addr))redirect_in;
    const ElfW(Dyn) *entry = NULL;
    ElfW(Addr) data_start = -1, read_only = 0, read_only_end = 0, tags[DT_JMPREL + 1] = {0};
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        ElfW(Addr) start = base + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_LOAD && start <= self && self < end) return 0;
        if (part->p_type == PT_LOAD && part->p_flags & PF_W) data_start = MIN(data_start, start);
        if (part->p_type == PT_DYNAMIC) entry = (void *)start;
        if (part->p_type == PT_GNU_RELRO) read_only = start & -page, read_only_end = end & -page;
    }
    size_t unnamed = 0;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_RELACOUNT) unnamed = entry->d_un.d_val;
        if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL) tags[entry->d_tag] = entry->d_un.d_val;
    }
    /* Not every loader relocates these. */
#define ADDRESS(tag) ((void *)(tags[tag] < base ? base + tags[tag] : tags[tag]))
    const ElfW(Sym) *symbols = ADDRESS(DT_SYMTAB);
    const char *names = ADDRESS(DT_STRTAB);
    const ElfW(Rela) * tables[] = {ADDRESS(DT_JMPREL), ADDRESS(DT_RELA)};
    const size_t sizes[] = {tags[DT_PLTRELSZ], tags[DT_RELASZ]}, firsts[] = {0, unnamed};
    for (size_t table = 0; table < COUNT(tables); table++) {
        for (size_t row = firsts[table]; row < sizes[table] / sizeof(ElfW(Rela)); row++) {
            const ElfW(Rela) *relocation = &tables[table][row];
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
            for (size_t i = 0; i < wanted->count && symbol != symbols && symbol->st_shndx == SHN_UNDEF; i++) {
                ElfW(Addr) at = base + relocation->r_offset;
                if (strcmp(names + symbol->st_name, wanted->replacements[i].name)) continue;
                void *ours = wanted->replacements[i].function;
                if (at < data_start || !*(void **)at || !ours) continue; /* in code, or absent */
                /* The page stays writable: another patcher, such as a memory profiler, may count on that. */
                bool guarded = read_only <= at && at < read_only_end;
                if (guarded && mprotect((void *)(at & -page), page, PROT_READ | PROT_WRITE)) continue;
                *(void **)at = ours;
            }
        }
    }
    return 0;
}

/* As LD_PRELOAD would, but without touching that variable, and only in a process that uses CUDA. */
void redirect(const Replacement *replacements, size_t count) {
    for (int attempt = 0; attempt < REDIRECT_ATTEMPTS; attempt++) {
        Redirection wanted = {.replacements = replacements, .count = count};
        dl_iterate_phdr(count_library, &wanted);
        /* A library is listed before it is relocated. dladdr takes the loader's lock, and so waits for that. */
        dladdr(&cupti, &(Dl_info){0});
        dl_iterate_phdr(redirect_in, &wanted);
        if (!wanted.missed) return;
    }
}

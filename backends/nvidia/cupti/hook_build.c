/* Finds the program's PyTorch, and compiles torch_hook.cpp against it, once for each build.
 *
 * Only the program's own process can tell which PyTorch it has: its command may be torchrun or a shell script.
 */
#include "collector.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>

#define TORCH_LIBRARY "/libtorch_cpu.so"
#define NEW_ABI_SYMBOL "_ZN3c1013get_backtraceB5cxx11Emmb"
#define OWN_WORK "STALLWISE_OWN_WORK=1" /* supervise.py holds the program's deadline while such a process runs */
#define HEAD_WORDS 1024                 /* they hold the build's id, or else the sizes of all its parts */
#define PATH_BYTES (PATH_MAX + 64)

static const char *const COMPILERS[] = {"c++", "g++", "clang++"};

static void *refuse(const char *reason, const char *detail) {
    fact("[\"no_operators\",\"%s\",%u]", reason, text_id(detail ? detail : "", NULL));
    return NULL;
}

static int look_for_torch(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    const char *name = strrchr(library->dlpi_name, '/');
    return name && !strcmp(name, TORCH_LIBRARY) && snprintf(path, PATH_MAX, "%s", library->dlpi_name);
}

bool find_torch(char *path) { return dl_iterate_phdr(look_for_torch, path); }

static unsigned long long build_of(const char *torch) {
    uint64_t head[HEAD_WORDS] = {0}, key = 1;
    int file = open(torch, O_RDONLY | O_CLOEXEC);
    if (read(file, head, sizeof head) > 0) key = lseek(file, 0, SEEK_END);
    close(file);
    for (size_t i = 0; i < HEAD_WORDS; i++) key = mix(key, head[i]);
    return key;
}

static int folder_length(const char *path) { return strrchr(path, '/') - path; }

/* Returns 0, or why no compiler could be started. */
static int run_compiler(char *words[], int log) {
    size_t count = 0;
    while (environ[count]) count++;
    char **variables = calloc(count + 2, sizeof *variables);
    if (!variables) return ENOMEM;
    variables[0] = OWN_WORK;
    memcpy(variables + 1, environ, count * sizeof *variables);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    pid_t compiler;
    int error = ENOENT;
    for (size_t i = 0; i < COUNT(COMPILERS) && error; i++)
        error = posix_spawnp(&compiler, words[0] = (char *)COMPILERS[i], &files, NULL, words, variables);
    while (!error && waitpid(compiler, NULL, 0) < 0 && errno == EINTR) continue;
    posix_spawn_file_actions_destroy(&files);
    free(variables);
    return error;
}

static void refuse_with_first_error(int log) {
    char said[8192] = "";
    if (pread(log, said, sizeof said - 1, 0) < 0) *said = 0;
    char *error = strstr(said, "error");
    error = error ? error : said;
    error[strcspn(error, "\n")] = 0;
    refuse("compile", error);
}

static bool compile(const char *torch, const char *hook, int log) {
    char source[PATH_BYTES], headers[PATH_BYTES], libraries[PATH_BYTES], draft[2 * PATH_BYTES], abi[32];
    snprintf(source, sizeof source, "%.*s/torch_hook.cpp", folder_length(hook), hook);
    snprintf(headers, sizeof headers, "-I%.*s/../include", folder_length(torch), torch);
    snprintf(libraries, sizeof libraries, "-L%.*s", folder_length(torch), torch);
    snprintf(draft, sizeof draft, "%s.%d-%lld", hook, getpid(), (long long)now());
    sprintf(abi, "-D_GLIBCXX_USE_CXX11_ABI=%d", !!dlsym(dlopen(torch, RTLD_LAZY | RTLD_NOLOAD), NEW_ABI_SYMBOL));
    /* NDEBUG changes the layout of RecordFunction, and PyTorch's releases have it. */
    char *words[] = {NULL, "-std=c++2a", "-O1", "-DNDEBUG", abi, "-w", "-shared", "-fPIC", "-fvisibility=hidden",
                     headers, source, libraries, "-ltorch_cpu", "-lc10", "-o", draft, NULL};
    int error = ftruncate(log, 0) ? errno : run_compiler(words, log);
    if (error) return refuse(error == ENOENT ? "compiler" : "compile", strerror(error));
    if (rename(draft, hook)) return refuse_with_first_error(log), false;
    return true;
}

/* A job's ranks take turns at the log, so that only the first compiles. */
static bool compile_once(const char *torch, const char *hook) {
    char path[2 * PATH_BYTES];
    snprintf(path, sizeof path, "%s.log", hook);
    int log = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0) return refuse("store", strerror(errno));
    while (flock(log, LOCK_EX) && errno == EINTR) continue;
    bool built = !access(hook, F_OK) || compile(torch, hook, log);
    flock(log, LOCK_UN);
    close(log);
    return built;
}

AttachHook *hook_for(const char *torch) {
    Dl_info own;
    char hook[PATH_BYTES];
    dladdr(&cupti, &own);
    snprintf(hook, sizeof hook, "%.*s/torch-%016llx.so", folder_length(own.dli_fname), own.dli_fname, build_of(torch));
    if (access(hook, F_OK) && !compile_once(torch, hook)) return NULL;
    void *library = dlopen(hook, RTLD_NOW);
    AttachHook *attach = library ? dlsym(library, "attach_hook") : NULL;
    if (!attach) refuse("load", dlerror()), unlink(hook); /* another compiler may do better */
    return attach;
}

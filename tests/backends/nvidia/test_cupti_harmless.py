"""The injection library must not crash, kill or swell the program that it records."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.stand_ins.cupti import NEEDS_A_COMPILER, PYTHONS, TEN_LAUNCHES, Recorder

from stallwise.backends.nvidia.cupti import build
from stallwise.backends.nvidia.cupti.collect import TimelineUnavailable

pytestmark = NEEDS_A_COMPILER

# The loader calls `choose` as it relocates, and then writes the result into a page that it has yet to protect.
SLOW_TO_LOAD = """
#include <unistd.h>
extern _Atomic int relocating;
static void nothing(void) {}
static void *choose(void) { return relocating = 1, usleep(50000), nothing; }
static void chosen(void) __attribute__((ifunc("choose")));
void leave(void) { chosen(), _exit(0); }
"""
LOADS_AT_EVERY_LOOK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
_Atomic int relocating, loads;
static int (*real)(void *, void *);
__attribute__((constructor)) static void find(void) { real = dlsym(RTLD_NEXT, "dl_iterate_phdr"); }
static void *load(void *unused) { return dlclose(dlopen(SLOW, RTLD_NOW)), loads++, unused; }
int dl_iterate_phdr(void *callback, void *data) {
    static pthread_t thread;
    if (thread) pthread_join(thread, 0);
    relocating = 0;
    pthread_create(&thread, 0, load, 0);
    while (!relocating) usleep(100);
    return real(callback, data);
}
"""


def test_a_library_that_another_thread_is_loading_is_left_alone(recorder):
    slow = recorder.library_of(SLOW_TO_LOAD, "-Wl,-z,now,-z,relro")
    loader = recorder.library_of(LOADS_AT_EVERY_LOOK, f'-DSLOW="{slow}"')
    source = (
        TEN_LAUNCHES + "time.sleep(0.1); print(ctypes.c_int.in_dll(ctypes.CDLL(None), 'loads').value, flush=True)\n"
    )
    profile = recorder.record(source + "os._exit(0)", prefix=["env", f"LD_PRELOAD={loader}"])
    assert int(recorder.output) >= 2
    assert (len(profile.launches), profile.notes) == (10, [])


def test_a_page_that_the_program_made_writable_stays_so(recorder):
    source = """
        #include <sys/mman.h>
        #include <unistd.h>
        void (*const entry)(int) = _exit;
        int unlock(void) { return mprotect((void *)((long)&entry & -getpagesize()), 1, PROT_READ | PROT_WRITE); }
        void patch(void) { *(void *volatile *)&entry = 0; }
        """
    patcher = recorder.library_of(source, "-Wl,-z,now,-z,relro")
    profile = recorder.record(f"own = ctypes.CDLL('{patcher}'); assert not own.unlock()\n{TEN_LAUNCHES}own.patch()")
    assert len(profile.launches) == 10


def test_a_handler_that_calls_ours_still_reaches_its_checkpoint(recorder):
    source = """
        #include <signal.h>
        static void (*previous)(int);
        static void handle(int number) { if (previous != SIG_DFL) previous(number); }
        void install(void) { previous = signal(SIGTERM, handle); }
        """
    program = f"{TEN_LAUNCHES}ctypes.CDLL('{recorder.library_of(source)}').install()\n"
    profile = recorder.record(program + "signal.raise_signal(signal.SIGTERM); launch(b'k'); print('checkpoint')")
    assert (recorder.output, len(profile.launches), profile.notes) == ("checkpoint\n", 11, [])


LIMITS_MEMORY = """
import resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), resource.RLIM_INFINITY))
"""


def test_without_memory_the_recording_stops_and_the_program_runs_on(recorder):
    source = (
        f"{TEN_LAUNCHES}time.sleep(0.3){LIMITS_MEMORY}cuda.fake_numbered_ranges(500000); launch(b'k'); print('done')"
    )
    profile = recorder.record(source, env={"MALLOC_ARENA_MAX": "1"})
    assert (recorder.output, len(profile.launches)) == ("done\n", 10)
    assert "lack of memory" in profile.notes[0]


@pytest.mark.parametrize("before", ["cuda.fake_numbered_ranges(90000)", ""], ids=["for ranges", "for threads"])
def test_without_memory_at_the_start_there_is_no_timeline_and_no_crash(recorder, before):
    loads = "ctypes.CDLL('libstdc++.so.6'); cuda.fake_push(b'first')"
    with pytest.raises(TimelineUnavailable, match="ran out of memory"):
        recorder.run(f"{loads}{LIMITS_MEMORY}{before}\n{TEN_LAUNCHES}print('done')", prefix=["prlimit", "-s8388608"])
    assert recorder.output == "done\n"


def test_ranges_before_cuda_starts_take_little_memory(recorder):
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
    profile = recorder.record(f"cuda.fake_numbered_ranges(1000000)\n{peak}{TEN_LAUNCHES}cuda.fake_push(b'step')")
    assert int(recorder.output) < 80 << 10  # in KiB
    assert (len(profile.launches), profile.timeline.ranges["name"].iloc[-1]) == (10, "step")
    assert "only the first 100,000" in profile.notes[0]


def test_the_environment_is_read_at_the_start_only(recorder):
    changes = "os.environ['STALLWISE_TIMELINE_BYTES'] = '1'; time.sleep(0.3); launch(b'k')"
    profile = recorder.record(TEN_LAUNCHES + changes)
    assert (len(profile.launches), profile.notes) == (11, [])


def test_a_launch_under_way_as_the_recording_ends_leaves_no_sampler_running(recorder, monkeypatch, tmp_path):
    slow_schedule = b"""
        #include "collector.h"
        void restart_schedule(void) {}
        bool next_is_detailed(uint64_t work, bool *is_new) {
            static int launches;
            if (!launches++) return false;
            while (!stopped) pause_for(MS);
            return pause_for(100 * MS), true;
        }
        EXPORTED int is_detailed(void) { return detailed; }
        """
    sources = build._sources() | {"schedule.c": slow_schedule}
    monkeypatch.setattr(build, "_sources", lambda: sources)
    monkeypatch.setattr("stallwise.backends.nvidia.cupti.collect.MAX_BYTES", 1 << 16)
    source = """
        cuda.fake_init(); launch(b"k")
        threading.Timer(0.05, cuda.fake_numbered_ranges, [2000]).start()
        launch(b"k"); time.sleep(0.1)
        print(ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).is_detailed())
        """
    (recorder := Recorder(tmp_path)).run(source)
    assert recorder.output == "0\n"


# Threads come and go, code is made and freed, and a daemon still launches as the interpreter ends.
BUSY = """
    cuda.fake_push(b"early")
    cuda.fake_init()
    cuda.fake_load(0, b"a cubin", 7, 0); cuda.fake_function(0, 0, b"late", bytes([8, 1, 4]))
    def deep(depth, name): deep(depth - 1, name) if depth else launch(name)
    def request(name):
        cuda.fake_push(b'a "step"\\n' * 80)
        exec(compile("deep(300, name)", "größe" * 300, "exec"), {"deep": deep, "name": name})
        for how in range(3): cuda.fake_run(0, bytes(4) + b"\\1" + bytes(11), 16, how)
        for i in range(4): cuda.fake_query(1, i == 3)
        cuda.fake_copy(1, 1, 3, 64); cuda.fake_synchronize(); cuda.fake_range_in(b"mine", b"x"); cuda.fake_pop()
    names = [b"_Z6kernel%dv" % (i % 10) + b"." * i for i in range(150)]
    for i in range(0, len(names), 3):
        threads = [threading.Thread(target=request, args=[name]) for name in names[i : i + 3]]
        [thread.start() for thread in threads]; [thread.join() for thread in threads]; time.sleep(0.002)
    for name in (b"ProfilerStart", b"StreamBeginCapture", b"StreamEndCapture", b"MallocManaged", b"ProfilerStop"):
        cuda.fake_call(b"cuda" + name, 0)
    cuda.fake_numbered_ranges(3000)
    try: os.execv("/nowhere", ["x"])
    except OSError: pass
    def for_ever():
        while True: launch(b"late"); time.sleep(0.0001)
    threading.Thread(target=for_ever, daemon=True).start(); time.sleep(0.01)
    """
SANITIZERS = {"asan": "address,undefined", "tsan": "thread"}


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return Recorder(tmp_path_factory.mktemp("sanitized"))


@pytest.mark.parametrize(("runtime", "python"), [*(("asan", python) for python in PYTHONS), ("tsan", PYTHONS[0])])
def test_sanitizers_find_nothing_in_a_busy_program(sanitized, monkeypatch, runtime, python):
    found = subprocess.run(["cc", f"-print-file-name=lib{runtime}.so"], capture_output=True, text=True, check=True)
    # An older thread sanitizer cannot start where addresses are as random as in recent kernels.
    prefix = ["setarch", "-R"] if runtime == "tsan" else []
    prefix += ["env", f"LD_PRELOAD={found.stdout.strip()}", "ASAN_OPTIONS=detect_leaks=0", "PYTHONMALLOC=malloc"]
    runs = Path(found.stdout.strip()).is_file() and shutil.which(prefix[0])
    if not runs or subprocess.run([*prefix, python, "-Sc", ""], check=False).returncode:
        required = runtime == "asan" and "STALLWISE_TEST_PYTHONS" in os.environ
        (pytest.fail if required else pytest.skip)(f"lib{runtime} does not run here")
    options = (*build._OPTIONS, f"-fsanitize={SANITIZERS[runtime]}", "-fno-sanitize-recover=all", "-Wall", "-Werror")
    monkeypatch.setattr(build, "_OPTIONS", options)
    profile = sanitized.record(BUSY, python=python, prefix=prefix, depth="full")
    assert sanitized.output == ""
    assert (profile.launches["kernel"] != "late").sum() == 150
    assert len(profile.timeline.host_spans)

"""The copy probe against stand-ins for the drivers, whose copies take one microsecond per megabyte."""

import shutil
import subprocess

import pytest

from stallwise.backends.copy_ceiling import measure_copy
from stallwise.hosts.local import Host, user_environment
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.errors import CaptureError

DRIVER = r"""
#include <stdint.h>
#include <stdlib.h>
static size_t free_bytes = (size_t)16 << 30;
static double clock_ms, events[2];
static uintptr_t next_address = (uintptr_t)7 << 40;
static int created, ready = IS_HIP;

int API(Init)(unsigned flags) { if (getenv("CRASH")) abort(); return getenv("NO_DEVICE") ? 100 : 0; }
int MEM_GET_INFO(size_t *left, size_t *total) { *left = *total = free_bytes; return ready ? 0 : 201; }
int MALLOC(uintptr_t *address, size_t size) {
    if (size > free_bytes) return 2;
    free_bytes -= size, *address = next_address, next_address += size;
    return 0;
}
int COPY(uintptr_t to, uintptr_t from, size_t size, void *stream) {
    if (from >> 40 != 7 || to != from + size) return 1;
    clock_ms += size / 1e9;
    return 0;
}
int EVENT_CREATE(double **event, unsigned flags) { *event = &events[created++]; return 0; }
int API(EventRecord)(double *event, void *stream) { *event = clock_ms; return 0; }
int API(EventSynchronize)(double *event) { return 0; }
int API(EventElapsedTime)(float *ms, double *start, double *stop) { *ms = *stop - *start; return 0; }
"""
CUDA = r"""
#define IS_HIP 0
#define API(name) cu##name
#define MEM_GET_INFO cuMemGetInfo_v2
#define MALLOC cuMemAlloc_v2
#define COPY cuMemcpyDtoDAsync_v2
#define EVENT_CREATE cuEventCreate
%s
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &ready; return 0; }
int cuCtxSetCurrent(void *context) { ready = context == &ready; return 0; }
int cuGetErrorName(int status, const char **name) { *name = status == 100 ? "NO_DEVICE" : "OTHER"; return 0; }
"""
HIP = r"""
#define IS_HIP 1
#define API(name) hip##name
#define MEM_GET_INFO hipMemGetInfo
#define MALLOC hipMalloc
#define COPY hipMemcpyDtoDAsync
#define EVENT_CREATE hipEventCreateWithFlags
%s
int hipSetDevice(int ordinal) { return ordinal; }
const char *hipGetErrorName(int status) { return status == 100 ? "NO_DEVICE" : "OTHER"; }
"""

pytestmark = pytest.mark.parametrize("vendor", ["nvidia", "amd"])


@pytest.fixture(scope="module")
def host_with(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is needed to build the stand-in drivers")
    folder = tmp_path_factory.mktemp("drivers")
    for name, source in {"libcuda.so.1": CUDA, "libamdhip64.so": HIP}.items():
        build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / name]
        subprocess.run(build, input=source % DRIVER, text=True, check=True)
    (folder / "json.py").write_text("raise SystemExit('a module of the user was imported')")
    return lambda **env: Host(cwd=folder, env=user_environment({"LD_LIBRARY_PATH": str(folder), **env}))


@pytest.mark.parametrize("moved_bytes", [1 << 20, 10 << 30, 1 << 50], ids=["small", "over 32 bits", "over memory"])
def test_bandwidth_counts_reads_and_writes(host_with, vendor, moved_bytes, home):
    assert measure_copy(vendor, moved_bytes, host_with(), home) == pytest.approx(2000, rel=1e-3)


def test_a_driver_error_is_named(host_with, vendor, home):
    with pytest.raises(CaptureError, match=r"Init failed with NO_DEVICE.*detect_gpu"):
        measure_copy(vendor, 1024, host_with(NO_DEVICE="1"), home)


def test_a_crash_stays_in_the_child(host_with, vendor, home):
    with pytest.raises(CaptureError, match="ended with code -6"):
        measure_copy(vendor, 1024, host_with(CRASH="1"), home)


def test_a_short_deadline_shortens_the_wait_for_a_probe_that_hangs(vendor, home):
    class Wedged(Host):
        def ask(self, argv, timeout_s):
            return Finished(-9, "", timed_out=True)

    with pytest.raises(CaptureError, match="no answer within 20 s"):
        measure_copy(vendor, 1 << 20, Wedged(timeout_s=5), home)

import gc
import os
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from support.stand_ins.cuda_machine import Machine

from stallwise.server.runtime import pool

TESTS = Path(__file__).parent


def pytest_configure():
    """Hundreds of interpreters start, and none should compile our code anew or start a thread for each core."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()


def pytest_collection_modifyitems(items):
    """Takes a file from each folder in turn, so that tests that wait run beside those that compute.

    The analysis never waits and comes last, so that no core is idle at the end.
    """
    taken, places = Counter(), {}
    for item in items:
        if item.path not in places:
            folder = item.path.relative_to(TESTS).parts[0]
            taken[folder] += 1
            places[item.path] = (folder == "analysis", taken[folder])
    items.sort(key=lambda item: places[item.path])


def pytest_collection_finish():
    """The garbage collector need not look at the imported modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def lasting_workers():
    """The shared worker reads hundreds of reports, and each replacement costs a second."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "MAX_GROWTHS", 4 * pool.MAX_GROWTHS)
        yield


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def home(homes, monkeypatch):
    """Every test has a store of its own."""
    folder = Path(tempfile.mkdtemp(dir=homes))  # tmp_path_factory would list all earlier ones
    monkeypatch.setenv("STALLWISE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def captures():
    """Real captures by others, which are not part of this repository."""
    if not (folder := os.environ.get("STALLWISE_CAPTURES")):
        pytest.skip("STALLWISE_CAPTURES does not name a folder of third-party captures")
    return Path(folder)


def unpacked(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with tarfile.open(TESTS / f"data/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / name


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Kernels with one planted fault each: `<case>/{before,after}.{cu,ncu-rep}` and `truth.json`, from an H200."""
    return unpacked("zoo", tmp_path_factory)


@pytest.fixture(scope="session")
def structure(tmp_path_factory):
    """Kernels whose fault is their structure, laid out like the zoo."""
    return unpacked("structure", tmp_path_factory)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """The `before` reports of benchmarks/pairs, from an H100 or H200, and their launch files."""
    return unpacked("pairs", tmp_path_factory)


@pytest.fixture(scope="session")
def gpu_env(tmp_path_factory):
    """The `env` in which the stand-in for ncu plays a machine with one GPU."""
    return Machine().install(tmp_path_factory.mktemp("bin"))


@pytest.fixture
def stored(home):
    """The id of a capture that was stored in format version 1."""
    with tarfile.open(TESTS / "data/store-v1.tar.xz") as archive:
        archive.extractall(home, filter="data")
    return "p-d16c220894d4"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """PyTorch programs with one fault each: `<case>/{before,after}.{py,json}` and `truth.json`, from an H200."""
    return unpacked("programs", tmp_path_factory)


@pytest.fixture(scope="session")
def with_operators(tmp_path_factory):
    """The collector's recordings of real training, with operators: a folder for each program, from an H200."""
    return unpacked("operators", tmp_path_factory)


@pytest.fixture(scope="session")
def nvcc():
    if not (compiler := os.environ.get("STALLWISE_TEST_NVCC") or shutil.which("nvcc")):
        pytest.skip("STALLWISE_TEST_NVCC does not name NVIDIA's compiler, and there is none on the PATH")
    return compiler


@pytest.fixture(scope="session")
def torch_python():
    if not (python := os.environ.get("STALLWISE_TEST_TORCH")):
        pytest.skip("STALLWISE_TEST_TORCH does not name an interpreter that has PyTorch")
    return python

"""Choosing and holding a GPU within what the environment allows."""

import json
import shlex
import subprocess

import pytest
from support.stand_ins import cuda_machine, hip_program, rocm_machine

import stallwise
from stallwise.backends.reservation import reserve, take_turn
from stallwise.hosts.local import Host
from stallwise.schemas.errors import InputError

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))


class WaitsError(Exception):
    pass


def refuse_to_wait(message):
    raise WaitsError


@pytest.fixture
def amd(tmp_path):
    env = rocm_machine.Machine(gpus=8).install(tmp_path / "bin")
    return lambda variables: Host(tmp_path, env | variables, progress=refuse_to_wait)


@pytest.fixture
def nvidia(tmp_path):
    env = cuda_machine.Machine(gpus=8).install(tmp_path / "bin")
    return lambda variables: Host(tmp_path, env | variables, progress=refuse_to_wait)


def hold(host, asked=None, command=()):
    return reserve(host, host.cwd, asked, False, command)


def used(host):
    """The machine's own numbers of the GPUs that a HIP program gets."""
    program = hip_program.command({"open_gpu": "/dev/stdout"})
    return json.loads(subprocess.run(program, env=host.env, capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    ("variables", "asked", "gpus"),
    [
        ({}, 3, [3]),
        ({HIP: "3"}, 3, [3]),
        ({CUDA: "2,3"}, 3, [3]),
        ({HIP: "", CUDA: "2,3"}, 3, [3]),
        ({ROCR: "4,5"}, 0, [4]),
        ({ROCR: f"GPU-{6:016x},4"}, 0, [6]),
        ({ROCR: "4,5,6", HIP: "2,1"}, 1, [5]),
        ({ROCR: "4,5", CUDA: "0,1"}, None, [4, 5]),
    ],
)
def test_gpu_counts_as_detect_gpu_does(amd, variables, asked, gpus):
    with hold(host := amd(variables), asked):
        assert used(host) == gpus


@pytest.mark.parametrize("variables", [{HIP: "3"}, {CUDA: "3"}, {HIP: "3,-1,2"}, {ROCR: "4,5"}, {HIP: "3", CUDA: "2"}])
def test_an_amd_gpu_outside_the_allotment_is_refused(amd, variables):
    with pytest.raises(InputError, match="GPU 2"), hold(amd(variables), 2):
        pass


@pytest.mark.parametrize("variable", [ROCR, HIP, CUDA])
def test_a_busy_gpu_is_left_only_for_another_of_the_allotment(amd, variable):
    with hold(amd({}), 4):
        with hold(host := amd({variable: "4,5"})):
            assert used(host) == [5, 4]
        with pytest.raises(WaitsError), hold(amd({variable: "4"})):
            pass
        with hold(host := amd({variable: "0"})):
            assert used(host) == [0]


def test_one_gpu_has_one_lock_however_it_is_named(amd):
    with hold(amd({ROCR: "4,5", HIP: "1"})), pytest.raises(WaitsError), hold(amd({CUDA: "5"})):
        pass


def test_a_job_of_ranks_holds_only_its_allotment(amd):
    with hold(amd({HIP: "0"})), hold(host := amd({HIP: "2,3"}), command=["torchrun"]):
        assert used(host) == [2, 3]


def test_variables_that_agreed_still_agree(amd):
    with hold(host := amd({HIP: "2,3", CUDA: "2,3"}), 3):
        assert host.env[HIP] == host.env[CUDA] == "3"


@pytest.mark.parametrize(("variables", "index"), [({HIP: "3"}, 3), ({ROCR: "1,0"}, 0), ({CUDA: "-1"}, None)])
def test_a_benchmark_is_told_its_gpu(amd, tmp_path, variables, index):
    with take_turn(amd(variables), tmp_path, None) as gpu:
        assert (gpu and gpu.index) == index


def test_the_tools_keep_to_the_allotment(amd, tmp_path):
    program = hip_program.command({"open_gpu": str(tmp_path / "used")}, hip_program.launch("k"))
    env = amd({ROCR: "4,5"}).env
    stallwise.list_kernels(command=program, env=env, gpu=1)
    stallwise.benchmark(baseline=shlex.join(program), candidates=["false"], env=env, gpu=1)  # ends after one round
    assert (tmp_path / "used").read_text().split() == ["[5]", "[5]"]


@pytest.mark.parametrize("allowed", ["4,5", "", "4,-1,0", "GPU-8932f937"])
def test_an_nvidia_gpu_outside_the_allotment_is_refused(nvidia, allowed):
    with pytest.raises(InputError, match=CUDA), hold(nvidia({CUDA: allowed}), 0):
        pass


def test_nvidia_keeps_to_the_allotment(nvidia):
    with hold(host := nvidia({CUDA: "4,5", HIP: "0"}), 4):
        assert host.env[CUDA] == "4" and "CUDA_DEVICE_ORDER" not in host.env
        with hold(other := nvidia({CUDA: "4,5"})):
            assert other.env[CUDA] == "5,4"
        with pytest.raises(WaitsError), hold(nvidia({CUDA: "4,-1,5"})):
            pass

"""Advice applies as written: it names what the program does, in the terms of whoever runs its loop."""

import pytest
from support.timelines import Program

from stallwise.analysis.findings.cause import Cause
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import scope_of

GEMM = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
FUSED = "triton_poi_fused_add_0"
SITE = "/venv/lib/python3.12/site-packages/"
TRAINER, LIGHTNING = "transformers/trainer.py", "lightning/pytorch/loops/fit_loop.py"


def diagnosed(step, under=None, **options):
    program = Program(**options)
    for _ in range(12):
        with program.at("main", 30), program.at("run", 9, SITE + under if under else "/home/user/main.py"):
            step(program)
    profile = program.profile()
    return program_findings(profile, scope_of(profile), None)


@pytest.mark.parametrize(("under", "terms"), [(TRAINER, "trainer"), (LIGHTNING, "lightning"), (None, "torch")])
def test_advice_is_in_the_terms_of_whoever_runs_the_loop(under, terms):
    step = diagnosed(lambda program: [program.kernel(name) for name in (GEMM, ADD)], under).steps[0]
    assert (step.framework, step.terms) == ("torch", terms)


def test_a_loops_library_falls_back_to_torch_within_a_case_first():
    cause = Cause("c", "program", {"trainer": "a", "torch": "b", "native": "c"}, {"case": {"torch": "d"}})
    assert [cause.fix("trainer"), cause.fix("lightning"), cause.fix("trainer", "case")] == ["a", "b", "d"]


@pytest.mark.parametrize("kernel", [ADD, FUSED])
@pytest.mark.parametrize("graph", [False, True])
def test_a_step_knows_whether_it_is_compiled_or_replayed(kernel, graph):
    names = f"{GEMM} {kernel.replace(' ', '').removeprefix('void')}"
    step = diagnosed(lambda program: (program.graph if graph else program.kernels)(names)).steps[0]
    assert (step.is_compiled, step.is_replayed) == (kernel == FUSED, graph)

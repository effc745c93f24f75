"""A real torchrun job, captured once. Run with -s to see summaries and ncu's logs."""

import socket
from pathlib import Path

import pytest
from support.clients import ask, ask_and_wait, over_stdio

import stallwise

pytestmark = pytest.mark.gpu


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return f"python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"


async def test_two_ranks_make_one_profile(home):
    arguments = {"cwd": Path(__file__).parent / "apps", "env": {"GLOO_SOCKET_IFNAME": "lo"}, "timeout_s": 90}
    try:
        async with over_stdio() as client:
            command = f"{torchrun()} torch_ranks.py"
            deep = await ask_and_wait(client, "profile_application", command=command, kernel_filter="sin", **arguments)
            listed = await ask(client, "list_kernels", profile=deep["profile_id"])
    finally:
        for path in sorted([*home.glob("profiles/*/*.log"), *home.glob("profiles/*/*.ranks.json")]):
            print(f"\n--- {path.name}\n{path.read_text()[-1500:]}")
    for reply in (deep, listed):
        print(f"\n{reply['summary']} {reply['warnings']}")
    print(listed.get("ranks"), listed["kernels"][0])

    spread = listed["kernels"][0]["spread"]
    assert (listed["rank_count"], listed["slowest_rank"], spread["slowest_rank"]) == (2, 1, 1)
    assert spread["max_mean_us"] > 2 * spread["min_mean_us"]
    assert not any("Ranks are inferred" in warning for warning in listed["warnings"])
    profile = stallwise.open_profile(deep["profile_id"])
    paced_by = stallwise.analyze_timeline(profile=deep["profile_id"]).rank  # 1 only if rank 0 clearly waits for it
    assert [profile.launches.at[each.launch, "rank"] for each in profile.measurements] == [paced_by]
    assert deep["metrics"]["gbps"] > 0

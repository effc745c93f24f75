"""The store, and the command that lists and prunes it."""

import errno
import json
import os
import shutil
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support.clients import ask_and_wait, in_process, refusal
from support.rocprof_files import Launch, write_trace
from support.servers import EXAMPLE
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.profiles.cache import CACHED_PROFILES, ProfileCache
from stallwise.profiles.store import Manifest, Store
from stallwise.server.cli import main
from stallwise.server.runtime import worker
from stallwise.server.runtime.task import Task
from stallwise.tools.list_kernels import TOOL as LIST_KERNELS


def test_format_version_1_opens_whole(stored):
    reply = stallwise.profile_application(profile=stored)
    assert (reply.profile_id, reply.kernel, reply.launch) == (stored, "transpose", 4)
    assert reply.kernels[0].launches > 4
    assert reply.metrics.latency_us == pytest.approx(1294.56)
    assert reply.hotspots[0].source_text
    assert stallwise.roofline(profile=stored).memcpy_gbps == pytest.approx(2886.04)


def test_format_version_2_opens_whole(home):
    with tarfile.open(Path(__file__).parents[1] / "data/store-v2.tar.xz") as archive:
        archive.extractall(home, filter="data")
    profile = stallwise.open_profile("p-5be07a31c2f8")
    assert list(profile.launches.index) == list(range(2, 11))
    assert len(profile.timeline.calls)
    reply = stallwise.profile_application(profile="p-5be07a31c2f8")
    assert reply.metrics.latency_us == pytest.approx(1257, rel=0.005)
    assert reply.findings[0].cause == "uncoalesced_access"
    assert reply.hotspots[0].source_text == "out[x * n + y] = in[y * n + x];"
    assert list(profile.memcpy_gbps.values()) == [pytest.approx(2886.04)]


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [('{"format_version": 3, "survey": 7}', "version 3. Upgrade"), ('{"format_version": 1, "sur', "damaged")],
)
def test_a_newer_or_damaged_manifest_is_refused(stored, home, manifest, cause):
    (home / "profiles" / stored / "manifest.json").write_text(manifest)
    with pytest.raises(stallwise.InputError, match=cause):
        stallwise.list_kernels(profile=stored)


def test_a_file_replaced_under_its_old_size_and_date_is_read_again(tmp_path):
    path = write_trace(tmp_path / "trace.csv", [Launch(1, ns=1000)])
    before, first = path.stat(), stallwise.list_kernels(profile=path)
    write_trace(path, [Launch(1, ns=2000)])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (first.total_us, stallwise.list_kernels(profile=path).total_us) == (1, 2)


def test_an_id_says_that_its_file_has_changed_or_gone(tmp_path):
    path = write_trace(tmp_path / "trace.csv", [Launch(1)])
    profile_id = stallwise.list_kernels(profile=path).profile_id
    write_trace(path, [Launch(1), Launch(2)])
    again = stallwise.list_kernels(profile=profile_id)
    assert again.launch_count == 2
    assert any("has changed" in warning for warning in again.warnings)
    path.unlink()
    with pytest.raises(stallwise.InputError, match="is gone"):
        stallwise.list_kernels(profile=profile_id)


async def test_an_unwritable_home_stops_only_captures(tmp_path, gpu_env, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STALLWISE_HOME", str(tmp_path / "file/home"))
    async with in_process(reply_within_s=0) as client:
        assert (await ask_and_wait(client, "list_kernels", profile=EXAMPLE))["profile_id"] == str(EXAMPLE)
    async with in_process() as client:
        assert "Set STALLWISE_HOME" in await refusal(client, "list_kernels", command=command(launch()), env=gpu_env)


def test_a_full_disk_leaves_no_half_profile_and_harms_no_earlier_one(stored, home, gpu_env, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    monkeypatch.setattr(worker.processes, "end_own_descendants", lambda: None)
    task = Task("list_kernels", LIST_KERNELS.arguments(command=command(launch()), env=gpu_env), Store(home))
    assert f"{home}: No space left on device. Free some space" in str(
        worker.perform(task, lambda message: None, ProfileCache())
    )
    assert [path.name for path in home.glob("profiles/*")] == [stored]
    assert stallwise.list_kernels(profile=stored).kernel_count == 1


def test_tidying_spares_a_capture_in_progress():
    with Store.from_environment().draft() as folder:
        Store.from_environment().clean_up()
        assert folder.is_dir()
    assert not folder.exists()


def test_a_worker_keeps_few_profiles_in_memory(tmp_path):
    def opened(number):
        return stallwise.open_profile(tmp_path / f"{number}.csv")

    for number in range(CACHED_PROFILES + 1):
        write_trace(tmp_path / f"{number}.csv", [Launch(1)])
    profiles = [opened(number) for number in range(CACHED_PROFILES + 1)]
    assert opened(1) is profiles[1]
    assert opened(0) is not profiles[0]


def publish(days_old, **fields):
    store, created = Store.from_environment(), datetime.now(UTC) - timedelta(days=days_old)
    with store.draft() as folder:
        (folder / "survey.log").write_bytes(b"x" * 5000)
        store.publish(folder, Manifest(created=created, **fields))
    os.utime(folder / "manifest.json", (created.timestamp(),) * 2)
    return folder.name


@pytest.fixture
def profiles(capsys):
    def run(*words):
        assert main(["profiles", "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)["profiles"]

    return run


def test_profiles_are_listed_with_their_sizes(stored, profiles, capsys, home):
    (row,) = profiles()
    assert (row["id"], row["kind"], row["kernel"]) == (stored, "capture", "transpose")
    assert row["size_bytes"] == sum(path.stat().st_size for path in home.glob("profiles/*/*"))
    main(["profiles"])
    assert "1 profile(s), 2.1 MB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "removed"),
    [
        (["--keep", "1"], [1, 2, 3]),
        (["--keep", "0"], [0, 1, 2, 3]),
        (["--older-than", "5"], [2, 3]),
        (["--failed"], [1, 3]),
        (["--failed", "--older-than", "5"], [3]),
        (["--older-than", "inf"], []),
    ],
)
def test_pruning_removes_what_the_same_conditions_list(profiles, words, removed):
    ids = [publish(0), publish(1, failure="It hung."), publish(10), publish(20, failure="It crashed.")]
    assert [row["id"] for row in profiles(*words)] == [ids[place] for place in removed]
    assert [row["id"] for row in profiles("--prune", *words)] == [ids[place] for place in removed]
    assert Store.from_environment().ids() == [name for place, name in enumerate(ids) if place not in removed]


def test_pruning_spares_files_that_are_only_referred_to(profiles, tmp_path, home):
    report = Path(shutil.copy(EXAMPLE, tmp_path))
    reference, capture = stallwise.list_kernels(profile=report).profile_id, publish(1)
    (home / "profiles" / capture / "link").symlink_to(tmp_path)
    assert [row["kind"] for row in profiles("--prune", reference, capture)] == ["reference", "capture"]
    assert not list(home.glob("profiles/*"))
    assert report.exists()


def test_a_profile_of_a_newer_format_is_pruned_only_by_its_id(profiles):
    newer = publish(9, format_version=3)
    assert profiles("--prune", "--keep", "0") == []
    assert [row["kind"] for row in profiles("--prune", newer)] == ["unreadable"]


@pytest.mark.parametrize("words", [[], ["../jobs"], ["p-d16c220894d4", "p-000000000000"]])
def test_an_unclear_request_prunes_nothing(stored, words):
    assert main(["profiles", "--prune", *words]) == 1
    assert Store.from_environment().ids() == [stored]

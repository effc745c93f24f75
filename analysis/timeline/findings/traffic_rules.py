"""Faults in moving data between host and GPU."""

import re
from dataclasses import replace

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.timeline.findings.queues import covered, interval_us
from stallwise.analysis.timeline.findings.replay import Mask, Replay, Times
from stallwise.analysis.timeline.findings.rule import Candidate, figure, quickest
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.findings import Evidence
from stallwise.schemas.units import format_duration

_LOADER = re.compile(r"torch/utils/data/|enumerate\(DataLoader\)")
_MOVES_BATCHES = re.compile(r"accelerate/data_loader\.py |transformers/trainer\.py _prepare_inputs$| batch_to_device$")


def _most(cost: Times, some: Mask, among: Mask) -> bool:
    return bool(cost[some & among].sum() > threshold.MOST * cost[among].sum())


def _unblocked(step: TypicalStep, replay: Replay, copies: Mask) -> Replay:
    calls = step.with_their_waits(replay.calls_of(copies))
    own = np.where(calls, np.minimum(replay.own, fit.QUEUING_CALL_US), replay.own)
    return replace(replay, own=own, waits=replay.waits & ~calls)


def _removed(step: TypicalStep, replay: Replay, copies: Mask) -> Replay:
    return replay.without_ops(copies).without_calls(step.with_their_waits(replay.calls_of(copies)))


def _copy_evidence(step: TypicalStep, copies: Mask, what: str) -> list[Evidence]:
    time_us, moved = step.replay.duration[copies].sum(), step.ops["bytes"].to_numpy()[copies].sum()
    evidence = [figure(f"{what} in a step", copies.sum(), "copies"), figure("their time", time_us, "us")]
    if time_us and not np.isnan(moved):
        evidence += [figure("copied", moved / 1e3, "kB"), figure("rate", moved / time_us / 1e3, "GB/s")]
    return evidence


def transfer(step: TypicalStep) -> Candidate | None:
    return quickest(_copies(step), _migrations(step))


def _migrations(step: TypicalStep) -> Candidate | None:
    """Whoever touched the pages, a kernel or the host, stands still from the first fault of a run to the last."""
    replay, pages = step.replay, step.of_family("migration")
    if not pages.any():
        return None
    origin, window_end = step.window_ns
    start, end = interval_us(step.ops, origin)
    first, last = np.sort(start[pages]), np.sort(end[pages])
    follows = np.append(first[1:], np.inf)
    last = np.where(follows - last < threshold.PAGE_FAULT_US, np.maximum(follows, last), last)
    in_kernels = covered(first, last, start, end) * (step.ops["kind"] == "kernel").to_numpy()
    entered, left = interval_us(step.calls, origin)
    lows = np.append(0.0, np.maximum.accumulate(left))
    on_host = covered(first, last, lows, np.maximum(np.append(entered, (window_end - origin) / 1e3), lows))
    on_host[0] += on_host[-1]  # the stretch after the last call goes on before the next step's first
    on_host = on_host[:-1]
    prefetched = np.fmin(replay.duration, step.ops["bytes"].to_numpy() / hardware.PINNED_GBPS / 1e3)
    fixed = replace(
        replay,
        duration=np.where(pages, prefetched, np.maximum(replay.duration - in_kernels, 0)),
        exposed=np.where(pages, 1.0, replay.exposed),
        lead_in=replay.lead_in * ~pages,
        work=np.maximum(replay.work - on_host, 0),
        dispatch=np.clip(replay.dispatch + replay.work - on_host, 0, replay.dispatch),
    )
    faulting = covered(first, last, first[:1], last[-1:]).sum()
    place = step.place_of(np.append(step.ops["stack"], step.calls["stack"]), np.append(in_kernels, on_host))
    return Candidate(
        cause="transfer",
        case="prefetch",
        fixed=fixed,
        place=place,
        during=step.running(pages),
        occurrences=int(pages.sum()),
        evidence=_copy_evidence(step, pages, "page migrations"),
        mechanism=f"Managed memory moves page by page for {format_duration(faulting)} of a step. A kernel or the host "
        f"touches a page that is elsewhere, and waits until the driver has fetched it.{place.share_note}",
        keywords=["unified memory", "page fault", "prefetch"],
        on_host=True,
    )


def _copies(step: TypicalStep) -> Candidate | None:
    replay, ops = step.replay, step.ops
    size, uploads = ops["bytes"].to_numpy(), step.of_family("upload")
    large = np.where(np.isnan(size), replay.duration > threshold.BULK_COPY_US, size > hardware.INLINE_COPY_BYTES)
    bulk, small = step.of_family("upload", "download") & large, uploads & ~large
    copies = bulk | small
    if not copies.any():
        return None
    # A blocking call's time beyond its copy is the driver's, staging the data.
    cost = (replay.duration * replay.exposed + replay.own[replay.call]) * copies
    cost += (replay.dispatch[replay.call] + fit.QUEUING_CALL_US) * small
    unknown = bulk & ops["pageable"].isna().to_numpy()  # no profiler of AMD's GPUs records it
    guessed = unknown & ~(size >= replay.duration * threshold.SLOW_COPY_GBPS * 1e3)
    pageable = (bulk & (ops["pageable"] == 1).to_numpy()) | guessed
    up, down = np.nansum(size[bulk & uploads]), np.nansum(size[bulk & ~uploads])
    fixed, measured = _unblocked(step, replay, small), True
    waiting = uploads & (replay.waits | np.roll(replay.waits & step.calls_of_kind("sync"), -1))[replay.call]
    pinned_already = waiting & (ops["pageable"] == 0).to_numpy()
    batches = step.with_frame(_MOVES_BATCHES, ops["stack"])
    fix: str | None
    if mostly_small := cost[small].sum() > cost[bulk].sum():
        why = "Each is small, so its cost is the call, and any wait for the GPU that it brings."
        if step.framework == "torch" and _most(cost, small & pinned_already, small):
            fix = "blocking_batch" if step.terms == "trainer" and _most(cost, batches, small) else "blocking"
        elif _most(cost, batches, small):
            fix = "loader"
        else:
            fix, fixed = "batch_copies", _removed(step, replay, small)
    elif min(up, down) > threshold.ROUND_TRIP_BALANCE * max(up, down):
        fix, why = "round_trip", "About as much comes back as goes out, so the data seems to make a round trip."
        fixed, measured = _removed(step, fixed, bulk), False
    elif _most(cost, pageable, bulk):
        why = "The host's memory is pageable, so the driver stages each copy while the host waits."
        if _most(cost, guessed, pageable):
            why, measured = "The capture does not say whether the host's memory is pinned; it seems not to be.", False
        # Under Trainer and Lightning, a copy that the program makes itself is no batch of the loader's.
        loaded = step.shows(_LOADER) if step.terms == "torch" else _most(cost, batches, pageable)
        fix = "download" if _most(cost, ~uploads, pageable) else "loader" if loaded else None
        pinned = fixed.with_durations(pageable & ~np.isnan(size), size / hardware.PINNED_GBPS / 1e3)
        fixed = _unblocked(step, pinned, bulk & uploads)
        fixed = replace(
            fixed, own=np.where(replay.calls_of(pageable), fixed.own.clip(max=fit.QUEUING_CALL_US), fixed.own)
        )
    else:
        fix, why = "overlap_copies", "No computing overlaps them."
        overlapped = _unblocked(step, fixed, bulk).with_hidden(bulk, 1.0)
        narrower = fixed.with_durations(bulk, replay.duration * fit.NARROWER_SHARE)
        fixed = min(overlapped, narrower, key=Replay.step_us)
        why += " The estimate is for half the bytes." if fixed is narrower else ""
    place = step.place_of(ops["stack"], cost)
    return Candidate(
        cause="transfer",
        fixed=fixed,
        place=place,
        during=step.running(copies),
        occurrences=int((small if mostly_small else bulk).sum()),
        evidence=_copy_evidence(step, copies, "copies"),
        mechanism=f"Copies between host and GPU take {format_duration(cost.sum())} of a step. {why}{place.share_note}",
        case=fix,
        keywords=["pinned memory", "asynchronous copy", "prefetch"],
        measured=measured,
        on_host=True,
    )

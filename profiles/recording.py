"""A capture from start to end: survey, choose a launch, go deep, measure the copy ceiling, store."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.ranks import only_ranks
from stallwise.analysis.launches.selection import Subject, after_tuning, select, steady_launches, typical_launches
from stallwise.analysis.launches.window import in_window, launch_meant
from stallwise.analysis.overview import is_beside_the_point
from stallwise.analysis.roofline.position import moved_bytes
from stallwise.backends.copy_ceiling import measure_copy
from stallwise.backends.failures import ProgramError, RunError
from stallwise.backends.interfaces import Collector
from stallwise.backends.tracebacks import raised_in
from stallwise.hosts.local import Host
from stallwise.profiles.baselines import copy_baseline
from stallwise.profiles.failed_runs import account_of
from stallwise.profiles.merge import read_profile, read_stored
from stallwise.profiles.store import Manifest, Store
from stallwise.schemas.capture import BINARIES_PART, TIMELINE_PART, CaptureRequest, Collected, DeepPass, Target
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError
from stallwise.schemas.profile import Profile
from stallwise.schemas.window import Window

_PROBE_HEAD_START_S = 0.05  # a native reader holds the interpreter, so the probe must be running by then
_AS_TYPICAL = 0.05  # a launch this near the typical one in time can stand for it
_UNLIKE_TYPICAL = 0.25  # and one this far from it is likely other work
_STOPPED_IN_SURVEY = "The capture was stopped while the program ran, so this covers only the start of the run."
_STOPPED_AFTER_SURVEY = "The capture was stopped after the first run, so it may lack counters and samples."
_STOPPED_LATE = "The capture was stopped near its end, so it may lack further ranks or the copy ceiling."
_IF_A_SERVER = "If the program is a server, pass its client as `load`: that sends it requests, and then ends it."


def _early_launch(subject: Subject) -> int:
    """The first that is as good as the typical one."""
    assert subject.launch is not None
    typical = typical_launches(steady_launches(subject.profile, subject.launches))
    if (timeline := subject.profile.timeline) and timeline.load_ns:
        ops = timeline.gpu_ops
        typical = typical[typical.index.isin(ops["launch"][ops["start_ns"] >= timeline.load_ns[0]])]
    near = (typical["duration_us"] / (subject.duration_us or 1) - 1).abs() <= _AS_TYPICAL
    return int(min([subject.launch, *typical.index[near][:1]]))


def _most_typical_first(subject: Subject) -> list[int]:
    """The launches that could stand for the subject's: those of its process and shape, the nearest in time first."""
    launches = subject.launches
    own = launches[launches["process"] == launches.at[subject.launch, "process"]]
    tuned = after_tuning(own)
    steady = steady_launches(subject.profile, own) if tuned is None else tuned
    own = own[(own["grid"] == subject.grid) & (own["block"] == subject.block)]
    misses = own.assign(
        unsteady=~own.index.isin(steady.index),
        cold=own.index == own.index[0],
        distance=(own["duration_us"] - (subject.duration_us or 0)).abs(),
    )
    return misses.sort_values(["unsteady", "cold", "distance"]).index.tolist()


def _gist(error: StallwiseError) -> str:
    return account_of(error)[1] if isinstance(error, ProgramError) and raised_in(error.output) else str(error)


def _cause(error: StallwiseError) -> str:
    """Without the remedy, where that is known apart: a warning has little room."""
    return error.failure.cause if isinstance(error, RunError) and error.failure else _gist(error)


def _due_s(survey: Profile, launch: int) -> float | None:
    if not survey.timeline:
        return None
    ops = survey.timeline.gpu_ops
    starts = ops["start_ns"][ops["launch"] == launch]
    return float(starts.iloc[0] - ops["start_ns"].iloc[0]) / 1e9 if len(starts) else None


def target_in(survey: Profile, launch: int) -> Target:
    """Counts as a profiler does: over the whole survey, and in the order in which the host made the launches."""
    subject = select(survey, launch=launch)
    target = subject.target()
    target.arch = survey.device.arch
    # A tuner's trials can all have one shape. Then they show as more launches before the steps than in them.
    steady = steady_launches(survey, subject.launches)
    target.autotuned |= launch in steady.index and int((subject.launches.index < steady.index[0]).sum()) > len(steady)
    target.other_processes = max(subject.launches["process"].nunique() - 1, 0)
    if survey.timeline and not survey.timeline.calls.empty:
        ops = survey.timeline.gpu_ops
        ops = ops[ops["launch"].isin(subject.launches.index) & (ops["process"] == target.process)]
        if (ops["launch"] == launch).any() and ops["stream"].nunique() > 1:  # streams overtake each other
            ops = ops.sort_values("correlation", kind="stable")
            earlier = ops.iloc[: int((ops["launch"] == launch).argmax())]
            target.occurrence = len(earlier)
            target.occurrence_in_shape = int(
                ((earlier["grid"] == target.grid) & (earlier["block"] == target.block)).sum()
            )
    return target


@dataclass
class Recording:
    request: CaptureRequest
    collector: Collector
    host: Host
    manifest: Manifest
    about_program: bool = False  # so a kernel that cannot matter to it need not be collected in depth
    runs: int = 0
    ended_early: bool = False
    _survey_cut_short: bool = field(default=False, init=False)
    _survey_overruns: int = field(default=0, init=False)
    _derives: bool = field(default=False, init=False)
    _no_counters: StallwiseError | None = field(default=None, init=False)  # why counts are derived, unless asked for

    @property
    def summary(self) -> str:
        times = {1: "once", 2: "twice"}.get(self.runs, f"{self.runs} times")
        ending = "was ended early, once the launches were collected" if self.ended_early else "was not ended early"
        cut_short = self._survey_cut_short or (self.host.overruns and not self.ended_early)
        if self.request.load and not self.ended_early:
            ending = "was ended when its load had finished" if self.host.served else "ended before its load did"
        return f"The program ran {times} and {'was ended early' if cut_short else ending}."

    def record(self, store: Store) -> tuple[str, Profile]:
        """A capture that fails is stored too, with its logs and whatever it had collected."""
        with store.draft(None if store.holds(store.capture_id or "") else store.capture_id) as folder:
            try:
                profile = self._collect(store, folder)
            except StallwiseError as error:
                if store.is_blank(folder):
                    raise
                raise self._keep_failed(error, store, folder) from None
            return store.publish(folder, self.manifest), profile

    def _keep_failed(self, error: StallwiseError, store: Store, folder: Path) -> StallwiseError:
        manifest, call = self.manifest, ""
        message, gist = account_of(error) if isinstance(error, ProgramError) else (str(error), "")
        if not manifest.survey and self._may_be_a_server:
            message += f"\n{_IF_A_SERVER}"
        if isinstance(error, ProgramError) and error.part and not manifest.survey:
            with suppress(StallwiseError):  # it failed before it gave the GPU work
                recorded = read_profile(folder / error.part)
                manifest.survey, manifest.narrowed = [error.part], recorded.timeline is None
                manifest.notes.insert(0, f"This is the recording of a run that failed. {gist}")
                tool = "analyze_timeline" if recorded.timeline else "list_kernels"
                call = f' To see the run until then, call {tool} with profile="{folder.name}".'
        manifest.failure = message
        kept = store.publish(folder, manifest)
        what = f"The {'recording' if call else 'first run'} and the log are" if manifest.survey else "The log is"
        kind = CaptureError if isinstance(error, ProgramError) else type(error)
        gap = "\n" if "\n" in message else " "
        return kind(f"{message}{gap}{what} kept as profile {kept} (stallwise://profiles/{kept}/log).{call}")

    @property
    def _may_be_a_server(self) -> bool:
        return self.host.timed_out and not self.request.load

    def _note(self, collected: Collected) -> list[str]:
        self.runs += collected.runs
        self.ended_early |= collected.ended_early
        self.manifest.settings |= collected.settings
        self.manifest.notes += collected.notes
        return collected.parts

    def _checkpoint(self, store: Store, folder: Path, survey: list[str], note: str) -> None:
        kept = self.manifest.model_copy(update={"survey": survey, "notes": [note, *self.manifest.notes]})
        store.checkpoint(folder, kept)

    def _require_load(self) -> None:
        """Before the server has spent minutes on its start."""
        program = self.request.load[0] if self.request.load else None
        if program and not self.host.find(str(self.host.cwd / program) if "/" in program else program):
            raise InputError(
                f"`load` starts with {program[:200]!r}, which was not found or is not executable. Name the interpreter "
                "first, as in 'python client.py', or give a path relative to `cwd`; it is not run through a shell."
            )

    def _survey(self, store: Store, folder: Path) -> tuple[Profile, Profile]:
        """All that was surveyed, and the part of it that was asked about."""
        self._require_load()
        if not self.request.counters and not self.collector.keep_launch:
            raise InputError(
                "counters=false applies only to NVIDIA GPUs, whose binaries can be evaluated. Leave it out."
            )
        self.manifest.narrowed = False  # a timeline that is stopped holds all of the run until then
        self._checkpoint(store, folder, [TIMELINE_PART], _STOPPED_IN_SURVEY)
        collected = self.collector.survey(self.request, self.host, folder)
        self.manifest.narrowed = collected.narrowed
        parts = self._note(collected)
        self.manifest.notes += [_IF_A_SERVER] if self._may_be_a_server else []
        self._survey_overruns = self.host.overruns
        self._checkpoint(store, folder, parts, _STOPPED_AFTER_SURVEY)
        self.host.progress("Reading the kernel times")
        whole = read_profile(folder / parts[0])
        self.manifest.survey = parts
        if collected.narrowed:
            return whole, whole
        self._survey_cut_short = collected.ended_early
        window = Window.model_validate(self.request, from_attributes=True)
        chosen = in_window(whole, window)
        self.manifest.window = window
        self.request = self.request.model_copy(update=Window().model_dump())  # the target counts in the whole run
        if window:
            self._checkpoint(store, folder, parts, _STOPPED_AFTER_SURVEY)
        return whole, chosen

    def _collect(self, store: Store, folder: Path) -> Profile:
        whole, chosen = self._survey(store, folder)
        if self.request.depth not in ("survey", "timeline"):
            self._go_deep(whole, chosen, store, folder)
            self.host.progress("Reading the capture")
        if self._derives and (profile := self._with_derived_counts(folder, whole)):
            self._measure_copy(profile, store)
            return profile
        try:
            profile = read_stored(folder, self.manifest, whole)
        except StallwiseError:
            self._drop_unreadable(folder, dispensable=whole.timeline is not None)
            profile = read_stored(folder, self.manifest, whole)
        self._measure_copy(profile, store)
        return profile

    def _with_derived_counts(self, folder: Path, whole: Profile) -> Profile | None:
        """Evaluates the binary now, so that one that cannot be read is never part of a stored profile."""
        manifest = self.manifest
        self.host.progress("Deriving the counts from the kernel's binary")
        try:
            profile = read_stored(folder, manifest, whole)
            for measurement in profile.measurements:
                _ = measurement.code, measurement.counters
        except StallwiseError as error:
            manifest.target, manifest.deep, manifest.further_ranks = None, [], []
            self._do_without_depth(self._neither(error), dispensable=True)
            return None
        if self._no_counters:
            note = f"No counters could be read, so counts are derived. {_cause(self._no_counters)}"
            manifest.notes.insert(0, note)
            profile.notes.insert(0, note)
        return profile

    def _neither(self, error: StallwiseError) -> StallwiseError:
        """Why there are no derived counts, after why there are no measured ones."""
        if not self._no_counters:
            return error
        return CaptureError(f"{_cause(self._no_counters)} Nor could the counts be derived. {error}")

    def _drop_unreadable(self, folder: Path, dispensable: bool) -> None:
        """So that the survey and the other passes still open."""
        manifest, errors, kept = self.manifest, [], []
        first = [DeepPass(target=manifest.target, parts=manifest.deep)] if manifest.target else []
        for deep in [*first, *manifest.further_ranks]:
            for part in list(deep.parts):
                try:
                    read_profile(folder / part)
                except StallwiseError as error:
                    deep.parts.remove(part)
                    errors.append(error)
            kept += [deep] if deep.parts else []
        manifest.target, manifest.deep = (kept[0].target, kept[0].parts) if kept else (None, [])
        manifest.further_ranks = kept[1:]
        if errors and not kept:
            self._do_without_depth(errors[0], dispensable)
        else:
            manifest.notes += [f"A part of what was collected in depth is left out. {error}" for error in errors]

    def _do_without_depth(self, error: StallwiseError, dispensable: bool) -> None:
        """A timeline still answers a question about the whole program, but not one about counters or samples."""
        if not dispensable or self.request.depth != "full":
            raise error
        self.manifest.notes.insert(0, f"No kernel was collected in depth, so there are only times. {_gist(error)}")

    def _target(self, whole: Profile, subject: Subject, given: bool = False) -> Target:
        """Of a program that ran until the deadline, an early launch: the median one would be half a deadline away.

        Likewise of a server, whose load may send fewer requests when a profiler slows it.
        """
        assert subject.launch is not None
        target = target_in(whole, subject.launch)
        endless = self._survey_cut_short and self._survey_overruns
        # A tuner's trials vary in number, so stay well past them.
        if (endless or self.request.load) and not given and not target.autotuned:
            target = target_in(whole, _early_launch(subject))
        if endless:
            target.due_s = _due_s(whole, target.launch)
        return target

    def _go_deep(self, whole: Profile, chosen: Profile, store: Store, folder: Path) -> None:
        manifest, ranks = self.manifest, list(dict.fromkeys(self.request.ranks or []))
        launch = launch_meant(chosen, self.request.launch)
        try:
            subject = select(only_ranks(chosen, ranks) if ranks else chosen, self.request.kernel_filter, launch)
        except StallwiseError as error:
            raise type(error)(" ".join([str(error), *manifest.notes])) from None
        if is_collective(subject.kernel):
            manifest.notes.append("This kernel is communication, which is never replayed: only its times are known.")
        elif self.about_program and is_beside_the_point(subject):
            manifest.notes.append(
                f"The top kernel, {subject.name}, is a library's and holds too little of a step to matter, so the "
                "program was not run again for its counters. Name it in kernel_filter to get them."
            )
        elif subject.launch is not None:
            try:
                first = self._first_pass(whole, subject, folder)
            except StallwiseError as error:
                return self._do_without_depth(error, dispensable=whole.timeline is not None)
            target = first.target
            manifest.target, manifest.deep = target, first.parts
            for rank in ranks:
                if rank != (target.rank or 0):
                    self._checkpoint(store, folder, manifest.survey, _STOPPED_LATE)
                    self._profile_rank(whole, only_ranks(chosen, [rank]), rank, target.kernel, folder)
            self._checkpoint(store, folder, manifest.survey, _STOPPED_LATE)

    def _first_pass(self, whole: Profile, subject: Subject, folder: Path) -> DeepPass:
        """With counters if they can be had, and otherwise from what the survey kept."""
        given, logs = self.request.launch is not None, set(folder.glob("*.log"))
        if self.request.counters:
            try:
                return self._measured(whole, subject, folder, given)
            except StallwiseError as error:
                self.runs += len(set(folder.glob("*.log")) - logs)  # each run leaves one
                if not any(folder.glob(f"{BINARIES_PART}/*")):
                    raise
                self._no_counters = error
        try:
            kept = self._kept(whole, subject, folder, given)
        except StallwiseError as error:
            raise self._neither(error) from None
        self._derives = True
        return kept

    def _measured(self, whole: Profile, subject: Subject, folder: Path, given: bool = False) -> DeepPass:
        target = self._target(whole, subject, given)
        collected = self.collector.profile_launch(self.request, target, self.host, folder)
        return DeepPass(target=target, parts=self._note(collected))

    def _kept(self, whole: Profile, subject: Subject, folder: Path, given: bool = False) -> DeepPass:
        """The launch that is analysed is one whose arguments are known, so that its time is that of this very work."""
        assert self.collector.keep_launch and subject.launch is not None
        wanted = [subject.launch] if given else _most_typical_first(subject)
        launch, part = self.collector.keep_launch(whole, wanted, self.host.cwd, folder)
        target = target_in(whole, launch)
        if abs((ratio := (target.duration_us or 1) / (subject.duration_us or 1)) - 1) > _UNLIKE_TYPICAL:
            self.manifest.notes.append(
                f"The arguments of the typical launch were not kept, so launch {launch} stands for it, which took "
                f"{ratio:.2f} times as long. To get the typical one, run the program with launch={subject.launch}."
            )
        return DeepPass(target=target, parts=[part])

    def _profile_rank(self, whole: Profile, own: Profile, rank: int, kernel: str, folder: Path) -> None:
        """With counters each rank takes a run of its own, because collecting one may end the whole job."""
        if kernel not in set(own.launches["kernel"]):
            self.manifest.notes.append(f"Rank {rank} does not launch this kernel, so it was not collected in depth.")
            return
        if self.host.overruns > self._survey_overruns and not self._derives:
            self.manifest.notes.append(
                f"Rank {rank} was not collected in depth, because an earlier rank's run had to be ended. "
                "Ask for it alone in `ranks`."
            )
            return
        try:
            collect = self._kept if self._derives else self._measured
            self.manifest.further_ranks.append(collect(whole, select(own, kernel), folder))
        except StallwiseError as error:
            self.manifest.notes.append(f"Rank {rank} was not collected in depth. {error}")

    def _time_copy(self, moved: int, subject: Subject, store: Store) -> float:
        """Reads the instructions meanwhile: starting a disassembler takes about as long as the probe."""

        def read_code() -> None:
            with suppress(Exception):  # it is raised again for whoever needs them
                _ = subject.code

        reader = threading.Timer(_PROBE_HEAD_START_S, read_code)
        if self.request.depth in ("full", "samples"):
            reader.start()
        try:
            return measure_copy(self.collector.vendor, moved, self.host, store.subfolder("cache"))
        finally:
            if reader.is_alive():
                reader.join()

    def _measure_copy(self, profile: Profile, store: Store) -> None:
        if not (target := self.manifest.target):
            return
        subject = select(profile, target.kernel)
        if subject.counters and (moved := int(moved_bytes(subject.counters) or 0)):
            self.host.progress("Timing a copy of the same size")
            visible = self.host.env.get(profile.device.traits.visible_devices)
            place = ascii([socket.gethostname(), self.manifest.arguments.get("launcher"), visible])
            measure = partial(self._time_copy, moved, subject, store)
            try:
                self.manifest.memcpy_gbps = copy_baseline(store, profile.device, place, moved, measure)
                profile.memcpy_gbps = {target.kernel: self.manifest.memcpy_gbps}
            except StallwiseError as error:
                self.manifest.notes.append(f"The copy ceiling was not measured. {error}")
                profile.notes.append(self.manifest.notes[-1])

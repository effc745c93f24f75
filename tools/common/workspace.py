"""What a tool has to work with inside a worker: profiles by id, path or command, and the GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stallwise.analysis.launches.window import in_window, launch_meant
from stallwise.backends.registry import collector_for
from stallwise.backends.reservation import reserve
from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.launcher import Launcher
from stallwise.hosts.local import Host, split_command, user_environment
from stallwise.hosts.remote import RemoteHost
from stallwise.profiles.cache import ProfileCache
from stallwise.profiles.fingerprints import fingerprints, stored_version
from stallwise.profiles.merge import read_profile, read_stored
from stallwise.profiles.recording import Recording
from stallwise.profiles.store import PROFILE_ID, Manifest, Store
from stallwise.schemas.capture import CaptureRequest, Depth
from stallwise.schemas.errors import InputError
from stallwise.schemas.reply import Reply
from stallwise.schemas.vendors import Vendor
from stallwise.schemas.window import Window
from stallwise.tools.common.arguments import DEFAULT_PYTHON, RunArguments, SourceArguments
from stallwise.tools.common.opened import Opened
from stallwise.trials.loop import loop_command

_RERUN_ARGUMENTS = {
    "command",
    "load",
    "ready_text",
    "function",
    "inputs",
    "python",
    "gpu",
    "launcher",
    "ranks",
    "launch_skip",
    "launch_count",
    "range_name",
    "counters",
}


def _absolute(cwd: str | None) -> Path:
    if "\0" in (cwd or ""):
        raise InputError("cwd holds a NUL character, so it is not a folder. Pass one that exists.")
    return Path(os.path.abspath(os.path.expanduser(cwd or ".")))


def _folder(cwd: str | None) -> Path:
    if not os.path.isdir(folder := _absolute(cwd)):
        raise InputError(f"cwd {str(folder)[:300]!r} is not a folder. Pass one that exists.")
    return folder


def _settle_launch(arguments: SourceArguments, opened: Opened) -> None:
    """Gives `launch` its number in the whole run, which the answer and its next calls then use."""
    if (meant := launch_meant(opened.profile, arguments.launch)) != arguments.launch:
        opened.notes.append(
            f"Launch {arguments.launch} is outside this capture's window, so the number was counted from the window's "
            f"start. That is launch {meant} of the whole run."
        )
        arguments.launch = meant


@dataclass
class Workspace:
    store: Store
    progress: Callable[[str], None] = lambda message: None
    cache: ProfileCache = field(default_factory=ProfileCache)
    interpreters: Interpreters = field(default_factory=Interpreters)
    keep: Callable[[Reply], None] = lambda reply: None  # takes the results so far, in case the call is cancelled

    def open(self, arguments: SourceArguments, depth: Depth, about_program: bool = False) -> Opened:
        """Runs the command and collects to `depth`, or opens the profile with whatever it holds."""
        if arguments.profile is not None:
            opened = self.open_profile(arguments.profile, arguments.cwd)
            _settle_launch(arguments, opened)
            if arguments.window and arguments.window != opened.recorded_window:
                opened.narrow_to_window(arguments.window)
            if arguments.ranks:
                opened.narrow_to(arguments.ranks)
            return opened
        command = self._command(arguments)
        options = arguments.model_dump(include=CaptureRequest.model_fields.keys() - {"command"}, exclude_none=True)
        if arguments.load is not None:
            options["load"] = split_command(arguments.load, "load")
        request = CaptureRequest(command=command, depth=depth, **options)
        with self.on_gpu(arguments, command, needs_profiler=request.counters) as (vendor, host):
            rerun = arguments.model_dump(include=_RERUN_ARGUMENTS, exclude_defaults=True)
            if arguments.cwd or not arguments.launcher:  # otherwise the launcher chose it
                rerun["cwd"] = str(host.cwd)
            manifest = Manifest(arguments=rerun, depth=depth)
            recording = Recording(request, collector_for(vendor, request), host, manifest, about_program)
            profile_id, profile = recording.record(self.store)
        folder = self.store.folder(profile_id)
        self.cache.get(folder, stored_version(folder), lambda: profile)
        opened = self._open_id(profile_id, None)
        _settle_launch(arguments, opened)
        opened.run_summary = recording.summary
        return opened

    def _command(self, arguments: SourceArguments) -> list[str]:
        if arguments.function is None:
            return split_command(arguments.command or "")
        python = os.path.expanduser(arguments.python or DEFAULT_PYTHON)
        return split_command(loop_command(arguments.function, arguments.inputs, python, self.store.subfolder("cache")))

    def open_profile(self, name: str, cwd: str | None = None) -> Opened:
        path = _folder(cwd) / os.path.expanduser(name)
        if name and os.path.exists(path):
            path = path.resolve()
            if path.parent == (self.store.home / "profiles").resolve():
                return self._open_id(path.name, cwd)
            return self._open_path(path, cwd)
        if PROFILE_ID.fullmatch(name):
            return self._open_id(name, cwd)
        raise InputError(
            f"{name[:300]!r} does not exist (relative paths start at {_folder(cwd)}), and is no profile id. "
            "Pass the capture's absolute path, or a profile_id from an earlier reply."
        )

    def _open_path(self, path: Path, cwd: str | None) -> Opened:
        lasting, content, exact = fingerprints(path)
        profile = self.cache.get(path, exact, lambda: in_window(read_profile(path, own=False), Window()))
        return Opened(profile, self.store.refer(path, lasting, content), _folder(cwd))

    def _open_id(self, profile_id: str, cwd: str | None) -> Opened:
        manifest, folder = self.store.manifest(profile_id), self.store.folder(profile_id)
        if manifest.path:
            if not os.path.exists(manifest.path):
                raise InputError(f"Profile {profile_id} refers to {manifest.path}, which is gone. Pass its new path.")
            opened = self._open_path(Path(manifest.path), cwd)
            if opened.profile_id != profile_id:
                opened.replaced = True
                opened.notes.append(f"{manifest.path} has changed since it was {profile_id}; this is its new content.")
            return opened
        if not manifest.survey:
            raise InputError(f"Profile {profile_id} holds only the log of a capture that failed. {manifest.failure}")
        return Opened(
            self.cache.get(folder, stored_version(folder), lambda: read_stored(folder, manifest)),
            profile_id,
            _folder(cwd) if cwd else _absolute(str(manifest.arguments.get("cwd", ""))),
            rerun=manifest.arguments,
            default_filter=manifest.target.kernel if manifest.target else None,
            recorded_window=manifest.covers,
        )

    def host(self, arguments: RunArguments, runs_remotely: bool = False) -> Host:
        """This machine, whatever the launcher. With one, `cwd` need exist only on its remote side."""
        env = arguments.env or {}
        if any(not name or "=" in name or "\0" in name + value for name, value in env.items()):
            raise InputError("`env` has an empty name, a name with '=', or a NUL character. Correct that entry.")
        only_remote = runs_remotely and not os.path.isdir(_absolute(arguments.cwd))
        folder = _folder(None if only_remote else arguments.cwd)
        return Host(folder, user_environment(env), arguments.timeout_s, self.progress)

    @contextmanager
    def reach(self, arguments: RunArguments) -> Iterator[Host]:
        """The machine with the GPU. An empty launcher sets aside the server's default."""
        local = self.host(arguments, runs_remotely=bool(arguments.launcher))
        if not arguments.launcher:
            yield local
            return
        words, cwd = split_command(arguments.launcher, "launcher"), arguments.cwd
        with self.store.draft() as shared:  # never published, so it goes away also if we are killed
            launcher = Launcher(words, local.env, local.cwd, shared, self.store.home)
            with closing(RemoteHost(local, launcher, arguments.env or {}, _absolute(cwd) if cwd else None)) as remote:
                yield remote

    @contextmanager
    def on_gpu(
        self, arguments: RunArguments, command: Sequence[str] = (), needs_profiler: bool = False
    ) -> Iterator[tuple[Vendor, Host]]:
        locks = self.store.subfolder("locks")
        with self.reach(arguments) as host, reserve(host, locks, arguments.gpu, needs_profiler, command) as vendor:
            yield vendor, host

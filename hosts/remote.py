"""The machine behind a launcher.

Each start of a launcher may be a wait in a queue, so one start serves all questions and, where it can, all runs.
"""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stallwise.hosts.launcher import POLL_S, Launcher, LauncherSession, NoPythonError
from stallwise.hosts.local import QUESTION_TIMEOUT_S, GracePeriod, Host, Limits, not_started, until_one_fails
from stallwise.hosts.standalone.supervise import Finished, LoadRun
from stallwise.schemas.errors import CaptureError, InputError

ANSWER_MARGIN_S = 25.0  # after its deadline, for a relay to end the program and answer
QUOTED_CHARACTERS = 300


class RemoteHost(Host):
    """`env` holds only the caller's own variables, and those of the remote side that the backends consult."""

    def __init__(self, local: Host, launcher: Launcher, overrides: Mapping[str, str], cwd: Path | None) -> None:
        self._local, self._launcher, self._doing = local, launcher, "Looking for the GPU and the profiler"
        self._has_run = False
        self._session = self._first_session()
        first = self._session.relays[0]
        self._python, self._tasks = first.python, first.tasks
        self._overrides, self._settings = overrides, first.settings
        super().__init__(cwd or Path(first.cwd), {**first.settings, **overrides}, local.timeout_s, self._report)

    def _report(self, message: str) -> None:
        self._doing = message
        self._local.progress(message)

    def _start(self, python: str) -> LauncherSession:
        session = LauncherSession(self._launcher, python)
        try:
            session.wait_for_relays(self._local.timeout_s, self._local.progress)
        except BaseException:
            session.close()
            raise
        self._local.progress(self._doing)
        return session

    def _first_session(self) -> LauncherSession:
        try:
            return self._start("python3")
        except NoPythonError as error:
            try:  # a cluster's nodes often see the interpreter that we run in
                return self._start(os.path.realpath(sys.executable))
            except CaptureError:
                raise error from None

    def _restart(self) -> None:
        self._session.close()
        self._session, self._has_run = self._start(self._session.python), False
        if len(self._session.relays) != self._tasks:
            raise CaptureError(
                f"The launcher started {self._tasks} processes, and then {len(self._session.relays)}. "
                "Give it a fixed number, as with -n."
            )

    def close(self) -> None:
        self._session.close()

    @property
    def local(self) -> Host:
        return self._local

    @property
    def python(self) -> str:
        return self._python

    @property
    def tasks(self) -> int:
        return self._tasks

    @property
    def scheduled(self) -> bool:
        return self._session.scheduled

    def _request(self, env: Mapping[str, str], **request: object) -> dict[str, Any]:
        """What the launcher set, such as each task's own GPU, stands unless the caller or we changed it."""
        changed = {name: value for name, value in self.env.items() if self._settings.get(name) != value}
        return {"cwd": str(self.cwd), "env": {**self._overrides, **changed, **env}, **request}

    def _exchange(
        self, requests: list[dict[str, Any]], limits: Limits, grace_period: GracePeriod = until_one_fails
    ) -> dict[int, dict[str, Any]]:
        """The answers by task, in the order of coming. Some are missing if the launcher has failed."""
        if self._session.ended:
            self._restart()
        session, answers = self._session, dict[int, dict[str, Any]]()
        told = {
            "timeout_s": limits.timeout_s,
            "signs": limits.signs,
            "write_s": limits.write_s,
            "spared": limits.spared,
        }
        number, should_stop = session.send([request | told for request in requests]), self._poll(limits)
        give_up = stop_at = time.monotonic() + limits.timeout_s + limits.write_s + ANSWER_MARGIN_S
        while len(answers) < len(requests) and time.monotonic() < give_up:
            last_look = session.ended
            for task, answer in session.answers(number).items():
                self._check(requests[task], answer)
                answers[task] = answer
                if "finished" in answer and (grace_s := grace_period(task, Finished(*answer["finished"]))) is not None:
                    stop_at = min(stop_at, time.monotonic() + grace_s)
            if last_look:
                break
            if should_stop() or time.monotonic() >= stop_at:
                session.stop(number)
            time.sleep(POLL_S)
        if len(answers) < len(requests) or any(answer.get("signalled") for answer in answers.values()):
            session.close()  # which waits for the launcher's final output
        return answers

    def _check(self, request: dict[str, Any], answer: dict[str, Any]) -> None:
        if "no_cwd" in answer:
            raise InputError(
                f"cwd {str(self.cwd)[:300]!r} cannot be entered on the launcher's remote side ({answer['no_cwd']}). "
                "Pass the folder's path as it is there."
            )
        if "not_started" in answer:
            raise not_started(request["argv"][0], answer["not_started"])

    def _loss(self, output: str = "") -> str:
        message = self._session.failure(
            "ended the job, or lost touch with it, before it was done",
            "Check the job's time and memory limits, and that no rank aborts it.",
        )
        return message + (f" The last output: {output.strip()[-QUOTED_CHARACTERS:]}" if output.strip() else "")

    def _finished(self, answer: dict[str, Any] | None) -> Finished:
        finished = Finished(*answer["finished"]) if answer else Finished(1, "")
        finished = finished._replace(load=finished.load and LoadRun(*finished.load))
        if answer and not answer["signalled"]:
            return finished
        return finished._replace(stopped=True, lost=self._loss(finished.output))

    def find(self, program: str, patterns: Sequence[str] = ()) -> str | None:
        answers = self._exchange([self._request({}, find=program, patterns=list(patterns))], Limits(QUESTION_TIMEOUT_S))
        if not answers:
            raise CaptureError(self._loss())
        path: str | None = answers[0]["path"]
        return path

    def _execute(self, argv: Sequence[str], env: Mapping[str, str], limits: Limits) -> Finished:
        answers = self._exchange([self._request(env, argv=list(argv))], limits)
        if (finished := self._finished(answers.get(0))).lost:
            raise CaptureError(finished.lost)
        return finished

    def _run(
        self, commands: Sequence[Sequence[str]], env: Mapping[str, str], grace_period: GracePeriod, limits: Limits
    ) -> dict[int, Finished]:
        if self._has_run and (self.tasks > 1 or self._session.relays[0].mpi):
            self._restart()  # a launcher lets MPI_Init be called only once
        requests = [self._request(env, argv=list(argv)) for argv in commands]
        if limits.load:
            requests[0] |= {"load": limits.load, "load_env": self._request({})["env"]}
        answers = self._exchange(requests, limits, grace_period)
        self._has_run = True
        return {task: self._finished(answers.get(task)) for task in dict.fromkeys([*answers, *range(self.tasks)])}

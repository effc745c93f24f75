"""A step as two queues: the host makes calls in turn, and the GPU runs their work in turn.

A fix is a changed copy of a Replay, and its gain is the ratio of the two step times. Times are microseconds.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.int64]

# Thresholds for fitting the host's time to a step that ran unhindered.
FIT_TOLERANCE = 0.03
MIN_HOST_SCALE = 0.1
INSENSITIVE_SCALE = 0.5
FIT_ROUNDS = 12


@dataclass(frozen=True)
class Replay:
    # For each host call, in order
    dispatch: Times  # the host's ordinary cost of getting to it
    work: Times  # a long stretch of other host work before it
    own: Times  # time inside it, less any wait for the GPU
    waits_before: Mask  # the host had waited for the GPU, in no recorded call, before it set out for this one
    waits: Mask  # it returns only when the GPU has finished everything so far

    # For each GPU operation, in the order of their calls
    call: Rows
    duration: Times
    exposed: Times  # the share of its duration that nothing else covers, or that counts as its own
    lead_in: Times  # the GPU's own pause before it
    stream: Rows  # numbered from 0

    for_peers_us: float = 0.0  # the host waits for another rank, with the GPU idle
    unexplained_us: float = 0.0  # time of the real step that the queues do not account for

    def step_us(self) -> float:
        """The time of one step among many alike. Without a wait, the slower queue sets the pace."""
        service = np.bincount(self.call, self.duration * self.exposed + self.lead_in, len(self.own)).astype(float)
        # What a waiting call costs the host comes after the wait, so it delays the next call.
        host = self.dispatch + self.work + np.where(self.waits, 0, self.own) + np.roll(self.own * self.waits, 1)
        starts = np.flatnonzero(self.waits_before | np.roll(self.waits, 1))
        queues = _between_waits(host, service, starts) if len(starts) else max(host.sum(), service.sum())
        busiest_stream = np.bincount(self.stream, self.duration * (self.exposed < 1)).max()
        return float(max(queues, busiest_stream)) + self.for_peers_us + self.unexplained_us

    @property
    def gpu_us(self) -> float:
        """The time for which any GPU has work."""
        return float((self.duration * self.exposed).sum())

    def with_hidden(self, ops: Mask, share: float) -> "Replay":
        """Up to `share` of their time runs beside the other work, as far as there is any."""
        times = self.duration * self.exposed
        hidden = min(share, times[~ops].sum() / times[ops].sum()) if times[ops].any() else 0.0
        exposed = np.where(ops, self.exposed * (1 - hidden), self.exposed)
        return replace(self, exposed=exposed, stream=self.stream + ops * (self.stream.max() + 1))

    def with_durations(self, ops: Mask, durations: Times | float) -> "Replay":
        return replace(self, duration=np.where(ops, np.minimum(durations, self.duration), self.duration))

    def without_ops(self, ops: Mask) -> "Replay":
        """The calls go too, unless they have other work to launch."""
        kept = np.bincount(self.call, ~ops, len(self.own)) > 0
        gone = replace(self.with_durations(ops, 0.0), lead_in=self.lead_in * ~ops)
        return gone.without_calls(self.calls_of(ops) & ~kept)

    def without_calls(self, calls: Mask) -> "Replay":
        return replace(self, dispatch=self.dispatch * ~calls, own=self.own * ~calls, waits=self.waits & ~calls)

    def calls_of(self, ops: Mask) -> Mask:
        return np.bincount(self.call, ops, len(self.own)) > 0

    def with_host_scaled(self, factor: float) -> "Replay":
        """Scales what each call costs the host, which is where a profiler adds its own time."""
        return replace(self, dispatch=self.dispatch * factor, own=self.own * factor)

    def fitted_to(self, step_us: float, observed: "Replay") -> "Replay":
        """With host times that make a step as long as it is without a profiler.

        `observed` still has the profiler's cost in it. Where too much was taken out, some is put back; no call is made
        slower than it was seen to be.
        """

        def at(position: float) -> Replay:
            if position <= 1:
                return self.with_host_scaled(position)
            back = position - 1
            dispatch = self.dispatch + back * (observed.dispatch - self.dispatch)
            return replace(self, dispatch=dispatch, work=self.work + back * (observed.work - self.work))

        if abs(self.step_us() / step_us - 1) <= FIT_TOLERANCE:
            return self
        # Where the host hardly matters to the step, a small excess is noise, and says nothing about the host's speed.
        if step_us < self.step_us() <= (1 + FIT_TOLERANCE) * at(INSENSITIVE_SCALE).step_us():
            return self
        low, high = MIN_HOST_SCALE, 2.0
        # A step that the GPU bounds is reached by any small scale; aim just above, to keep the largest of them.
        target = max(step_us, at(low).step_us() * (1 + FIT_TOLERANCE / 3))
        for _ in range(FIT_ROUNDS):
            middle = (low + high) / 2
            low, high = (low, middle) if at(middle).step_us() > target else (middle, high)
        return replace(fit := at(low), unexplained_us=max(step_us - fit.step_us(), 0.0))


def _between_waits(host: Times, service: Times, starts: Rows) -> float:
    """After a wait both queues are empty. A stretch then ends when the call that leaves most to do is done."""
    host, service, starts = np.roll(host, -starts[0]), np.roll(service, -starts[0]), starts - starts[0]
    issued, served = np.cumsum(host), np.cumsum(service)
    latest = np.maximum.reduceat(issued - (served - service), starts)
    return float(latest.sum() + served[np.append(starts[1:], len(host)) - 1].sum() - (issued - host)[starts].sum())

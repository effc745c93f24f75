"""A program for the stand-in ncu to profile. Its argument is a list of steps in JSON; `command` builds it."""

import functools
import json
import os
import socket
import struct
import sys
import time

TRANSPOSE = "transpose(const float *, float *, int)"


def launch(kernel=TRANSPOSE, us=100, blocks=4096, threads=256, times=1):
    return {"kernel": kernel, "us": us, "blocks": blocks, "threads": threads, "times": times}


def transpose_of(cubin, us, times, side=8192):
    """A launch whose binary and arguments the recorder keeps. The cubin is that of one of the zoo's transposes."""
    source, target = 1 << 40, 1 << 41
    return launch(us=us, blocks=(side // 32) ** 2, times=times) | {
        "shape": [side // 32, side // 32, 1, 32, 8, 1],
        "cubin": str(cubin),
        "arguments": struct.pack("<QQi", source, target, side).hex(),
        "allocations": [[source, 4 * side**2], [target, 4 * side**2]],
    }


def command(*steps):
    """Besides launches, a step is a dict of one key: push, pop, say, sleep, exit, signal, fork, touch or dump_env.

    `{"once": path, "first": steps, "later": steps}` tells the first run from later ones, and
    `{"when": [variable, value], "steps": steps}` one process's environment from another's. A push may have a `domain`.
    `{"profiler": "Start"}` calls cudaProfilerStart, and likewise Stop.
    """
    return [sys.executable, "-S", __file__, json.dumps(steps)]


@functools.cache
def _recorder_of(pid):
    from cuda_recorder import Recorder  # only beside this file, and tests import this one from elsewhere

    return Recorder(os.environ["STALLWISE_TIMELINE"])


def record(action, *arguments):
    if "STALLWISE_TIMELINE" in os.environ:
        recorder = _recorder_of(os.getpid())
        getattr(recorder, action)(*arguments)
        recorder.fact("ended", recorder.events)


def submit(step, ranges):
    """Waits until ncu has dealt with the launch, as a real one does."""
    record("launch", step)
    stopped = os.environ.get("STAND_IN_PROFILER") == "Stop"
    if (address := os.environ.get("STAND_IN_NCU_SOCKET")) and not step.get("hidden_from_ncu"):  # as some graph nodes
        with socket.socket(socket.AF_UNIX) as ncu:
            ncu.connect("\0" + address)
            ncu.sendall(json.dumps({**step, "pid": os.getpid(), "ranges": ranges, "stopped": stopped}).encode() + b"\n")
            ncu.recv(1)


def main(steps, ranges):
    for step in steps:
        match step:
            case {"kernel": _, "times": times}:
                for _ in range(times):
                    submit(step, ranges)
            case {"push": name}:
                ranges.append([step.get("domain", ""), name])
                record("push", "@".join(filter(None, ranges[-1])))
            case {"pop": _}:
                ranges.pop()
                record("pop")
            case {"profiler": action}:
                record("call", f"cudaProfiler{action}_v4000")
                os.environ["STAND_IN_PROFILER"] = action
            case {"say": text}:
                print(text, flush=True)
            case {"sleep": seconds}:
                time.sleep(seconds)
            case {"exit": code}:
                sys.exit(code)
            case {"signal": number}:
                os.kill(os.getpid(), number)
            case {"touch": path}:
                with open(path, "a") as file:
                    print(os.getpid(), file=file)
            case {"dump_env": path}:
                with open(path, "w") as file:
                    json.dump({"env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[2:]}, file)
            case {"once": path, "first": first, "later": later}:
                seen = os.path.exists(path)
                main([{"touch": path}, *(later if seen else first)], ranges)
            case {"when": [variable, value], "steps": inner}:
                main(inner if os.environ.get(variable) == value else [], ranges)
            case {"fork": inner}:
                if not os.fork():
                    main(inner, ranges)
                    os._exit(0)
                os.wait()
            case _:
                raise ValueError(step)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), [])

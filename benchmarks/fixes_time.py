"""How long try_fixes takes to judge four switches that do not compile, against the program's own start.

    python benchmarks/fixes_time.py [--switches a,b,c,d] [-- python train.py ...]

The target is three times what the program needs to reach its tenth update, plus 20 s. The default program is
examples/train.py, which needs a GPU to be quick.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stallwise.hosts.local import user_environment
from stallwise.server.api import call

EXAMPLE = Path(__file__).parents[1] / "examples/train.py"
STARTS, EXTRA_S = 3, 20
UNTIL_THE_TENTH_STEP = """
import itertools, os, runpy, signal, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def count(*_, steps=itertools.count(1)):
    if next(steps) == 10:
        torch.cuda.is_available() and torch.cuda.synchronize()
        os.killpg(0, signal.SIGKILL)

register_optimizer_step_post_hook(count)
sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def seconds_to_the_tenth_step(command: list[str]) -> float:
    began = time.monotonic()
    with tempfile.TemporaryFile() as output:
        argv = [command[0], "-c", UNTIL_THE_TENTH_STEP, *command[1:]]
        code = subprocess.call(argv, env=user_environment({}), stdout=output, start_new_session=True)
    if code >= 0:
        sys.exit("The program ended before its tenth update.")
    return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--switches", default="tf32,bf16,channels_last,workers")
    parser.add_argument("command", nargs="*", default=["python", str(EXAMPLE)])
    options = parser.parse_args()
    start_s = seconds_to_the_tenth_step(options.command)
    began = time.monotonic()
    reply = call("try_fixes", {"command": options.command, "switches": options.switches.split(",")})
    took_s, target_s = time.monotonic() - began, STARTS * start_s + EXTRA_S
    print(reply.summary)
    print(f"The tenth step comes after {start_s:.1f} s. The call took {took_s:.1f} s; the target is {target_s:.1f} s.")
    return int(took_s >= target_s)


if __name__ == "__main__":
    sys.exit(main())

"""The examples in `--help`, less the word `stallwise`."""

from stallwise.server.commands.syntax import Syntax

OVERVIEW = [
    "profile-application -- python train.py --epochs 1",
    "try-fixes -- python train.py",
    "diagnose run.ncu-rep",
    "analyze-timeline trace.json.gz --json",
    "benchmark './old 4096' './new 4096' --output stdout",
    "serve",
]
_EXAMPLES = {
    "serve": ["serve", "serve --read-only", "serve --http --port 9000"],
    "skills": ["skills install .claude/skills", "skills install .agents/skills"],
    "profiles": ["profiles", "profiles --prune --keep 200"],
    "selftest": ["selftest", "selftest --launcher 'srun --gpus=1' --output report.json"],
    "detect-gpu": ["detect-gpu", "detect-gpu --launcher 'srun --gpus=1'"],
    "profile-application": [
        "profile-application -- python train.py --epochs 1",
        "profile-application run.ncu-rep",
        "profile-application --function softmax.py:fused --inputs softmax.py:inputs",
    ],
    "analyze-timeline": [
        "analyze-timeline -- python train.py --epochs 1",
        "analyze-timeline trace.json.gz --scope all",
        "analyze-timeline --group-by module -- python train.py",
        "analyze-timeline --load 'python client.py' -- python server.py",
    ],
    "try-fixes": ["try-fixes -- python train.py", "try-fixes --switches bf16 compile -- python train.py --epochs 90"],
    "list-kernels": ["list-kernels run.nsys-rep --top-n 5", "list-kernels -- ./app 4096"],
    "analyze-instruction-hotspots": [
        "analyze-instruction-hotspots run.ncu-rep --listing",
        "analyze-instruction-hotspots --kernel-filter softmax -- ./app 4096",
    ],
    "pc-sampling": ["pc-sampling run.ncu-rep", "pc-sampling --kernel-filter softmax -- ./app 4096"],
    "att-summary": ["att-summary capture/ --view lines", "att-summary --kernel-filter softmax -- ./app 4096"],
    "roofline": [
        "roofline run.ncu-rep --bytes-expr '8*n' --variables n=16777216",
        "roofline -- ./app 4096",
        "roofline --gpu-model h100 --dtype bf16 --flops-expr '2*4096**3' --time-ms 0.2",
    ],
    "diagnose": ["diagnose run.ncu-rep", "diagnose p-0123456789ab --kernel-filter softmax", "diagnose -- ./app 4096"],
    "benchmark": [
        "benchmark './old 4096' './new 4096' --output stdout",
        "benchmark softmax.py:eager softmax.py:fused softmax.py:tiled --inputs softmax.py:inputs",
    ],
    "compare-profiles": [
        "compare-profiles before.ncu-rep after.ncu-rep",
        "compare-profiles p-0123456789ab p-ba9876543210 --fail-if-slower",
    ],
    "write-report": ["write-report run.ncu-rep --output-dir report", "write-report --output-dir report -- ./app 4096"],
    "read-guide": ["read-guide uncoalesced_access", "read-guide slow-model"],
    "wait-for-job": ["wait-for-job j-0123456789ab"],
}


def examples_of(command: str, syntax: Syntax | None = None) -> list[str]:
    """A tool that has none above gets its plainest call."""
    if syntax is None or command in _EXAMPLES:
        return _EXAMPLES[command]
    call = syntax.written({"command": ["python", "train.py"]} if syntax.takes_program else {})
    return [call.removeprefix("stallwise ")]

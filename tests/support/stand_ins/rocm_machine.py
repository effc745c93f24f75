"""The ROCm release and the GPU that the stand-ins play."""

import json
import os
import re
import shlex
import signal
from collections import Counter, namedtuple
from itertools import takewhile
from pathlib import Path

HERE = Path(__file__).parent
Gpu = namedtuple("Gpu", "product units dies wave_size methods requests")
CDNA3 = "REQ HIT MISS BUBBLE EA0_RDREQ EA0_RDREQ_32B EA0_WRREQ EA0_WRREQ_64B"
CDNA2 = "REQ HIT MISS EA_RDREQ EA_RDREQ_32B EA_WRREQ EA_WRREQ_64B"
RDNA = "HIT MISS EA_RDREQ_32B EA_RDREQ_64B EA_RDREQ_128B EA_WRREQ_64B"
GPUS = {
    "gfx908": Gpu("AMD Instinct MI100", 120, 1, 64, [], CDNA2),
    "gfx90a": Gpu("AMD Instinct MI210", 104, 1, 64, ["host_trap"], CDNA2),
    "gfx942": Gpu("AMD Instinct MI300X", 304, 8, 64, ["host_trap", "stochastic"], CDNA3),
    "gfx950": Gpu(
        "AMD Instinct MI350X", 256, 8, 64, ["host_trap", "stochastic"], CDNA3 + " EA0_RDREQ_64B EA0_RDREQ_128B"
    ),
    "gfx1100": Gpu("AMD Radeon RX 7900 XTX", 96, 1, 32, [], RDNA + " EA_RDREQ_96B MC_WRREQ"),
    "gfx1201": Gpu("AMD Radeon RX 9070 XT", 64, 1, 32, ["host_trap"], RDNA + " EA_RDREQ EA_WRREQ"),
}
SDK_VERSIONS = {"6.4.0": "0.6.0", "7.0.0": "1.0.0", "7.2.4": "1.1.0", "7.14.0": "1.3.2"}
SLOTS = {"SQ": 8, "TCC": 4, "TCP": 4, "GL2C": 4, "GRBM": 2}


class Machine:
    """Keywords replace these defaults. It is no dataclass, as importing those would slow every stand-in's start."""

    rocm = "7.0.0"
    arch = "gfx942"
    gpus = 1
    access = True
    decoder = True
    sampler_busy = False  # stochastic sampling is listed, but refused
    slots = {}  # where they differ from SLOTS
    vgprs = {}  # by kernel, where they are not 8
    igpu = ""  # the architecture of an integrated GPU, which has no counters
    listing_error = ""  # with this, --list-avail fails
    hangs_after_abort = False
    counting_hangs = False
    write_s = 0  # how long the files take to write
    spills = True  # if not, nothing shows on disk before a run ends
    spoils = {}  # "huge" or "cut", by a pattern of output files
    calls = ""  # a file that gets each command line

    def __init__(self, **options):
        assert options.keys() <= vars(Machine).keys(), options
        vars(self).update(options)

    @property
    def gpu(self):
        return GPUS[self.arch]

    @property
    def release(self):
        return tuple(map(int, self.rocm.split(".")))

    @property
    def is_rdna(self):
        return self.arch.startswith("gfx1")

    @property
    def traces(self):
        return self.arch != "gfx908"

    def reported_vgprs(self, kernel):
        halves = self.arch == "gfx950" and self.release < (7, 13)
        return self.vgprs.get(kernel, 8) // (2 if halves else 1)

    def surfaced(self):
        """The GPUs that ROCr shows. An entry that names none ends the list."""
        return _filtered(list(range(self.gpus)), os.environ.get("ROCR_VISIBLE_DEVICES"))

    def usable(self):
        """HIP picks among those."""
        chosen = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        return _filtered(self.surfaced(), chosen or None)

    def version_text(self):
        versions = {"version": SDK_VERSIONS[self.rocm], "compiler_version": "11.4", "rocm_version": self.rocm}
        return "\n".join(f"{key:>20}: {value}" for key, value in versions.items())

    def rocminfo_text(self, visible):
        """`visible` is the value of ROCR_VISIBLE_DEVICES."""
        lines = ["\x1b[37mROCk module version 6.14.14 is loaded\x1b[0m"]
        if not self.access:
            return "\n".join([*lines, "\x1b[31mUnable to open /dev/kfd read-write: Permission denied\x1b[0m"])
        agents = [("Some CPU", "Some CPU", "CPU")]
        agents += [(self.arch, self.gpu.product, "GPU")] * len(_filtered(range(self.gpus), visible))
        if self.igpu and visible is None:
            agents.append((self.igpu, "AMD Radeon Graphics", "GPU"))
        for number, (name, product, kind) in enumerate(agents, 1):
            lines += [
                f"*******\nAgent {number}\n*******\n  Name:   {name}  \n  Marketing Name:   {product}  ",
                f"  Vendor Name:   AMD\n  Device Type:   {kind}  \n  Pool Info:\n    Pool 1",
                "      Segment:   GLOBAL; FLAGS: COARSE GRAINED  \n      Size:   67108864(0x4000000) KB",
            ]
        return "\n".join(lines)

    def modes(self):
        """Unit, least and greatest interval, and flags, by method."""
        known = {
            "host_trap": ("time", 512 if self.is_rdna else 1, (1 << 64) - 1, "none"),
            "stochastic": ("cycle", 256, 1 << 31, "interval pow2"),
        }
        return {method: known[method] for method in self.gpu.methods}

    def samples_with(self, method, unit, interval):
        if method not in self.modes() or (self.sampler_busy and method == "stochastic"):
            return False
        own_unit, least, greatest, flags = self.modes()[method]
        whole = flags == "none" or interval.bit_count() == 1
        return unit.removesuffix("s") == own_unit and least <= interval <= greatest and whole

    def hardware_counters(self):
        """The block of each."""
        shader = ["WAVES", "WAVE_CYCLES", "WAIT_ANY", "WAIT_INST_ANY", "BUSY_CYCLES", "INSTS_VALU", "INSTS_SALU"]
        shader += ["INSTS_LDS"]
        cache, requests = "GL2C" if self.is_rdna else "TCC", self.gpu.requests.split()
        vector_cache = []
        if not self.is_rdna:
            vector_cache = ["TOTAL_CACHE_ACCESSES", "TCC_READ_REQ", "TCC_WRITE_REQ", "TOTAL_READ", "TOTAL_WRITE"]
            shader += [
                "INSTS_VMEM_RD",
                "INSTS_VMEM_WR",
                *(f"ACTIVE_INST_{unit}" for unit in ("LDS", "FLAT", "VMEM", "SCA")),
            ]
            shader += ["INSTS", "BUSY_CU_CYCLES", "ACTIVE_INST_VALU", "THREAD_CYCLES_VALU", "VALU_MFMA_BUSY_CYCLES"]
            shader += [f"INSTS_VALU_{op}_F{bits}" for op in ("ADD", "MUL", "FMA", "TRANS") for bits in (16, 32, 64)]
            newer = {"gfx942": ["F8"], "gfx950": ["F8", "F6F4", "XF32"]}.get(self.arch, [])
            shader += [f"INSTS_VALU_MFMA_MOPS_{dtype}" for dtype in ("F16", "BF16", "F32", "F64", "I8", *newer)]
        lds = "SQC" if self.is_rdna else "SQ"
        return {
            "GRBM_GUI_ACTIVE": "GRBM",
            "GRBM_COUNT": "GRBM",
            **{f"SQ_{name}": "SQ" for name in shader},
            **{f"{lds}_LDS_{name}": "SQ" for name in ("BANK_CONFLICT", "IDX_ACTIVE")},
            **{f"{cache}_{name}": cache for name in requests},
            **{f"TCP_{name}": "TCP" for name in vector_cache},
        }

    def derived_counters(self):
        """The expression of each."""
        sums = {
            f"{name}_sum": f"reduce({name},sum)"
            for name in self.hardware_counters()
            if name[:3] in ("TCC", "TCP", "GL2")
        }
        return {**sums, "FETCH_SIZE": f"({'+'.join(name for name in sums if 'RDREQ' in name)})/1024"}

    def offers(self, name):
        return name in self.hardware_counters() or name in self.derived_counters()

    def fits(self, names):
        derived, hardware = self.derived_counters(), self.hardware_counters()
        for _ in range(2):
            names = {word for name in names for word in re.findall(r"\w+", derived.get(name, name))}
        used = Counter(hardware[name] for name in names if name in hardware)
        return all(count <= {**SLOTS, **self.slots}[block] for block, count in used.items())

    def listing(self):
        lines = [f"GPU:0\nNAME:{self.arch}\nconfigs:"]
        for method, values in self.modes().items():
            keys = ("Method", "Unit", "Min_Interval", "Max_Interval", "Flags")
            lines += [f"   {key:20}:\t{value}" for key, value in zip(keys, (method, *values), strict=True)]
        lines += [f"GPU:0\nName:{self.arch}"]
        for key, counters in (("Block", self.hardware_counters()), ("Expression", self.derived_counters())):
            lines += [f"{'Counter_Name':20}:\t{name}\n{key:20}:\t{value}\n" for name, value in counters.items()]
        if self.igpu:
            lines += [f"GPU:1\nName:{self.igpu}"]
        return "\n".join(lines).replace("Counter_Name", "counter_name" if self.release < (7, 1) else "Counter_Name")

    def install(self, folder):
        """Puts both programs in a folder, and returns the environment in which they play this machine."""
        # Only tests come here, and the stand-ins import this file from beside it.
        from support.stand_ins.rocprofv3_options import parser_of
        from support.stand_ins.scripts import answering, python, write_script

        folder.mkdir(parents=True, exist_ok=True)
        self.calls = str(folder / "calls.jsonl")
        Path(self.calls).touch()
        answers = {"--version": self.version_text(), "--help": parser_of(self.release).format_help()}
        if not self.listing_error:
            answers["--list-avail"] = self.listing()
        if self.decoder:
            answers["--att --echo -- true"] = "command: ['true']"
        own = f"export STAND_IN_INSTALL={shlex.quote(str(folder))}"
        write_script(folder / "rocprofv3", own, answering(answers, python(HERE / "rocprofv3")))
        rocminfo, plain = python(HERE / "rocminfo"), {"": self.rocminfo_text(None)} if self.access else {}
        write_script(
            folder / "rocminfo", f'[ "${{ROCR_VISIBLE_DEVICES+set}}" ] && {rocminfo}', answering(plain, rocminfo)
        )
        return {"PATH": str(folder), "STAND_IN_ROCM": json.dumps(vars(self))}

    def runs(self):
        """The command lines so far that started a program."""
        calls = map(json.loads, Path(self.calls).read_text().splitlines())
        return [words for words in calls if "--" in words and "--echo" not in words]


def _filtered(gpus, entries):
    if entries is None:
        return gpus
    names = {str(place): gpu for place, gpu in enumerate(gpus)} | {f"GPU-{gpu:016x}": gpu for gpu in gpus}
    return [names[entry] for entry in takewhile(names.__contains__, entries.split(","))]


def from_environment():
    return Machine(**json.loads(os.environ.get("STAND_IN_ROCM", "{}")))


def pass_on_termination(child):
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())


def die_by(number):
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)

"""What each SASS opcode is, from Volta to Blackwell."""

from stallwise.schemas.counters import Pipe
from stallwise.schemas.isa import OpKind, Space

_BY_KIND: dict[OpKind, str] = {
    "load": "LD LDG LDL LDS LDSM LDC LDCU ULDC LDGSTS LDGMC LDTM LDT UTMALDG UBLKCP UTMAPF UBLKPF UTCCP "
    "TEX TLD TLD4 TXD TXQ TMML SULD",
    "store": "ST STG STL STS STSM STAS STTM STT UTMASTG SUST",
    "atomic": "ATOM ATOMG ATOMS RED REDG REDAS UTMAREDG UBLKRED SUATOM SURED",
    "fp16": "HADD2 HADD2_32I HMUL2 HMUL2_32I HFMA2 HFMA2_32I HMNMX2 VHMNMX",
    "fp32": "FADD FADD2 FADD32I FMUL FMUL2 FMUL32I FFMA FFMA2 FFMA32I FMNMX FMNMX3 FSWZADD FHADD FHFMA "
    "UFADD UFMUL UFFMA UFMNMX",
    "fp64": "DADD DMUL DFMA DSETP DMNMX",
    "integer": "IADD IADD3 IADD32I IMAD IMUL IMUL32I IABS IMNMX IDP IDP4A ISCADD ISCADD32I ISETP LEA LOP LOP3 LOP32I "
    "PLOP3 PSETP SHF SHL SHR SGXT BMSK BREV FLO POPC PRMT SEL FSEL FSET FSETP HSET2 HSETP2 QSPC "
    "VIADD VIADDMNMX VIMNMX VIMNMX3 VABSDIFF VABSDIFF4 UIADD3 UIMAD UIABS UIMNMX UISETP ULEA ULOP ULOP3 ULOP32I "
    "UPLOP3 UPSETP USHF USHL USHR USGXT UBMSK UBREV UFLO UPOPC UPRMT USEL UCLEA UFSEL UFSET UFSETP UVIADD UVIMNMX",
    "convert": "F2F F2FP F2I F2IP I2F I2FP I2I I2IP FRND UF2F UF2FP UF2I UF2IP UI2F UI2FP UI2I UI2IP UFRND",
    "special": "MUFU FCHK",
    "matrix": "HMMA IMMA DMMA BMMA QMMA OMMA HGMMA IGMMA QGMMA BGMMA UTCHMMA UTCIMMA UTCQMMA UTCOMMA",
    "shuffle": "SHFL VOTE VOTEU MATCH REDUX CREDUX MOVM ELECT",
    "move": "MOV MOV32I UMOV S2R S2UR CS2R CS2UR R2UR P2R R2P UP2UR UR2UP B2R R2B BMOV LEPC ULEPC RPCMOV",
    "branch": "BRA BRX BRXU JMP JMX JMXU BSSY BSYNC BREAK WARPSYNC",
    "call": "CALL",
    "return": "RET",
    "barrier": "BAR UCGABAR_WAIT",
    "wait": "DEPBAR LDGDEPBAR WARPGROUP SYNCS ARRIVES UTMACMDFLUSH UTCBAR UCGABAR_ARV ACQBULK",
    "fence": "MEMBAR FENCE ERRBAR CGAERRBAR CCTL CCTLL CCTLT UCCTL UTMACCTL",
    "exit": "EXIT KILL",
}
_BY_SPACE: dict[Space, str] = {
    "global": "LDG STG ATOMG RED REDG LDGSTS LDGMC UTMALDG UTMASTG UTMAREDG UTMAPF UBLKCP UBLKPF UBLKRED",
    "local": "LDL STL",
    "shared": "LDS LDSM STS STSM STAS ATOMS REDAS LDTM LDT STTM STT UTCCP",  # with tensor memory, also on the chip
    "constant": "LDC LDCU ULDC",
    "generic": "LD ST ATOM",
    "texture": "TEX TLD TLD4 TXD TXQ TMML SULD SUST SUATOM SURED",
}
KINDS = {name: kind for kind, names in _BY_KIND.items() for name in names.split()}
SPACES = {name: space for space, names in _BY_SPACE.items() for name in names.split()}
# The pipe that an opcode keeps busy: by its name, or else by its kind. Uniform opcodes have a pipe that is never full.
PIPES: dict[str, Pipe] = {
    **dict.fromkeys(("IMAD", "IMUL", "IDP", "VIADD"), "fp32"),
    **dict.fromkeys(("FMNMX", "MOV", "F2FP", "I2FP", "P2R", "R2P", "CS2R"), "integer"),
    **dict.fromkeys(("MUFU", "F2F", "F2I", "I2F", "FRND", "FLO", "POPC", "BREV"), "special"),
    "SHFL": "load_store",
    **{name: "load_store" for name, space in SPACES.items() if space != "constant"},
}
PIPES_OF_KINDS: dict[OpKind, Pipe] = {
    "fp32": "fp32",
    "fp16": "fp16",
    "fp64": "fp64",
    "integer": "integer",
    "matrix": "matrix",
}

# Results that take a varying time without leaving the SM, and so are awaited on the short scoreboard.
SHORT_SCOREBOARD = frozenset(
    {"MUFU", "FCHK", "F2F", "F2I", "I2F", "I2I", "FRND", "FLO", "POPC", "BREV", "SHFL", "MATCH", "REDUX", "MOVM"}
    | {"S2R", "S2UR", "R2UR", "B2R", "BMOV", "LDC", "LDCU", "DMMA"}
)
FUSED = frozenset({"FFMA", "FFMA2", "FFMA32I", "FHFMA", "UFFMA", "DFMA", "HFMA2", "HFMA2_32I"})
PREDICATE_PACKING = frozenset({"P2R", "R2P"})  # the last operand is a mask of the predicates
# Of no kind, and with no bearing on what runs or on any address.
INERT = frozenset({"NOP", "YIELD", "NANOSLEEP", "ENDCOLLECTIVE", "USETMAXREG", "USETSHMSZ", "PREEXIT", "PMTRIG", "BPT"})
JUMPS = frozenset({"BRA", "BRX", "BRXU", "JMP", "JMX", "JMXU"})
WARPGROUP_MATRIX = frozenset({"HGMMA", "IGMMA", "QGMMA", "BGMMA"})
BULK_COPIES = frozenset({"UTMALDG", "UTMASTG", "UTMAREDG", "UTMAPF", "UBLKCP", "UBLKPF", "UBLKRED", "UTCCP"})

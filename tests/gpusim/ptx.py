"""Decodes the PTX of one Triton kernel into the instructions that machine/ executes."""

import ctypes
import re
from pathlib import Path

MACHINE = Path(__file__).with_name("machine")


def _enum(name: str) -> dict[str, int]:
    members = re.search(rf"enum {name} {{(.*?)}}", (MACHINE / "state.h").read_text(), re.S)[1]
    return {member.lower(): k for k, member in enumerate(re.findall(r"\w+", members))}


OPS, KINDS = _enum("Op"), _enum("Kind")
SPECIAL = ["%tid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid"]
# A bit for each of less, equal, greater and unordered.
COMPARISONS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6, "num": 7, "nan": 8}
COMPARISONS |= {"lo": 1, "ls": 3, "hi": 4, "hs": 6}
COMPARISONS |= {name + "u": COMPARISONS[name] | 8 for name in ("lt", "eq", "le", "gt", "ne", "ge")}
TYPE = re.compile(r"pred|([bsuf]|bf)(8|16|32|64)(x2)?")
UNDEFINED = 0x7FF8_7FC0_7FC0_7FC0  # NaN in every float type


class Instr(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("op", "kind", "bits", "from_kind", "from_bits", "mode")),
        *((name, ctypes.c_int) for name in ("guard", "negated", "free", "line", "n")),
        ("d", ctypes.c_int * 8),
        ("s", ctypes.c_int * 8),
        ("pad", ctypes.c_int),
        ("offset", ctypes.c_int64),
    ]


COUNTS = ("launches", "programs", "instructions", "loaded_sectors", "stored_sectors")


class Kernel(ctypes.Structure):
    _fields_ = [
        ("code", ctypes.POINTER(Instr)),
        ("initial", ctypes.POINTER(ctypes.c_uint64)),
        ("param_bytes", ctypes.POINTER(ctypes.c_int)),
        *((name, ctypes.c_int) for name in ("registers", "params", "threads", "pad")),
        *((name, ctypes.c_uint64) for name in COUNTS),
    ]


def _type(name: str) -> tuple[int, int]:
    if name == "pred":
        return KINDS["unsigned"], 1
    letters, bits, _ = TYPE.fullmatch(name).groups()
    return KINDS[{"b": "unsigned", "u": "unsigned", "s": "signed"}.get(letters, letters + bits)], int(bits)


def _constant(operand: str) -> int:
    """What an operand's register holds at the start. Literals get registers too."""
    if operand == "global_smem":
        return 0
    if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,}", operand):
        return int(operand[2:], 16)
    if re.fullmatch(r"%[a-z]+\d+|[A-Za-z_]\w*", operand):
        return UNDEFINED
    return int(operand.rstrip("U"), 0) % 2**64  # raises for a special register that is not simulated


class _Decoder:
    def __init__(self, params: list[str]) -> None:
        self.params, self.code, self.jumps = params, [], []
        self.registers, self.initial = {name: k for k, name in enumerate(SPECIAL)}, [0] * len(SPECIAL)
        self.line, self.guard = 0, ""

    def register(self, operand: str) -> int:
        if operand not in self.registers:
            self.registers[operand] = len(self.initial)
            self.initial.append(_constant(operand))
        return self.registers[operand]

    def emit(self, op: str, kind: str, outs: list[str], ins: list[str], **fields: int) -> None:
        instr = Instr(OPS[op], *_type(kind), line=self.line, negated="!" in self.guard, **{"n": len(outs), **fields})
        instr.guard = self.register(self.guard.lstrip("!")) if self.guard else 0
        instr.d[: len(outs)], instr.s[: len(ins)] = [*map(self.register, outs)], [*map(self.register, ins)]
        self.code.append(instr)

    def statement(self, opcode: str, text: str) -> None:
        """Raises `KeyError` for an instruction or a modifier that the machine lacks."""
        name, *flags = opcode.split(".")
        groups = [re.findall(r"[^\s,{}\[\]+]+", group) for group in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", text)]
        types = [flag for flag in flags if TYPE.fullmatch(flag)] or ["b32"]
        if "sat" in flags or "|" in text or "cc" in flags:
            raise KeyError(opcode)
        if name in ("ld", "st", "ldmatrix", "stmatrix", "atom", "red"):
            return self.memory(name, flags, types[0], groups)
        kind, outs, ins = types[0], groups[0] if groups else [], [operand for group in groups[1:] for operand in group]
        if kind.endswith("x2"):
            return self.pair(name, flags, types, outs, ins)

        def which(*options: str) -> int:
            return next((k for k, option in enumerate(options) if option in flags), 0)

        fields = {}
        match name:
            case "mov" | "cvta":
                name = "unpack" if len(outs) > 1 else "pack" if len(ins) > 1 else "mov"
                fields = {"free": 1, "n": max(len(outs), len(ins))}
            case "cvt":
                from_kind, from_bits = _type(types[1])
                fields = {"from_kind": from_kind, "from_bits": from_bits, "mode": which("", "rni", "rzi", "rmi", "rpi")}
                fields["free"] = max(from_kind, _type(kind)[0]) <= KINDS["signed"]
            case "setp" if len(ins) == 2:
                fields = {"mode": COMPARISONS[flags[0]]}
            case "mul" if "hi" in flags:
                name = "mulhi"
            case "min" | "max" if len(ins) == 2:
                fields = {"mode": "NaN" in flags}
            case "shf" if "wrap" in flags:
                fields = {"mode": "l" in flags}
            case "shfl":
                fields = {"mode": which("up", "down", "bfly", "idx")}
            case "vote":
                fields = {"mode": which("ballot", "any", "all")}
            case "redux" if "abs" not in flags and "NaN" not in flags:
                fields = {"mode": OPS[flags[1]]}
            case "bra":
                self.jumps.append((len(self.code), outs.pop()))
            case "bar" | "barrier" | "fence" | "membar":
                name, outs, ins = "bar" if name.startswith("bar") and "warp" not in flags else "nop", [], []
            case "setp" | "min" | "max" | "shf" | "redux":
                raise KeyError(opcode)
            case "mad" if "hi" in flags or kind[0] == "f":
                raise KeyError(opcode)
        self.emit(name, kind, outs, ins, **fields)

    def pair(self, name: str, flags: list[str], types: list[str], outs: list[str], ins: list[str]) -> None:
        """An instruction on two packed floats, as two on single ones."""
        opcode = ".".join([name, *(flag.removesuffix("x2") for flag in flags)])
        packed = f"b{2 * _type(types[0])[1]}"
        if name == "cvt":
            halves = [[ins[1]], [ins[0]]]
        else:
            halves = [[f"half{half}_{k}" for k in range(len(ins))] for half in range(2)]
            for k, operand in enumerate(ins):
                self.emit("unpack", packed, [halves[0][k], halves[1][k]], [operand], free=1)
        for half in range(2):
            self.statement(opcode, ", ".join([f"half{half}", *halves[half]]))
        self.code[-1].free = 1
        self.emit("pack", packed, outs, ["half0", "half1"], n=2, free=1)

    def memory(self, name: str, flags: list[str], kind: str, groups: list[list[str]]) -> None:
        if name == "red":
            name, groups = "atom", [["_"], *groups]
        values, address = groups[1::-1] if name.startswith("st") else groups[:2]
        base, offset = address[0], int(address[1], 0) if address[1:] else 0
        if "local" in flags or "const" in flags:
            raise KeyError(name)
        if "param" in flags:
            self.emit("param", kind, values, [], mode=self.params.index(base), offset=offset, free=1)
        elif name == "atom":
            action = next(flag for flag in flags if flag in ("add", "min", "max", "and", "or", "xor", "exch", "cas"))
            self.emit(name, kind, values, [base, *groups[2]], mode=OPS[action.replace("exch", "mov")], offset=offset)
        else:
            mode = "trans" in flags if "matrix" in name else any(flag.startswith("shared") for flag in flags)
            self.emit(name, kind, values, [base], mode=mode, offset=offset)


def decode(ptx: str) -> Kernel:
    """Raises `NotImplementedError`, with the line, for an instruction that is not simulated."""
    params = re.findall(r"\.param \.[a-z]+(\d+)[^,\n]*\s(\w+),?$", ptx[ptx.index(".entry") :], re.M)
    decoder, labels, inside = _Decoder([name for _, name in params]), {}, False
    for number, line in enumerate(ptx.splitlines(), 1):
        decoder.line, text = number, line.split("//")[0].strip()
        if text.startswith("$L__func_end"):
            break
        inside |= text.startswith("$L__func_begin")
        for statement in text.split(";") if inside and not text.startswith((".loc", ".pragma")) else []:
            if label := re.fullmatch(r"([$\w]+):", statement):
                labels[label[1]] = len(decoder.code)
            elif found := re.fullmatch(r"[\s{}]*(?:@(\S+)\s+)?([a-z]\S*)\s*(.*)", statement):
                decoder.guard = found[1] or ""
                try:
                    decoder.statement(found[2], found[3])
                except (KeyError, ValueError) as error:
                    raise NotImplementedError(f"gpusim lacks PTX line {decoder.line}: {text}") from error
    for at, label in decoder.jumps:
        decoder.code[at].mode = labels[label]
    code, initial = decoder.code, decoder.initial
    return Kernel(
        (Instr * len(code))(*code),
        (ctypes.c_uint64 * len(initial))(*initial),
        (ctypes.c_int * len(params))(*(int(bits) // 8 for bits, _ in params)),
        len(initial),
        len(params),
        int(re.search(r"\.reqntid (\d+)", ptx)[1]),
    )

"""Turns a kernel's PTX into host code for one thread, which `scheduler` can stop and resume.

So the tests run what the compiler made of the kernel, with Numba's typing, the rounding of each
instruction and the layout of the parameters. An instruction that is not known here is an error.
"""

import re
from itertools import count

from llvmlite import binding

from tests.support.cuda import scheduler
from tests.support.cuda.scheduler import MAILBOX, RESERVED

_SPECIAL = {
    "%tid.x": scheduler.THREAD,
    "%ctaid.x": scheduler.BLOCK_X,
    "%ctaid.y": scheduler.BLOCK_Y,
    "%nctaid.x": scheduler.GRID_X,
    "%nctaid.y": scheduler.GRID_Y,
}
_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
_TYPE = re.compile(r"[bsuf](8|16|32|64)|pred")
_QUICK_ROOT = "sqrt", "approx", "ftz", "f32"  # computed exactly here
_PLAIN = {"add", "sub", "mul", "and", "or", "xor"}
_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fma", "min": "minnum", "max": "maxnum"}
_INTEGER_FUNCTIONS = {"popc": "ctpop", "clz": "ctlz", "abs": "abs"}
_WARP_OPERATIONS = {
    "shfl.sync.idx.b32": scheduler.SHUFFLE,
    "shfl.sync.bfly.b32": scheduler.BUTTERFLY,
    "vote.sync.ballot.b32": scheduler.BALLOT,
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16": scheduler.READ_FRAGMENT,
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": scheduler.MULTIPLY_16,
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": scheduler.MULTIPLY_8,
}
_WARPGROUP_PRODUCT = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.f16\.f16"
_ORDERINGS = {"membar.gl", "wgmma.fence.sync.aligned"}  # only one thread runs at a time
_STATEMENTS = {
    "bar.sync": scheduler.BARRIER,
    "bar.warp.sync": scheduler.WARP_BARRIER,
    "cp.async.cg.shared.global": scheduler.COPY,
    "cp.async.commit_group": scheduler.COMMIT,
    "cp.async.wait_group": scheduler.WAIT,
    "fence.proxy.async.shared::cta": scheduler.PROXY_FENCE,
    "wgmma.commit_group.sync.aligned": scheduler.GROUP_COMMIT,
    "wgmma.wait_group.sync.aligned": scheduler.GROUP_WAIT,
}


def _bits(kind):
    return 1 if kind == "pred" else int(kind[1:])


def _llvm(kind):
    return _FLOATS.get(kind) or f"i{_bits(kind)}"


def _elements(operand):
    return operand.strip("{}").replace(" ", "").split(",")


class Program:
    """`address` is that of step(registers, parameters, state), which returns why it has stopped."""

    def __init__(self, ptx):
        head, body = re.sub(r"//.*", "", ptx).split(".entry", 1)[1].split("{", 1)
        parameters = re.findall(r"\.param \.[a-z](\d+)[^_]* (\w+)", head)
        self.parameter_bytes = [int(bits) // 8 for bits, _ in parameters]
        self.threads = int(re.search(r"\.maxntid (\d+)", head)[1])
        self._parameters = [name for _, name in parameters]
        self._slots, self._names, self._stops = dict(_SPECIAL), count(), 0
        self._lines, self._declared = [], set()
        for statement in re.findall(r"[\w$]+:(?!:)|[^;\s{}][^;]*;", body):
            self._statement(statement[:-1].strip(), is_label=statement.endswith(":"))
        self.registers = RESERVED + len(self._slots)
        self._engine = self._compile()
        self.address = self._engine.get_function_address("step")

    def _compile(self):
        cases = " ".join(f"i64 {stop}, label %resume{stop}" for stop in range(1, self._stops + 1))
        text = "\n".join(
            [
                *self._declared,
                "define i64 @step(ptr %registers, ptr %parameters, i64 %state) {",
                "%at = load i64, ptr %registers",
                f"switch i64 %at, label %start [{cases}]",
                "start:",
                *self._lines,
                "unreachable }",
            ]
        )
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=0, jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
        engine.finalize_object()
        return engine

    def _emit(self, text):
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {text}")
        return name

    def _call(self, name, kind, *values, flag=False):
        type_ = _llvm(kind)
        function = f"@llvm.{name}.{kind if kind in _FLOATS else type_}"
        arguments = [f"{type_} {value}" for value in values] + ["i1 false"] * flag
        listed = ", ".join(argument.split()[0] for argument in arguments)
        self._declared.add(f"declare {type_} {function}({listed})")
        return self._emit(f"call {type_} {function}({', '.join(arguments)})")

    def _slot(self, register):
        if not isinstance(register, int):
            assert re.fullmatch(r"%?[a-z_]+\d*", register) or register in _SPECIAL, register
            register = self._slots.setdefault(register, RESERVED + len(self._slots))
        return self._emit(f"getelementptr i64, ptr %registers, i64 {register}")

    def _read(self, operand, kind):
        if operand == "block_memory":
            return "0"
        if isinstance(operand, int) or not re.match(r"-?\d", operand):
            return self._emit(f"load {_llvm(kind)}, ptr {self._slot(operand)}")
        number = (
            int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
        )
        number &= (1 << _bits(kind)) - 1
        return f"bitcast (i{_bits(kind)} {number} to {_llvm(kind)})" if kind in _FLOATS else number

    def _resized(self, value, kind, bits):
        if bits == _bits(kind):
            return value
        change = "trunc" if bits < _bits(kind) else "sext" if kind[0] == "s" else "zext"
        return self._emit(f"{change} {_llvm(kind)} {value} to i{bits}")

    def _write(self, register, kind, value):
        if kind not in _FLOATS:
            value, kind = self._resized(value, kind, 64), "b64"
        if register != "_":
            self._lines.append(f"store {_llvm(kind)} {value}, ptr {self._slot(register)}")

    def _address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        if re.fullmatch(r"%r\d+", base):
            return self._resized(
                self._emit(f"add i32 {self._read(base, 'u32')}, {offset or 0}"), "u32", 64
            )
        return self._emit(f"add i64 {self._read(base, 'u64')}, {offset or 0}")

    def _pointer(self, operand, words, size, writes, is_atomic=False):
        if "param" in words:
            index = self._parameters.index(operand.strip("[]"))
            return self._emit(f"getelementptr i64, ptr %parameters, i64 {index}")
        (space,) = {"global", "shared"} & set(words)
        access = (scheduler.SHARED_READ if space == "shared" else scheduler.GLOBAL_READ) + writes
        if is_atomic and space == "shared":
            access = scheduler.SHARED_ATOMIC
        located = self._emit(
            f"call i64 inttoptr (i64 {scheduler.locate.address} to ptr)"
            f"(i64 %state, i64 {access}, i64 {self._address(operand)}, i64 {size})"
        )
        return self._emit(f"inttoptr i64 {located} to ptr")

    def _label(self, name):
        self._lines += [f"br label %{name}", f"{name}:"]

    def _stop(self, reason):
        self._stops += 1
        place = -1 if reason == scheduler.EXIT else self._stops
        self._lines += [f"store i64 {place}, ptr %registers", f"ret i64 {reason}"]
        self._lines.append(f"resume{self._stops}:")

    def _statement(self, text, is_label):
        if is_label:
            return self._label(text)
        if text.startswith((".reg", ".pragma")):
            return None
        negated, guard, name, rest = re.fullmatch(
            r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL
        ).groups()
        operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
        if guard is None:
            return self._instruction(name, operands)
        then, skip = (f"b{next(self._names)}" for _ in range(2))
        targets = f"label %{skip}, label %{then}" if negated else f"label %{then}, label %{skip}"
        self._lines += [f"br i1 {self._read(guard, 'pred')}, {targets}", f"{then}:"]
        self._instruction(name, operands)
        return self._label(skip)

    def _instruction(self, name, operands):
        operation, *words = name.split(".")
        kinds = [word for word in words if _TYPE.fullmatch(word)]
        if name in _WARP_OPERATIONS or name in _STATEMENTS:
            self._request(name, operands)
        elif shape := re.fullmatch(_WARPGROUP_PRODUCT, name):
            self._multiply_in_warpgroup(int(shape[1]), *operands)
        elif operation == "bra":
            self._lines += [f"br label %{operands[0]}", f"b{next(self._names)}:"]
        elif operation == "ret":
            self._stop(scheduler.EXIT)
        elif operation in ("ld", "st"):
            self._move(operation == "st", words, kinds[0], operands)
        elif operation in ("atom", "red"):
            self._atomic(words, kinds[0], *operands[::-1])
        elif operation == "mov" and "{" in operands[0] + operands[1]:
            self._repack(_bits(kinds[0]), *operands)
        elif operation == "cvt":
            self._write(operands[0], kinds[0], self._converted(operands[1], words, *kinds))
        elif name not in _ORDERINGS:
            self._write(operands[0], *self._computed(operation, words, kinds[0], operands[1:]))

    def _request(self, name, operands):
        results = _elements(operands.pop(0)) if name in _WARP_OPERATIONS else []
        for place, operand in enumerate(part for each in operands for part in _elements(each)):
            if operand.startswith("["):
                self._write(MAILBOX + place, "u64", self._address(operand))
            else:
                self._write(MAILBOX + place, "u32", self._read(operand, "u32"))
        self._stop((_WARP_OPERATIONS | _STATEMENTS)[name])
        for place, register in enumerate(results):
            self._write(register, "u32", self._read(MAILBOX + place, "u32"))

    def _multiply_in_warpgroup(self, columns, sums, a, b, *modes):
        assert modes == ("1", "1", "1", "0", "0")  # it adds, negates nothing, and both are K-major
        self._write(scheduler.COLUMNS, "u64", columns)
        for place, descriptor in enumerate((a, b)):
            self._write(MAILBOX + place, "u64", self._read(descriptor, "u64"))
        for place, register in enumerate(_elements(sums)):
            self._write(MAILBOX + 2 + place, "u32", self._read(register, "u32"))
        self._stop(scheduler.GROUP_MULTIPLY)
        for place, register in enumerate(_elements(sums)):
            self._write(register, "u32", self._read(MAILBOX + place, "u32"))

    def _move(self, stores, words, kind, operands):
        address, registers = operands if stores else operands[::-1]
        registers, type_ = _elements(registers), _llvm(kind)
        start = self._pointer(address, words, len(registers) * _bits(kind) // 8, stores)
        for place, register in enumerate(registers):
            pointer = self._emit(f"getelementptr {type_}, ptr {start}, i64 {place}")
            if stores:
                self._lines.append(f"store {type_} {self._read(register, kind)}, ptr {pointer}")
            else:
                self._write(register, kind, self._emit(f"load {type_}, ptr {pointer}"))

    def _atomic(self, words, kind, operand, address, result="_"):
        pointer = self._pointer(address, words, _bits(kind) // 8, True, is_atomic=True)
        old = self._emit(f"load {_llvm(kind)}, ptr {pointer}")
        self._write(MAILBOX, kind, old)
        modes = ["rn", kind] if kind in _FLOATS else [kind]
        _, new = self._computed(words[1], modes, kind, [MAILBOX, operand])
        self._lines.append(f"store {_llvm(kind)} {new}, ptr {pointer}")
        self._write(result, kind, old)

    def _repack(self, bits, target, source):
        parts = _elements(target if "{" in target else source)
        whole, part = f"b{bits}", f"b{bits // len(parts)}"
        value = self._read(source, whole) if "{" in target else 0
        for place, register in enumerate(parts):
            shift = place * _bits(part)
            if "{" in target:
                shifted = self._emit(f"lshr i{bits} {value}, {shift}")
                self._write(register, part, self._resized(shifted, whole, _bits(part)))
            else:
                wide = self._resized(self._read(register, part), part, bits)
                value = self._emit(
                    f"or i{bits} {value}, {self._emit(f'shl i{bits} {wide}, {shift}')}"
                )
        if "{" in source:
            self._write(target, whole, value)

    def _converted(self, operand, words, to, of):
        assert set(words) <= {to, of, "rn", "rzi"}, words
        value = self._read(operand, of)
        if to in _FLOATS and of in _FLOATS:
            change = "fpext" if _bits(to) > _bits(of) else "fptrunc"
        elif to in _FLOATS or of in _FLOATS:
            change = f"{of[0]}itofp" if to in _FLOATS else f"fpto{to[0]}i"
        else:
            return self._resized(value, of, _bits(to))
        return self._emit(f"{change} {_llvm(of)} {value} to {_llvm(to)}")

    def _computed(self, operation, words, kind, operands):
        """The kind and the value of an arithmetic instruction's result."""
        type_ = _llvm(kind)
        if operation == "selp":
            a, b, condition = map(self._read, operands, (kind, kind, "pred"))
            return kind, self._emit(f"select i1 {condition}, {type_} {a}, {type_} {b}")
        if operation in ("mov", "cvta"):
            assert operation == "mov" or "global" in words, words
            return kind, self._read(operands[0], kind)
        if operation == "setp":
            a, b = (self._read(operand, kind) for operand in operands)
            return "pred", self._emit(f"{_comparison(words[0], kind)} {type_} {a}, {b}")
        if kind in _FLOATS:
            return kind, self._of_floats(operation, words, kind, operands)
        if operation in ("mul", "mad"):
            return self._product(words[0], kind, operands)
        if operation in ("shl", "shr", "bfe", "bfi"):
            return kind, self._shifted(operation, kind, operands)
        values, sign = [self._read(operand, kind) for operand in operands], kind[0]
        if operation in ("not", "neg"):
            operation, values = (
                ("xor", [-1, *values]) if operation == "not" else ("sub", [0, *values])
            )
        if name := _INTEGER_FUNCTIONS.get(operation):
            return kind, self._call(name, kind, *values, flag=operation != "popc")
        if operation in ("min", "max"):
            return kind, self._call(sign + operation, kind, *values)
        if operation in ("div", "rem"):  # a GPU does not trap on a zero
            is_zero = self._emit(f"icmp eq {type_} {values[1]}, 0")
            values[1] = self._emit(f"select i1 {is_zero}, {type_} 1, {type_} {values[1]}")
            operation = sign + operation
        else:
            assert operation in _PLAIN and words == [kind], (operation, words)
        return kind, self._emit(f"{operation} {type_} {values[0]}, {values[1]}")

    def _of_floats(self, operation, words, kind, operands):
        values, type_ = [self._read(operand, kind) for operand in operands], _llvm(kind)
        assert set(words) <= {"rn", kind} or (operation, *words) == _QUICK_ROOT, words
        if operation in _FLOAT_FUNCTIONS:
            return self._call(_FLOAT_FUNCTIONS[operation], kind, *values)
        if operation == "neg":
            return self._emit(f"fneg {type_} {values[0]}")
        assert "rn" in words, f"the assembler is free to fuse {operation}.{kind}"
        if operation == "rcp":
            operation, values = "div", ["1.0", *values]
        return self._emit(f"f{operation} {type_} {values[0]}, {values[1]}")

    def _product(self, part, kind, operands):
        bits = _bits(kind)
        wide = f"{kind[0]}{2 * bits}"
        a, b = (self._resized(self._read(each, kind), kind, 2 * bits) for each in operands[:2])
        value = self._emit(f"mul i{2 * bits} {a}, {b}")
        if part == "hi":
            value = self._emit(f"lshr i{2 * bits} {value}, {bits}")
        kind, value = (wide, value) if part == "wide" else (kind, self._resized(value, wide, bits))
        for addend in operands[2:]:
            value = self._emit(f"add {_llvm(kind)} {value}, {self._read(addend, kind)}")
        return kind, value

    def _shifted(self, operation, kind, operands):
        """Computed in 128 bits, since PTX allows shifts by the whole width and more."""
        value = self._resized(self._read(operands[0], kind), kind, 128)
        amount = self._read(operands[2 if operation == "bfi" else 1], "u32")
        amount = self._resized(self._call("umin", "u32", amount, 64), "u32", 128)
        direction = "shl" if operation in ("shl", "bfi") else "ashr"
        value = self._emit(f"{direction} i128 {value}, {amount}")
        if operation == "bfe":
            spare = 128 - int(operands[2])
            value = self._emit(f"shl i128 {value}, {spare}")
            value = self._emit(f"{'ashr' if kind[0] == 's' else 'lshr'} i128 {value}, {spare}")
        elif operation == "bfi":
            mask = ((1 << int(operands[3])) - 1) << int(operands[2])
            base = self._resized(self._read(operands[1], kind), kind, 128)
            kept = self._emit(f"and i128 {base}, {~mask}")
            value = self._emit(f"or i128 {kept}, {self._emit(f'and i128 {value}, {mask}')}")
        return self._resized(value, "b128", _bits(kind))


def _comparison(order, kind):
    if kind in _FLOATS:
        special = {"nan": "uno", "num": "ord"}.get(order)
        return f"fcmp {special or ('u' + order[:2] if order.endswith('u') else 'o' + order)}"
    sign = "" if order in ("eq", "ne") else "s" if kind[0] == "s" else "u"
    return f"icmp {sign}{_ORDERS.get(order, order)}"

"""Lists where a launch loads and stores, from its kernel's CUDA source.

nvFuser writes a statement to a line or a few, opens a block at a line's end, and gives each index variable one value.
A statement that touches memory in any way that is not known here makes the kernel unsafe.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from explorer.execute.nvfuser.safety.expressions import Address, Condition, Scope
from explorer.execute.nvfuser.safety.integers import Sum, ranging
from explorer.execute.nvfuser.safety.memory import Buffer, Call, UnsafeKernel, item_bytes

_SHARED_ALIGNMENT = 128
_NOT_CODE = re.compile(r'//(?! Allocate global).*|#pragma.*|/\*.*?\*/|\[\]\([^)]*\) \{[^}]*\}|"[{}]\\n"')
_AS_VOLATILE = re.compile(r"\*\(volatile [\w:<>]+\*\)&")
_GENERATOR_STATE = re.compile(r"\((ptr\d+) == nullptr\) \? \w+ : \(+\*\1\)")  # torch's own, under a CUDA graph
_IF = re.compile(r"(\} else )?if \((.*)\) \{")
_FOR = re.compile(r"for ?\(\w+ (\w+) = (.*); \1 < (.*); (?:\+\+\1|\1 \+= (\d+))\) \{")
_ARRAY = re.compile(r"Array<(.+), (\d+)(?:LL)?, (\d+)> (\w+);")
_ALIAS = re.compile(r"auto& (\w+) = (?:(\w+)|\*reinterpret_cast<Array<(.+), \d+(?:LL)?, \d+>\*>\(&(\w+)\));")
_SHARED = re.compile(r"(\S+)\* (\w+) = reinterpret_cast<.*?>\(array \+ (.*)\);")
_DECLARATION = re.compile(r"\S+ (\w+);")
_ASSIGNMENT = re.compile(r"(const unsigned )?([a-z_]\w*) (\S*)= (.*);")
_VECTOR_MOVE = re.compile(r"load(?:Generic|GlobalToLocal|LocalToGlobal|GlobalToGlobal)<[^,]+, *(\d+)")
_ASYNC_COPY = re.compile(
    r'asm volatile\(.*cp\.async\.c[ag]\..*"r"\((.*)\), "l"\((.*)\), "n"\((\d+)LL\), "r"\((.*)\) \);'
)
_TENSOR = re.compile(r"\b(T\d+|ptr\d+)\b(?!\.(?:logical_size|alloc_stride|set)\b)")
_CALL = re.compile(r"(?:[\w.]+::)*([\w.]+)(?:<[^()]*>)? ?\((.*)\);")
# Functions of nvFuser's library that every thread must call, and that take their results and then as many operands by
# reference. By name and number of arguments: how many results, and where the flags are that allow a load and a store.
_COLLECTIVES = {
    ("blockReduce", 7): (1, 4, 4),
    ("blockReduce", 8): (1, 4, 5),
    ("gridReduce", 12): (1, 6, 7),
    ("blockWelford", 12): (3, 9, 9),
    ("blockWelford", 13): (3, 9, 10),
    ("gridWelford", 19): (3, 13, 14),
    ("blockBroadcast", 5): (1, 3, 3),
    ("broadcast", 6): (1, 4, 4),
    ("warpReduceTIDX", 7): (1, 4, None),
    ("warpReduceTIDXY", 7): (1, 4, None),
}


@dataclass(frozen=True)
class Access:
    """`nbytes` are moved at once, by each thread for which all the `conditions` are at least 0."""

    buffer: Buffer
    offset: Sum
    nbytes: int
    is_store: bool
    conditions: tuple[Sum, ...]


class KernelReader:
    """Goes through a kernel once, keeping the conditions of the blocks that it is in."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.scope = Scope(_numbers(call), {buffer.name: buffer for buffer in call.buffers})
        self._blocks: list[Condition] = []
        self._unassigned: set[str] = set()
        self._registers: set[str] = set()
        self._workspaces: set[str] = set()

    def accesses(self) -> Iterator[Access]:
        statement, code = "", _AS_VOLATILE.sub("", _NOT_CODE.sub("", self._call.source))
        for line in _GENERATOR_STATE.sub(lambda found: found[0].replace(found[1], "state"), code).splitlines():
            statement = f"{statement} {line.strip()}".strip()
            if statement.startswith("// Allocate global"):
                self._workspaces.add(statement.split()[-1])
            elif statement.endswith(("{", "}")):
                self._follow_block(statement)
            elif not statement.endswith(";"):
                continue
            elif not self._defines(statement):
                conditions = tuple(each for block in self._blocks for each in block.if_true)
                yield from self._accesses_in(statement, conditions)
            statement = ""

    def _follow_block(self, line: str) -> None:
        ended = self._blocks.pop() if line.startswith("}") and self._blocks else Condition()
        if found := _IF.fullmatch(line):
            self._require_no_memory(found[2])
            self._blocks.append(self.scope.condition(found[2]))
        elif found := _FOR.fullmatch(line):
            start, stop = self.scope.value(found[2]), self.scope.value(found[3])
            if not (isinstance(start, Sum) and isinstance(stop, Sum)):
                raise _unreadable(line)
            step = int(found[4] or 1)
            counter = start + ranging(found[1], 0, (stop.most - start.least - 1) // step) * step
            self.scope.values[found[1]] = counter
            self._blocks.append(Condition((stop - counter - 1,)))
        elif line == "} else {":
            self._blocks.append(ended.negated())
        elif line == "{" or line.startswith("__global__"):
            self._blocks.append(Condition())
        elif line != "}":
            raise _unreadable(line)

    def _defines(self, statement: str) -> bool:
        """Notes the name that a statement declares or assigns, if it does."""
        buffers, values = self.scope.buffers, self.scope.values
        if found := _ARRAY.fullmatch(statement):
            size = item_bytes(found[1], self._call.index_bytes)
            owned = range(size * int(found[2]))
            buffers[found[4]] = Buffer(found[4], size, size * int(found[3]), owned, owned)
            self._registers.add(found[4])
        elif found := _ALIAS.fullmatch(statement):
            base = buffers[found[2] or found[4]]
            size = item_bytes(found[3], self._call.index_bytes) if found[3] else base.item_bytes
            buffers[found[1]] = Buffer(found[1], size, base.address, base.readable, base.writable)
            if base.name in self._registers:
                self._registers.add(found[1])
        elif found := _SHARED.fullmatch(statement):
            start = self.scope.value(found[3])
            if not isinstance(start, Sum) or start.terms:
                raise _unreadable(statement)
            size = item_bytes(found[1], self._call.index_bytes)
            owned = range(self._call.shared_bytes - start.constant)
            buffers[found[2]] = Buffer(found[2], size, _SHARED_ALIGNMENT + start.constant, owned, owned)
        elif found := _DECLARATION.fullmatch(statement):
            values[found[1]] = None
            self._unassigned.add(found[1])
        elif found := _ASSIGNMENT.fullmatch(statement):
            if found[2].startswith("rng_"):  # these change as numbers are drawn, so they stay unknown
                return False
            if found[3] or not (found[1] or found[2] in self._unassigned):
                raise _unreadable(statement)  # a second value would hold in a loop's earlier lines too
            self._unassigned.discard(found[2])
            values[found[2]] = self.scope.value(found[4])
            return isinstance(values[found[2]], Address)  # or else it may load
        return bool(found)

    def _accesses_in(self, statement: str, conditions: tuple[Sum, ...]) -> Iterator[Access]:
        if found := _ASYNC_COPY.fullmatch(statement):
            to, source, is_skipped = self.scope.value(found[1]), self.scope.value(found[2]), found[4]
            if not (isinstance(to, Address) and isinstance(source, Address)):
                raise _unreadable(statement)
            yield Access(to.buffer, to.offset, int(found[3]), True, conditions)
            conditions += self.scope.condition(is_skipped).if_false
            yield Access(source.buffer, source.offset, int(found[3]), False, conditions)
        elif (found := _CALL.fullmatch(statement)) and not _VECTOR_MOVE.search(statement):
            yield from self._references_in(found[1], _arguments(found[2]), conditions)
        elif choice := _as_choice(statement):
            target, test, if_true, if_false = choice
            condition = self.scope.condition(test)
            yield from self._subscripts_in(f"{target} {test}", conditions)
            yield from self._subscripts_in(if_true, conditions + condition.if_true)
            yield from self._subscripts_in(if_false, conditions + condition.if_false)
        else:
            yield from self._subscripts_in(statement, conditions)

    def _references_in(self, function: str, arguments: list[str], conditions: tuple[Sum, ...]) -> Iterator[Access]:
        """A function that is not known may store to any argument that can be written, on every thread."""
        results, load_flag, store_flag = _COLLECTIVES.get((function, len(arguments)), (0, None, None))
        for at, argument in enumerate(arguments):
            flag = store_flag if at < results else load_flag if at < 2 * results else None
            allowed = () if flag is None else self.scope.condition(arguments[flag]).if_true
            if any(name in self._workspaces for name in _TENSOR.findall(argument)):
                continue  # nvFuser's own library finds its way about these
            for access in self._subscripts_in(argument, conditions + allowed):
                may_store = at < results if results else bool(access.buffer.writable)
                yield replace(access, is_store=access.is_store or may_store)

    def _subscripts_in(self, text: str, conditions: tuple[Sum, ...]) -> Iterator[Access]:
        vector, operand_end = _VECTOR_MOVE.search(text), 0
        for number, found in enumerate(_TENSOR.finditer(text)):
            name, buffer = found[1], self.scope.buffers.get(found[1])
            if buffer is None or not text.startswith("[", found.end()):
                if name in self._registers:
                    continue
                raise _unreadable(text)
            end = _closing(text, found.end())
            index_text = text[found.end() + 1 : end]
            is_operand, operand_end = found.start() > operand_end or number == 0, max(end, operand_end)
            length = int(vector[1]) if vector and is_operand else 1
            if index_text == "0" and length == 1 and name in self._registers:
                continue
            index = self.scope.value(index_text)
            is_passed_on = not vector and text[: found.start()].endswith("&") and name not in self._registers
            if not isinstance(index, Sum):
                raise _unreadable(text)
            is_store = number == 0 and (bool(vector) or is_passed_on or bool(re.match(r" *=[^=]", text[end + 1 :])))
            if is_passed_on:
                array = re.search(r"\(\*\)\[(\d+)\]\)\(&$", text[: found.start()])
                if not array:
                    raise _unreadable(text)
                index += ranging("an element", 0, int(array[1]) - 1)
            yield Access(buffer, index * buffer.item_bytes, length * buffer.item_bytes, is_store, conditions)

    def _require_no_memory(self, text: str) -> None:
        if any(name not in self._registers for name in _TENSOR.findall(text)):
            raise _unreadable(text)


def with_registers_aligned(source: str) -> str:
    """The kernel with each array that it moves vectors to or from declared as aligned to those vectors.

    nvFuser leaves that out after a pad. It is harmless in registers, and a fault if the array ends up in local memory.
    """
    bases = {found[1]: found[2] or found[4] for found in _ALIAS.finditer(source)}
    lengths: dict[str, int] = {}
    for line in _NOT_CODE.sub("", source).splitlines():
        if vector := _VECTOR_MOVE.search(line):
            for name in re.findall(r"&(T\d+)\[", line):
                base = bases.get(name, name)
                lengths[base] = max(lengths.get(base, 1), int(vector[1]))

    def declared(found: re.Match[str]) -> str:
        length = lengths.get(found[4], 1)
        return f"Array<{found[1]}, {found[2]}, {length}> {found[4]};" if length > int(found[3]) else found[0]

    return _ARRAY.sub(declared, source)


def _numbers(call: Call) -> dict[str, Sum]:
    """What a kernel knows without being told in its body."""
    numbers = {"nvfuser_zero": Sum()}
    for axis, blocks, threads in zip("xyz", call.grid, call.block, strict=True):
        numbers |= {f"gridDim.{axis}": Sum(blocks), f"blockDim.{axis}": Sum(threads)}
        for name, count in ((f"blockIdx.{axis}", blocks), (f"threadIdx.{axis}", threads)):
            numbers[name] = ranging(name, 0, count - 1)
    for tensor in call.tensors:
        for field, values in (("logical_size", tensor.sizes), ("alloc_stride", tensor.strides)):
            numbers |= {f"{tensor.name}.{field}[{at}]": Sum(value) for at, value in enumerate(values)}
    return numbers


def _as_choice(statement: str) -> tuple[str, str, str, str] | None:
    """The parts of `target = test ? if_true : if_false`, in which the target may be missing."""
    found = re.fullmatch(r"(.*? = )?([^?]*) \? ([^?]*) : ([^?]*)", statement)
    if found and all(part.count("(") == part.count(")") for part in found.groups("")):
        return found[1] or "", found[2], found[3], found[4]
    return None


def _arguments(text: str) -> list[str]:
    """Splits at the commas that are inside no bracket."""
    starts, depth = [0], 0
    for found in re.finditer(r"[][(),]", text):
        depth += (found[0] in "[(") - (found[0] in ")]")
        if found[0] == "," and not depth:
            starts.append(found.end())
    return [text[start : end - 1].strip() for start, end in itertools.pairwise([*starts, len(text) + 1])]


def _closing(text: str, opening: int) -> int:
    """Where the square bracket that opens here is closed."""
    depth = 0
    for bracket in re.finditer(r"[][]", text[opening:]):
        depth += 1 if bracket[0] == "[" else -1
        if not depth:
            return opening + bracket.start()
    raise _unreadable(text)


def _unreadable(statement: str) -> UnsafeKernel:
    return UnsafeKernel(f"its kernel has a line whose use of memory cannot be checked: {statement[:200]}")

"""Reads bytecode to tell which names a stopped frame is using, or will use if it goes on."""

import dis
from collections.abc import Iterable, Iterator
from types import CodeType

# How the names of the instructions begin that never go on to the next one.
_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_ABS", "JUMP_FOR", "JUMP_BACK")
_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF", "CLOSURE")
# These read every variable, without naming it.
_READ_ALL = {"locals", "globals", "eval", "exec"}


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[bool, str]]:
    """Whether it reads, and which variable. From Python 3.13 one instruction may have two."""
    words = instruction.opname.split("_")
    if words[0] in ("LOAD", "STORE", "DELETE") and any(word in _VARIABLES for word in words):
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        yield from ((verb == "LOAD", name) for verb, name in zip(verbs, names, strict=False))


def _reads(instructions: Iterable[dis.Instruction]) -> set[str]:
    return {name for each in instructions for is_read, name in _accesses(each) if is_read}


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """It, and the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner(constant)


def shared_reads(code: CodeType) -> set[str]:
    """The globals and the enclosing functions' variables that it reads anywhere."""
    return _reads(each for each in dis.get_instructions(code) if "FAST" not in each.opname)


def backpropagates(names: Iterable[object]) -> bool:
    return any(type(name) is str and ("backward" in name or name == "grad") for name in names)


class Position:
    """A place in some code. `offset` is that of the instruction that is running or has failed."""

    def __init__(self, code: CodeType, offset: int, line: int) -> None:
        bytecode = dis.Bytecode(code)
        self._code, self._instructions = code, list(bytecode)
        self._accesses = [list(_accesses(each)) for each in self._instructions]
        self._at = sum(each.offset <= offset for each in self._instructions[1:])
        starts = dict(dis.findlinestarts(code))
        self._lines = []
        for each in self._instructions:
            self._lines.append(line := starts.get(each.offset) or line)
        index = {each.offset: number for number, each in enumerate(self._instructions)}
        handlers = getattr(bytecode, "exception_entries", ())
        self._next: list[list[int]] = []
        for number, each in enumerate(self._instructions):
            targets = [it.target for it in handlers if it.start <= each.offset < it.end]
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                targets.append(each.argval)
            goes_on = not each.opname.startswith(_NO_NEXT) and number + 1 < len(index)
            self._next.append([index[it] for it in targets] + [number + 1] * goes_on)
        self._operands = self._read_for(self._at)
        for number, each in enumerate(self._instructions[: self._at]):
            # The iterator of a loop that is under way holds what it was made from.
            if each.opname == "FOR_ITER" and each.argval > offset:
                self._operands |= self._read_for(number)

    def _read_for(self, end: int) -> set[str]:
        """What the statement has read before that instruction, and perhaps a little more."""
        start = end
        while start > 0:
            ends_a_statement = self._instructions[start - 1].opname.startswith(
                ("STORE_", "DELETE_", "POP_TOP")
            )
            start -= 1
            if ends_a_statement and self._lines[start] < self._lines[end]:
                break
        return _reads(self._instructions[start : end + 1])

    def _reachable(self, start: int, until_set: str = "") -> Iterator[int]:
        waiting, known = [start], {start}
        for number in waiting:
            accesses = self._accesses[number]
            if next((is_read for is_read, name in accesses if name == until_set), True):
                yield number
                later = [each for each in self._next[number] if each not in known]
                known.update(later)
                waiting += later

    def _later_reads(self, name: str) -> list[int]:
        later = self._reachable(self._at, name)
        return [each for each in later if (True, name) in self._accesses[each]]

    def is_reading(self, name: str) -> bool:
        """Whether the statement under way has read the variable."""
        return name in self._read_for(self._at)

    def rest_of_the_round(self) -> tuple[list[object], bool]:
        """The operands from here to the end of the innermost loop, and whether there is a loop."""
        jumps = range(self._at, len(self._instructions))
        back = [(to, at) for at in jumps for to in self._next[at] if to <= self._at]
        # A `continue` jumps to the same place as the loop's end.
        _, end = max(back, default=(0, jumps[-1]))
        return [each.argval for each in self._instructions[self._at : end + 1]], bool(back)

    def uses(self, name: str) -> bool:
        """Whether the variable's present value is an operand, or may be read again."""
        code = self._code
        if name in (*self._operands, *code.co_cellvars, *code.co_freevars):
            return True
        if not _READ_ALL.isdisjoint(code.co_names):
            return True
        return name in code.co_names + code.co_varnames and bool(self._later_reads(name))

    def uses_of_items(self, name: str) -> list[bool]:
        """For each later use of a list other than to append: whether a backward pass may follow."""
        instructions = self._instructions
        return [
            backpropagates(instructions[it].argval for it in self._reachable(each))
            for each in self._later_reads(name)
            if instructions[each + 1].argval != "append"
        ]

"""Reads one PTX function as basic blocks, and notes where each register is written."""

import re
from collections import defaultdict

from ptxwheel.loader.trimming.outline import NAME, Item, UnfamiliarPtxError

# These write their first operand and no other, unless that is an address. Any other opcode is taken to write
# every register that it names.
_PLAIN = (
    "mov|add|setp|ld|mul|fma|selp|cvt|and|or|sh[lr]|sub|ma[xd]|min|ex2|neg|xor|not|mma|wgmma|ldmatrix|cp|st|"
    "shfl|abs|div|rem|rcp|lg2|tanh|cvta|prmt|bf[ei]|vote|stmatrix|atom|red"
)
_MODIFIERS = r"[\w.]*+(?:::[\w.]++)*+"
# No branch is decided from the registers that compilers keep for floats. Skipping what only writes those, or
# memory, saves most of the work.
FLOAT_REGISTER = re.compile(r"%f\d+")
_SKIPPED = rf"(?:{_PLAIN})\.{_MODIFIERS}\s++(?:%f\d++,|\[|\{{%f\d++(?:, ?%f\d++)*+\}})[^;/]*+;"
_STATEMENT = re.compile(
    rf"(?:\s*+{_SKIPPED})*+\s*+(?:"
    rf"(?P<plain>(?:{_PLAIN})\.{_MODIFIERS})\s++(?P<target>{NAME}),(?P<sources>[^;/]*+);"
    rf"|(?P<label>{NAME})\s*+:(?!:)"
    rf"|(?P<instruction>(?:@(?P<guard>!?{NAME})\s++)?+(?P<opcode>[a-z]{_MODIFIERS})\s*+"
    r"(?P<operands>[^;/]*+(?:(?://[^\n]*+|/(?!\*))[^;/]*+)*+);)"
    r"|(?P<other>[{}]|\.loc\b[^\n;]*+(?=\n)|\.[^;/]*;|//[^\n]*|/\*.*?\*/|\S|\Z))"
)
_NAMES = re.compile(NAME)
_FIRST_OPERAND = re.compile(rf"(?:{_PLAIN})\.\S+\s+(\{{[^}}/]*\}}|\[|[^,/]*,)")


class BasicBlock:
    """Straight-line code. A nested scope, which is what inline assembly makes, counts as straight-line."""

    __slots__ = ("branch", "end", "following", "kept", "label", "sources", "start", "targets")

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.label: re.Match[str] | None = None
        self.branch: re.Match[str] | None = None  # its last instruction, if that is `bra` or `brx`
        self.targets: tuple[BasicBlock, ...] = ()
        self.following: BasicBlock | None = None  # where it goes on if it does not branch
        self.sources: tuple[BasicBlock, ...] = ()  # the blocks that lead here
        self.kept: tuple[tuple[int, int], ...] = ()  # declarations and the like, which outlast dead code


Write = tuple[int, BasicBlock, re.Match[str] | None]
"""The position and block of a write to a register, and its instruction if that is plain and always runs."""


class FunctionBody:
    def __init__(self, text: str, item: Item) -> None:
        if ".reg" in text[item.start : item.body]:  # such a parameter has a value that no instruction wrote
            raise UnfamiliarPtxError
        self.blocks = [BasicBlock(item.body)]
        self.writes: defaultdict[str, list[Write]] = defaultdict(list)
        self.jump_tables: dict[str, list[str]] = {}
        self._labels: dict[str, BasicBlock] = {}
        self._depth = 0
        self._scope_labels: set[str] = set()  # those of the nested scope that is being read
        self._scope_targets: set[str] = set()
        self._ended_scopes_labels: set[str] = set()
        self._read(text, item)
        self._link()

    def _read(self, text: str, item: Item) -> None:
        writes, blocks = self.writes, self.blocks
        for match in _STATEMENT.finditer(text, item.body, item.end - 1):
            kind = match.lastgroup
            if kind == "sources":
                writes[match["target"]].append((match.end(), blocks[-1], None if self._depth else match))
            elif kind == "instruction":
                self._read_instruction(match)
            elif kind == "other":
                self._read_other(match)
            elif self._depth:
                self._scope_labels.add(match["label"])
            else:
                self._begin_block(match.start("label"), falls_through=True)
                self._labels[match["label"]], blocks[-1].label = blocks[-1], match
        blocks[-1].end = item.end - 1

    def _read_instruction(self, match: re.Match[str]) -> None:
        block, operation = self.blocks[-1], match["opcode"].partition(".")[0]
        if operation in ("bra", "brx"):
            if self._depth:
                self._scope_targets.add(match["operands"].strip())
            else:
                block.branch = match
                self._begin_block(match.end(), falls_through=bool(match["guard"]))
        elif operation in ("ret", "exit") and not (match["guard"] or self._depth):
            block.kept += (match.span("instruction"),)  # so that the function still ends with one
            self._begin_block(match.end(), falls_through=False)
        else:
            first = _FIRST_OPERAND.match(match.string, match.start("opcode"), match.end())
            for name in _NAMES.findall(first[1] if first else match["operands"]):
                self.writes[name].append((match.end(), block, None))

    def _read_other(self, match: re.Match[str]) -> None:
        statement, block = match["other"], self.blocks[-1]
        if statement == "{":
            self._depth += 1
        elif statement == "}":
            self._depth -= 1
            if not self._depth:
                self._leave_scope()
        elif len(statement) == 1:
            raise UnfamiliarPtxError
        elif statement.startswith(".") and not statement.startswith(".pragma"):
            is_line_information = not statement.endswith(";")
            if not is_line_information and statement.split()[0] == ".loc":
                raise UnfamiliarPtxError  # it shares its line with an instruction
            if is_line_information or not self._depth:
                block.kept += (match.span("other"),)
            if statement.startswith(".branchtargets") and block.label and not self._depth:
                self.jump_tables[block.label["label"]] = _NAMES.findall(statement)[1:]

    def _leave_scope(self) -> None:
        if not self._scope_targets <= self._scope_labels:
            raise UnfamiliarPtxError  # it branches out of the scope
        self._ended_scopes_labels |= self._scope_labels
        self._scope_labels, self._scope_targets = set(), set()

    def _begin_block(self, position: int, falls_through: bool) -> None:
        last, block = self.blocks[-1], BasicBlock(position)
        last.end = position
        if falls_through:
            last.following, block.sources = block, (last,)
        self.blocks.append(block)

    def _link(self) -> None:
        if self._depth or not self._ended_scopes_labels.isdisjoint(self._labels):
            raise UnfamiliarPtxError
        try:
            for block in self.blocks:
                if block.branch:
                    label = block.branch["operands"].rpartition(",")[2].strip()
                    if block.branch["opcode"].startswith("brx"):
                        block.targets = tuple(self._labels[each] for each in self.jump_tables[label])
                    else:
                        block.targets = (self._labels[label],)
                    for target in block.targets:
                        target.sources += (block,)
        except KeyError:
            raise UnfamiliarPtxError from None

"""Parse LLVM's assembly text into basic blocks."""

import re
from dataclasses import dataclass, field

_LABEL = re.compile(r"([.\w]+):")
_BRANCH = re.compile(r"(j\w+|b|b\.\w+|[ct]bn?z|ret|br)\b")


@dataclass
class Block:
    """A basic block, whose first instruction is at line index `start`."""

    label: str | None
    start: int
    instructions: list[str] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return self.instructions[-1].split()[-1] == self.label


def parse_basic_blocks(assembly: str) -> list[Block]:
    blocks: list[Block] = []
    label, is_block_ended = None, True
    for line_index, line in enumerate(assembly.splitlines()):
        text = re.sub(r"\s+(//|# ).*", "", line).strip()
        if start := _LABEL.match(line):
            label, is_block_ended = start[1], True
        elif line.startswith("\t") and text and not text.startswith((".", "#", "/")):
            if is_block_ended:
                blocks.append(Block(label, line_index))
            blocks[-1].instructions.append(text)
            label, is_block_ended = None, bool(_BRANCH.match(text))
    return blocks


def find_inner_loops(assembly: str) -> list[list[str]]:
    """Return the instructions of each single-block loop in `assembly`."""
    return [block.instructions for block in parse_basic_blocks(assembly) if block.is_loop]

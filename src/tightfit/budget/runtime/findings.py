"""What the tapes of a run have found out about its operators. Modules go by their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tightfit.replay.operators import Operator


@dataclass
class TapeFindings:
    # Operators whose output a custom kernel then changes in place, which no tape can see.
    overwritten: set[tuple[str, Operator]] = field(default_factory=set)
    opaque_modules: set[str] = field(default_factory=set)  # they run kernels that no tape repeats
    communicating: set[str] = field(default_factory=set)  # with other ranks
    # A library's operators that have been seen to leave their inputs as they were.
    only_reading: set[Operator] = field(default_factory=set)
    # Each module that is, or lies within, a block that may be checkpointed; and that block.
    block_of: dict[str, str] = field(default_factory=dict)

    def may_repeat_foreign(self, operator: Operator, module: str) -> bool:
        """A library's operator is repeated only where a checkpoint would otherwise repeat it."""
        is_candidate = operator.is_a_librarys_function and module in self.block_of
        return is_candidate and module not in self.opaque_modules

    def note_foreign(self, operator: Operator, module: str) -> None:
        """For one that is not repeated."""
        if operator.communicates:
            self.communicating.add(module)
        else:
            self.opaque_modules.add(module)

    def opaque_blocks(self, saved: Mapping[str, int]) -> dict[str, int]:
        """Those that only a checkpoint can repeat, with the bytes that each has `saved`."""
        blocks = set(map(self.block_of.get, self.opaque_modules))
        # Ranks that replay unlike blocks would wait for each other for good.
        blocks -= set(map(self.block_of.get, self.communicating))
        found = Counter[str]()
        for module, block in self.block_of.items() if blocks else ():
            if block in blocks and module in saved:
                found[block] += saved[module]
        return found

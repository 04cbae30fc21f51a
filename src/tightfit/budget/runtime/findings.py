"""What the tapes of a run have found out about its operators. Modules go by their names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tightfit.replay.operators import Operator


def names_within(block: str, names: Iterable[str]) -> list[str]:
    """Those of the modules' names that are the block's own, or a part's of it."""
    return [name for name in names if f"{name}.".startswith(f"{block}.")]


@dataclass
class TapeFindings:
    # Operators whose output a custom kernel then changes in place, which no tape can see.
    overwritten: set[tuple[str, Operator]] = field(default_factory=set)
    opaque_modules: set[str] = field(default_factory=set)  # they run kernels that no tape repeats
    communicating: set[str] = field(default_factory=set)  # with other ranks
    # A library's operators that have been seen to leave their inputs as they were.
    only_reading: set[Operator] = field(default_factory=set)
    within_blocks: set[str] = field(default_factory=set)  # of those that may be checkpointed

    def may_repeat_foreign(self, operator: Operator, module: str) -> bool:
        """A library's operator is repeated only where a checkpoint would otherwise repeat it."""
        is_candidate = operator.is_a_librarys_function and module in self.within_blocks
        return is_candidate and module not in self.opaque_modules

    def note_foreign(self, operator: Operator, module: str) -> None:
        """For one that is not repeated."""
        if operator.communicates:
            self.communicating.add(module)
        else:
            self.opaque_modules.add(module)

    def opaque_blocks(self, blocks: Iterable[str], saved: Mapping[str, int]) -> dict[str, int]:
        """Those that only a checkpoint can repeat, with the bytes that each has `saved`."""
        found = {}
        for block in blocks if self.opaque_modules else ():
            if names_within(block, self.communicating):
                continue  # ranks that replay unlike blocks would wait for each other for good
            if names_within(block, self.opaque_modules) and (names := names_within(block, saved)):
                found[block] = sum(saved[name] for name in names)
        return found

"""Where in a step the logits are made, and what a plan does about them. This part is stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Site(NamedTuple):
    """A call that makes logits, or else a loss that takes them. Any batch gives the same site."""

    module: str  # the class of the innermost running module, if there is one
    attribute: str  # its name within the module that called it, if it has one there
    width: int  # the size of the vocabulary
    features: int  # of the head's input; 0 for a loss
    needs_gradient: bool


class Handling(NamedTuple):
    defers: bool
    is_tied: bool  # the head's weight has another use, as the embedding
    anticipates: bool  # whether the head's gradients are computed along with the loss
    whole_bytes: int  # of the tensors that other uses of the logits need whole


class LogitsPlan(NamedTuple):
    sites: Mapping[Site, Handling] = {}
    reorders: bool = False
    report: tuple[str, ...] = ()

    @property
    def is_reordered(self) -> bool:
        heads = (how.defers and site.features for site, how in self.sites.items())
        return self.reorders and any(heads)

    def state(self) -> dict[str, Any]:
        sites = [site._asdict() | handling._asdict() for site, handling in self.sites.items()]
        return {"sites": sites, "reorders": self.reorders, "report": list(self.report)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> LogitsPlan:
        sites = {
            Site(*(row[name] for name in Site._fields)): Handling(
                *(row[name] for name in Handling._fields)
            )
            for row in state["sites"]
        }
        return cls(sites, bool(state["reorders"]), tuple(map(str, state["report"])))

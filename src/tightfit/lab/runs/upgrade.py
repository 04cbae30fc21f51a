"""All that the lab knows of its earlier releases.

A stored config or snapshot is brought to today's form as it is read, so no other module asks which
release wrote it. Where a release would train differently, its run goes on as it began: `Versions`
says how.
"""

from __future__ import annotations

import codecs
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_BYTE_ORDER_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_REFUSED_SINCE = {  # the version of the rules that each name of `allow=` came with
    "dropped_outputs": 2,
    "overwritten_rate": 2,
    "piece_means": 2,
    "repeated_stream": 2,
    "unshifted_targets": 2,
    "raw_records": 3,
}


class Versions(NamedTuple):
    """A snapshot has these. Raise a default when a change would alter a stored run's next step."""

    recipes: int = 3
    rules: int = 4

    def means_first_recipe(self, name: str) -> bool:
        """Whether a format's name stands for the recipe that it had in the first release."""
        return self.recipes == 1 or (self.recipes == 2 and name.strip().lower().endswith("_v1"))

    @property
    def holds_weights_in_one_format(self) -> bool:
        """Without master weights, even those of layers that are not rounded."""
        return self.recipes == 1

    @property
    def finds_ends_by_running(self) -> bool:
        """Whether a forward shows which layers are `first` and `last`, and not their order."""
        return self.recipes > 1

    @property
    def rounds_only_usual_layers(self) -> bool:
        """Those are torch's own, such as Linear and the convolutions."""
        return self.recipes < 3

    @property
    def products_include_weight_gradients(self) -> bool:
        """Whether `products_only` leaves the weights' gradients as the named recipe has them."""
        return self.recipes < 3

    @property
    def assumes_unweighted_mean_loss(self) -> bool:
        """Whether all targets count alike, whatever a loss's class weights or `ignore_index`."""
        return self.rules == 1

    def encoding_of(self, text: Path, named: str) -> str:
        """What the run reads a text file as, if its config has `named` that encoding.

        Earlier rules went by the byte order mark too, and did not record what they found.
        """
        if self.rules >= 4:
            return named
        with suppress(OSError, LookupError):  # the reader reports these
            if text.is_file():  # looking into a pipe would use up its start
                with text.open("rb") as file:
                    has_mark = file.read(4).startswith(_BYTE_ORDER_MARKS)
                name = codecs.lookup(named).name
                if has_mark and name == "utf-8":
                    return "utf-16"
                if not has_mark and name in ("utf-16", "utf-32") and self.rules == 1:
                    return f"{name}-le"
        return named

    def only_warns_of(self, refusal: str) -> bool:
        return self.rules < _REFUSED_SINCE.get(refusal, 1)


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Adds the groups that came later. A key that came later within a group defaults to null."""
    later = {
        "evaluate": None,
        "init": None,
        "allow": None,
        "callbacks": {},
        "lora": {"rank": None},
    }
    return _with_defaults(config, later)


def upgrade_snapshot(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Also takes a `best.pt`. A default of None stands for something that was not recorded."""
    later = {
        "recipes_version": 1,
        "rules_version": 1,
        "model_arguments": None,
        "normalization": None,
        "base_weights": {},
        "best": {},
        "gathered": {},
        "inputs": {"data": {"basic": snapshot["data_checksum"]}, "code": {}},
    }
    if snapshot["format_version"] == 1 and snapshot["config"]["parallel"]["name"] == "fsdp":
        later["gathered"] = _gather_shards(snapshot)
    return _with_defaults(snapshot, later) | {
        "config": upgrade_config(snapshot["config"]),
        "ranks": [_upgrade_rank(rank) for rank in snapshot["ranks"]],
    }


def _gather_shards(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Joins the ranks' parts of each tensor of the optimiser, and puts its name in their place."""
    import torch  # here, so that a report need not wait for it

    states = [rank.get("optimizer", {}).get("state", {}) for rank in snapshot["ranks"]]
    row_counts = {len(x) for x in snapshot["model"].values() if torch.is_tensor(x) and x.dim()}
    gathered: dict[str, Any] = {}
    for index, entries in states[0].items():
        if not (isinstance(index, int) and isinstance(entries, dict)):  # the user's may hold more
            continue
        for key, first in entries.items():
            parts = [state.get(index, {}).get(key) for state in states]
            if not all(torch.is_tensor(x) and x.dim() for x in parts):
                continue
            name = str(len(gathered))
            if _are_replicas(parts, row_counts):
                gathered[name] = {"whole": first, "split_along": None}
            elif all(x.shape[1:] == first.shape[1:] for x in parts):
                gathered[name] = {"whole": torch.cat(parts), "split_along": 0}
            else:
                continue  # they are each rank's own
            for state in states:
                state[index][key] = {"tightfit.kind": "shared", "name": name}
    return gathered


def _are_replicas(parts: list[Any], row_counts: set[int]) -> bool:
    """Version 1 did not record it. Shards are equal too if they hold one value, such as zero."""
    first, *others = parts
    if not others or not all(first.equal(x) for x in others):
        return False
    is_one_value = bool((first == first.flatten()[:1]).all())
    return not (is_one_value and len(first) * len(parts) in row_counts)


def _upgrade_rank(rank: dict[str, Any]) -> dict[str, Any]:
    later: dict[str, Any] = {"attributes": {}, "unstored": [], "validation": None}
    if "random" in rank:  # a `best.pt` has nothing for resuming
        later |= {
            "frozen": None,
            "skipped_updates": None,
            "aliases": None,
            "loss": None,
            "scratch": {},
            "parts": {},
            "globals": {},
            "hooks": {},
        }
    rank = _with_defaults(rank, later)
    if rank["validation"] is not None:
        rank["validation"] = _with_defaults(rank["validation"], {"val/loss": None})
    return rank | {"attributes": {key: _upgrade_array(x) for key, x in rank["attributes"].items()}}


def _upgrade_array(stored: Any) -> Any:
    """The first two releases stored a model's NumPy arrays in a form of their own."""
    if isinstance(stored, dict) and stored.keys() == {"numpy", "is_scalar"}:
        kind = "scalar" if stored["is_scalar"] else "array"
        return {"tightfit.kind": kind, "tensor": stored["numpy"]}
    return stored


def _with_defaults(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return stored | {key: value for key, value in defaults.items() if key not in stored}

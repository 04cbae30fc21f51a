"""Finds what a run has changed in the model and in the user's code, since it was built.

A resumed run builds everything again, so it lacks only those changes. What can be stored is.
Anything else is named in the snapshot as `unstored`, and a resume is then refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tightfit.core.torch_private.hooks import hooks_on
from tightfit.lab.own_code import Definition
from tightfit.lab.state.attributes import Attribute, attributes_of, globals_in, shared_in
from tightfit.lab.state.decoding import Decoder
from tightfit.lab.state.encoding import Encoder, checksum_of_encoded, is_numeric_array
from tightfit.replay.generators import GENERATOR_TYPES

_STORED_IF_CHANGED = ("attributes", "globals", "hooks")  # the fourth section, `parts`, always is


class _EncodedState(NamedTuple):
    sections: dict[str, dict[str, Any]]
    fingerprints: dict[str, object]  # of what cannot be stored, by name
    encoder: Encoder


class ChangeTracker:
    """Make it once all is built, and before a snapshot is restored."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        parts: Mapping[str, object],
        definitions: list[Definition],
    ):
        """`parts` are the user's objects beside the model, such as callbacks, by config key."""
        self._model, self._optimizer = model, optimizer
        self._parts, self._definitions = parts, definitions
        first = self._encode()
        self._first_fingerprints = first.fingerprints
        self._first_objects = first.encoder.left_out  # alive, so that no other gets their `id`s
        self._first_checksums = {
            section: {key: checksum_of_encoded(x) for key, x in first.sections[section].items()}
            for section in _STORED_IF_CHANGED
        }

    def note_precision_switch(self) -> None:
        """A switch to float32 takes the lab's wrapper off each `forward`, and a resume does too."""
        first = self._first_checksums["attributes"]
        for key in list(first):
            if key.rpartition(".")[2] == "forward":
                del first[key]

    def capture(self) -> dict[str, Any]:
        now = self._encode()
        state: dict[str, Any] = {"parts": now.sections["parts"]}
        # An evaluation may build the model from another seed, so it gets these even if unchanged.
        always = {key for key, each in attributes_of(self._model) if _is_data(each.get())}
        for section, checksums in self._first_checksums.items():
            state[section] = {
                key: encoded
                for key, encoded in now.sections[section].items()
                if key in always or checksum_of_encoded(encoded) != checksums.get(key)
            }
        state["unstored"] = self._unstored_changes(now)
        state["aliases"] = now.encoder.aliases()
        return state

    def restore(self, state: Mapping[str, Any], device: torch.device) -> None:
        """All but the model's attributes, which an evaluation too gets by `restore_attributes`."""
        decoder = Decoder(device, self._shared())
        for section, live in ("parts", self._parts), ("hooks", self._users_hooks()):
            for key, stored in state[section].items():
                if key in live:
                    decoder.decode(stored, live[key], key)
        variables = dict(globals_in(self._definitions))
        for key, stored in state["globals"].items():
            owner, _, name = key.rpartition(".")
            if key in variables:
                variables[key].restore(stored, decoder, key)
            elif owner in variables:  # the run has added it to a class
                Attribute(variables[owner].get(), name).restore(stored, decoder, key)

    def changed_aliases(self, state: Mapping[str, Any]) -> list[str]:
        """After `restore`: names for one object that were two in the run, or the reverse."""
        if state["aliases"] is None:
            return []
        stored = {tuple(names) for names in state["aliases"]}
        now = {tuple(names) for names in self._encode().encoder.aliases()}
        return [f"whether {' and '.join(names)} are one object" for names in sorted(stored ^ now)]

    def _unstored_changes(self, now: _EncodedState) -> list[str]:
        before = self._first_fingerprints
        changed = {
            name
            for name, fingerprint in now.fingerprints.items()
            if name not in before or fingerprint != before[name]
        }
        removed_hooks = self._first_checksums["hooks"].keys() - now.sections["hooks"].keys()
        deleted = self._first_checksums["attributes"].keys() - now.sections["attributes"].keys()
        return sorted(changed | removed_hooks | {f"model.{key}" for key in deleted})

    def _encode(self) -> _EncodedState:
        encoder, hooks = Encoder(self._shared()), self._users_hooks()
        variables = globals_in(self._definitions)
        sections = {
            "attributes": {
                key: encoder.encode(attribute.get(), f"model.{key}")
                for key, attribute in attributes_of(self._model)
                if not _is_stored_elsewhere(attribute)
            },
            "parts": {key: encoder.encode_part(part, key) for key, part in self._parts.items()},
            "globals": {key: encoder.encode(variable.get(), key) for key, variable in variables},
            "hooks": {key: encoder.encode(hook, key) for key, hook in hooks.items()},
        }
        encoder.encode_state_dict(self._optimizer, "optim")  # only to see what it leaves out

        # Only building them again brings back the modules and hooks, so those must be the same.
        for path, module in self._model.named_modules():
            # A change of precision puts the user's quantisers into new containers of ours.
            if "tightfit" not in path.rpartition(".")[2]:
                encoder.leave_out(f"model.{path}", module, by_identity=True)
        for name, hook in hooks.items():
            encoder.leave_out(name, hook, by_identity=True)
        fingerprints = encoder.fingerprints()
        for name, _ in self._model.named_parameters():
            fingerprints[f"model.{name}"] = None  # so that an added weight shows
        return _EncodedState(sections, fingerprints, encoder)

    def _shared(self) -> dict[str, object]:
        return shared_in(self._model) | {"optim": self._optimizer}

    def _users_hooks(self) -> dict[str, Any]:
        """Without those of a saving or of `parallel=`."""
        found = {}
        for name, owner in self._shared().items():
            users = [hook for hook in hooks_on(owner) if not _is_the_labs(hook)]
            for number, hook in enumerate(users):
                found[f"{name.removesuffix('.')}: hook {number}"] = hook
        return found


def _is_data(value: object) -> bool:
    if type(value) is Tensor:
        return not value.requires_grad
    return type(value) in (bool, int, float) or is_numeric_array(value)


def _is_stored_elsewhere(attribute: Attribute) -> bool:
    """With the global generators, or by its module's own `get_extra_state`."""
    if _is_data(value := attribute.get()):
        return False
    has_extra_state = type(attribute.owner).get_extra_state is not nn.Module.get_extra_state
    return has_extra_state or isinstance(value, GENERATOR_TYPES)


def _is_the_labs(hook: Any) -> bool:
    function = getattr(hook, "func", hook)  # of a partial
    module = getattr(function, "__module__", None) or ""
    return module.startswith(("tightfit.", "torch.distributed.", "torch._"))

"""Converts the saved state of parameters that an earlier release classified differently.

Three parts of a state depend on the classification: which leaves have Muon's momentum instead of
Adam's moments, which have a copy of their initial weights, and which layers have one of LAMB's
flags.
"""

import collections
import logging
from collections.abc import Mapping

import jax
import numpy as np

from optax_discriminative._introspection.state_tree import StateLeaf
from optax_discriminative._states import InitialWeightsState, MuonAndAdamState, ZeroStartState
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._utils import paths, sharding
from optax_discriminative._utils.paths import Path

_logger = logging.getLogger("optax_discriminative")

type SavedArrays = dict[Path, jax.Array | np.ndarray]

_MUON_MOMENTUM: Path = ("muon", "mu")
_ADAM_MU: Path = ("adam", "moments", "mu")
_ADAM_NU: Path = ("adam", "moments", "nu")


def _pop_array(saved: SavedArrays, path: Path) -> jax.Array | np.ndarray | None:
    """Removes and returns the array at `path`, or in the Flax box there."""
    return saved.pop(path, saved.pop((*path, "value"), None))


def convert_muon_routes(
    saved: SavedArrays, expected: Mapping[Path, StateLeaf], params: Leaves
) -> bool:
    """Moves each leaf's momentum in `saved` to the optimizer, Muon or Adam, that has it now.

    Returns:
        Whether any Adam moments were set to 0, because Muon had stored no second moment.
    """
    reinitialized = []
    for path, state_leaf in expected.items():
        if state_leaf.param_index is None or not state_leaf.is_in(MuonAndAdamState):
            continue
        param_path = params.paths[state_leaf.param_index]
        field = path[: len(state_leaf.state_path) + 1]
        suffix = path[len(field) :]
        if field[-2:] == _MUON_MOMENTUM:
            root = field[:-2]
            if (mu := _pop_array(saved, (*root, *_ADAM_MU, *param_path))) is not None:
                _pop_array(saved, (*root, *_ADAM_NU, *param_path))
                saved[path] = mu
        elif field[-3:] == _ADAM_MU:
            root = field[:-3]
            if (mu := _pop_array(saved, (*root, *_MUON_MOMENTUM, *param_path))) is not None:
                saved[path] = np.zeros(mu.shape, mu.dtype)
                saved[(*root, *_ADAM_NU, *suffix)] = np.zeros(mu.shape, mu.dtype)
                reinitialized.append(param_path)
    if reinitialized:
        _logger.warning(
            "upgrade_state: %s had Muon and now get AdamW, whose moments are reinitialized.",
            paths.format_paths(reinitialized),
        )
    return bool(reinitialized)


def drop_unused_initial_weights(saved: SavedArrays, expected: Mapping[Path, StateLeaf]) -> None:
    """Removes from `saved` the initial weights of the leaves that no longer decay."""
    for path, state_leaf in expected.items():
        if not state_leaf.is_field(InitialWeightsState, "is_taken"):
            continue
        root = (*path[:-1], "weights")
        stored = (key for key in saved if key[: len(root)] == root)
        for key in [key for key in stored if key not in expected and key[:-1] not in expected]:
            del saved[key]


def convert_zero_flags(
    is_zero: jax.Array | np.ndarray, layers: jax.Array | np.ndarray, new: ZeroStartState
) -> ZeroStartState:
    """Returns `new` with the saved flags, which were for another set of stacks."""
    flags_by_leaf: dict[int, dict[int, bool]] = collections.defaultdict(dict)
    for (leaf, number), flag in zip(np.asarray(layers).tolist(), np.asarray(is_zero), strict=True):
        flags_by_leaf[leaf][number] = flag
    new_layers = sharding.fetch_to_host(new.layers).tolist()
    layer_counts = collections.Counter(leaf for leaf, _ in new_layers)

    def get_flag(leaf: int, number: int) -> bool:
        flags = flags_by_leaf[leaf]
        if len(flags) == layer_counts[leaf]:
            return flags.get(number, False)
        return bool(flags) and all(flags.values())

    flags = np.array([get_flag(*layer) for layer in new_layers], bool)
    return new._replace(is_zero=sharding.fill_like(new.is_zero, flags))

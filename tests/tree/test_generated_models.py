"""Roles, decay masks and depths of random models. `MODEL_COUNT=4000` runs a larger sample."""

import os

import numpy as np

import optax_discriminative as od
from optax_discriminative._tree.leaves import Leaves
from optax_discriminative._tree.roles import Role
from tests.tree.generated_models import sample_model

MODEL_COUNT = int(os.environ.get("MODEL_COUNT", "200"))


def list_errors(model):
    """Returns each wrong result for `model`. Raises ValueError if it has none but is ambiguous."""
    params, errors = model.params, []
    layout = Leaves.from_tree(params, None).layout
    if layout.ambiguities:
        raise layout.ambiguities[0].make_error("The result")
    decays = od.weight_decay_mask()(params)
    for path, stack in zip(layout.spec.paths, layout.stacks, strict=True):
        expected = model.arrays["/".join(path)]
        should_decay = expected.role in (Role.KERNEL, Role.EMBEDDING, Role.ADAPTER)
        actual = layout.roles[path].role, decays["/".join(path)], stack.length if stack else 1
        if actual != (expected.role, should_decay, len(expected.depths)):
            errors.append(f"{path}: expected {expected}, but got {actual}")
    for path, depths in {} if errors else od.label_by_depth()(params).items():
        if np.ravel(depths).tolist() != model.arrays[path].depths:
            errors.append(f"{path}: expected {model.arrays[path]}, but got the depths {depths}")
    return errors


def test_inference_is_correct_or_raises_on_generated_models():
    wrong, ambiguous, indicative_count = {}, {}, 0
    for seed in range(MODEL_COUNT):
        model = sample_model(seed)
        indicative_count += model.has_indicative_names
        try:
            if errors := list_errors(model):
                wrong[seed] = errors[0]
        except ValueError as error:
            if model.has_indicative_names:
                ambiguous[seed] = str(error)
    print(f"{len(ambiguous)} of {indicative_count} models with indicative names are ambiguous.")
    assert wrong == {}
    assert len(ambiguous) <= indicative_count / 10, ambiguous

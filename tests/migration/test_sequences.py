"""Random sequences of training, saving, freezing, migrating and rescaling, against NumPy."""

import functools
import random

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_discriminative as od
from tests.helpers import assert_close, make_train_step, sample_like

B1, B2, DECAY, LAYERS = 0.9, 0.99, 0.1, 4
# No gradients make Adam take a larger step within a sequence, by the Cauchy-Schwarz inequality.
LARGEST_STEP = 1.2
START = sample_like(
    {"embed": jnp.ones((3, 2)), "layers": jnp.ones((LAYERS, 2, 2)), "head": jnp.ones((2, 2))}
)
MULTIPLIERS = {"embed": 0.5**5, "layers": 0.5 ** np.arange(4, 0, -1).reshape(-1, 1, 1), "head": 1.0}


def get_learning_rate(step):
    return 0.1 / (1 + 0.2 * step)


class Reference:
    """AdamW in which each element has a separate age, and loses its moments when it is frozen."""

    def __init__(self):
        self.w = {name: np.array(x, np.float64) for name, x in START.items()}
        self.mu, self.nu, self.age = (
            {k: np.zeros_like(x) for k, x in self.w.items()} for _ in range(3)
        )
        self.frozen, self.last_rate = dict.fromkeys(START, False), 0.0
        self.outdated = {k: np.zeros(x.shape, bool) for k, x in self.w.items()}
        self.updates, self.clock, self.scale, self.decay = 0, 0, 1.0, DECAY

    def step(self, grads):
        self.last_rate = self.scale * get_learning_rate(self.clock)
        for k, w in self.w.items():
            g, trains = np.asarray(grads[k], np.float64), np.logical_not(self.frozen[k])
            self.mu[k] = trains * (B1 * self.mu[k] + (1 - B1) * g)
            self.nu[k] = trains * (B2 * self.nu[k] + (1 - B2) * g**2)
            self.age[k] = trains * (self.age[k] + 1)
            n = np.maximum(self.age[k], 1)
            adam = self.mu[k] / (1 - B1**n) / (np.sqrt(self.nu[k] / (1 - B2**n)) + 1e-30)
            w -= trains * self.last_rate * MULTIPLIERS[k] * (adam + self.decay * w)
        self.updates, self.clock = self.updates + 1, self.clock + 1

    def freeze(self, frozen):
        self.frozen = frozen
        for k in self.w:
            for moment in (self.mu, self.nu, self.age, self.outdated):
                moment[k] = np.where(frozen[k], np.zeros_like(moment[k]), moment[k])
        if any(((age == 0) & np.logical_not(frozen[k])).any() for k, age in self.age.items()):
            for k, age in self.age.items():
                self.outdated[k] |= (age > 0) & (age < self.updates)

    def check(self, before, after):
        """A state contains only its latest restart. After an earlier one, no step may overshoot."""
        for k, w in self.w.items():
            outdated, unit = self.outdated[k], self.last_rate * MULTIPLIERS[k]
            self.w[k] = np.where(outdated, after[k], w)
            assert_close(after[k], self.w[k], atol=2e-5)
            adam = abs(after[k] - before[k] * (1 - unit * self.decay))
            assert np.all(outdated * adam <= LARGEST_STEP * unit + 1e-6)


def make_masks(layers, rows):
    return {
        "embed": np.arange(3)[:, None] < rows,
        "layers": np.reshape(layers, (-1, 1, 1)),
        "head": False,
    }


@functools.cache
def make_optimizer(layers, rows, compact):
    tx = od.finetune(
        get_learning_rate,
        b2=B2,
        layer_decay=0.5,
        depth={"embed": 0, "layers": np.arange(1, 5).reshape(-1, 1, 1), "head": 5},
        weight_decay=DECAY,
        wd_mask=True,
        frozen=make_masks(layers, rows),
        compact=compact,
    )
    return tx, jax.jit(make_train_step(tx))


@pytest.mark.end_to_end
@pytest.mark.parametrize("seed", range(16))
def test_resume_with_random_operation_sequence_matches_reference(seed):
    rng, reference, params = random.Random(seed), Reference(), START
    tx, step = make_optimizer((False,) * LAYERS, 0, False)
    state = tx.init(params)
    for iteration, action in enumerate(
        rng.choices(["train", "save", "migrate", "rescale"], [4, 1, 3, 2], k=24)
    ):
        if action == "train":
            grads = sample_like(params, seed=100 * seed + iteration + 1)
            before, (params, state) = params, step(params, state, grads)
            reference.step(grads)
            reference.check(before, params)
        elif action == "save":
            state = flax.serialization.from_bytes(
                tx.init(params), flax.serialization.to_bytes(state)
            )
        elif action == "migrate":
            choice = tuple(rng.random() < 0.5 for _ in range(LAYERS)), rng.choice([0, 2, 3])
            tx, step = make_optimizer(*choice, rng.random() < 0.5)
            state = od.migrate_state(state, tx, params)
            reference.freeze(make_masks(*choice))
        else:
            name, attribute, value = rng.choice(
                [
                    ("lr_scale", "scale", rng.random()),
                    ("weight_decay", "decay", rng.random()),
                    ("step", "clock", rng.randrange(9)),
                ]
            )
            if reset := rng.random() < 0.3:
                reference.scale, reference.decay = 1.0, DECAY
            state = od.rescale(state, reset=reset, **{name: value})
            setattr(reference, attribute, value)

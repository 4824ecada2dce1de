"""Short training trials for `find_rates`: their batches, their objective and their step."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_discriminative._utils import nnx as nnx_lib
from optax_discriminative._utils import numerics, sharding
from optax_discriminative._utils.paths import PyTree
from optax_discriminative._utils.validation import Scalar

MIN_BATCH_COUNT = 20
_MAX_CACHED_BYTES = 2**30  # Of the batches that are kept, to train on several times.


def _copy_batch[Batch](batch: Batch) -> Batch:
    """Returns a deep copy of `batch`.

    A loader may write its next batch into the memory of this one.
    """
    return jax.block_until_ready(copy.deepcopy(batch))


class BatchSource[Batch]:
    """The caller's batches, in groups of `size` micro-batches, for a search of up to `steps`
    updates.

    Attributes:
        cached: Up to `keep` updates from one pass over the batches, so that none is there twice.
        repeated: The updates, from the start again when they end, if the batches allow it.
        sample: One update.
    """

    def __init__(self, batches: Iterable[Batch], size: int, steps: int, keep: int) -> None:
        self._batches, self._size, self._needed = batches, size, size * steps
        self.cached = self._cache_updates(keep) if keep else []
        endless = self._group_batches(self._repeat_batches())
        self.sample = next(endless)
        self.repeated = itertools.chain([self.sample], endless)

    def _repeat_batches(self) -> Iterator[Batch]:
        taken = len(self.cached) * self._size if isinstance(self._batches, Iterator) else 0
        seen = 0
        while True:
            before = seen
            for batch in self._batches:
                seen += 1
                yield batch
            if seen == before or seen < MIN_BATCH_COUNT:
                raise ValueError(
                    f"`batches` ended after {seen + taken}, which is too few. Pass an iterator "
                    f"with {self._needed} batches, a list or a loader with at least "
                    f"{MIN_BATCH_COUNT}, or fewer `steps`."
                )

    def _group_batches(self, batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        copies = map(_copy_batch, batches)
        while len(update := list(itertools.islice(copies, self._size))) == self._size:
            yield update

    def _cache_updates(self, max_count: int) -> list[list[Batch]]:
        kept, size = [], 0
        for update in itertools.islice(self._group_batches(iter(self._batches)), max_count):
            kept.append(update)
            size += sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(update))
            if size >= _MAX_CACHED_BYTES and len(kept) >= MIN_BATCH_COUNT:
                break
        return kept


class Objective(NamedTuple):
    """The loss to minimize, and its arguments.

    Attributes:
        params: The trainable parameters.
        fixed: The other parameters, such as the base of a LoRA. They are never copied.
        running: What the loss itself updates, such as RNG counts and batch statistics.
        loss: Takes those three and a batch. Returns the loss and the new `running`.
    """

    params: PyTree
    fixed: PyTree
    running: PyTree
    loss: Callable[[PyTree, PyTree, PyTree, PyTree], tuple[jax.Array, PyTree]]


def build_objective(
    loss_fn: Callable[..., PyTree], model: PyTree, wrt: nnx_lib.Filter | None, has_aux: bool
) -> Objective:
    def value(model: PyTree, batch: PyTree) -> jax.Array:
        result = loss_fn(model, batch)
        if isinstance(result, tuple | list) != has_aux:
            raise TypeError(
                "`loss_fn` must return the loss, or with has_aux=True a pair (loss, aux). It "
                f"returned a {type(result).__name__}, and has_aux is {has_aux}."
            )
        return result[0] if has_aux else result

    params = nnx_lib.get_params(model, wrt)
    if not nnx_lib.is_module(model):
        return Objective(params, None, None, lambda p, _, __, batch: (value(p, batch), None))

    nnx = nnx_lib.get_nnx()
    graphdef, _, fixed, running = nnx.split(model, wrt or nnx.Param, nnx.Param, ...)
    paths = set(nnx_lib.flatten_state(running))

    def loss(
        params: PyTree, fixed: PyTree, running: PyTree, batch: PyTree
    ) -> tuple[jax.Array, PyTree]:
        copy = nnx.merge(graphdef, *jax.tree.map(lambda x: x, (params, fixed, running)))
        return value(copy, batch), nnx.state(copy, lambda path, _: path in paths)

    return Objective(params, fixed, running, loss)


_TrialState = tuple[PyTree, optax.OptState, PyTree]  # With what the loss itself updates.


class Setting(NamedTuple):
    """The learning rate, and the factor on the head's."""

    learning_rate: Scalar
    head_mult: Scalar = 1.0


class StepMetrics(NamedTuple):
    """The measurements of one update.

    Attributes:
        loss: The loss before it.
        linear_decrease: By how much it lowers the loss, as estimated from the gradient.
        change: Its norm, over that of the weights that it changes.
    """

    loss: float
    linear_decrease: float
    change: float


def _get_replicated_sharding(tree: PyTree) -> jax.sharding.Sharding:
    """Returns the sharding that replicates an array on each device that `tree` uses."""
    used = [x.sharding for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    widest = max(used, key=lambda s: s.num_devices, default=jnp.zeros(()).sharding)
    if isinstance(widest, jax.NamedSharding):
        return sharding.make_replicated_sharding(widest.mesh)
    return widest


def _copy_array(x: jax.Array | np.ndarray) -> jax.Array:
    return jnp.array(x, jnp.result_type(x))  # The dtype is named, so that it is not a weak one.


def _replace_float0(grad: jax.Array, param: jax.Array) -> jax.Array:
    """Returns zeros in place of the gradient of a quantized weight, whose dtype supports no
    arithmetic.
    """
    return jnp.zeros_like(param) if grad.dtype == jax.dtypes.float0 else grad


class Trials[Batch]:
    """Each trial begins at the objective's parameters, which are never written to.

    A step takes one list of micro-batches. It leaves out those whose gradient is not finite.

    Attributes:
        step_count: The steps of all trials so far.
        losses: Their finite losses.
        has_nonfinite_batch: Whether a trial continued after a loss that was not finite.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Callable[[Setting], optax.GradientTransformation],
        sample: list[Batch],
        on_step: Callable[[int], None],
    ) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._on_step = on_step
        self._init = optimizer(Setting(1.0)).init
        self._state: _TrialState | None = None
        self.step_count = 0
        self.losses: list[float] = []
        self.has_nonfinite_batch = self._has_skipped = False
        replicated = _get_replicated_sharding((objective.params, objective.fixed, sample))

        def get_sharding(x: PyTree) -> jax.sharding.Sharding:
            is_spread = isinstance(x, jax.Array) and x.sharding.device_set == replicated.device_set
            return x.sharding if is_spread else replicated

        # A state that came back in another layout would be compiled for again.
        self._shardings = jax.tree.map(get_sharding, self._init_state())
        self._step = jax.jit(
            self._compute_step, donate_argnums=0, out_shardings=(self._shardings, replicated)
        )

    def _init_state(self) -> _TrialState:
        params, running = jax.tree.map(
            _copy_array, (self._objective.params, self._objective.running)
        )
        return params, self._init(params), running

    def _compute_step(
        self, trial_state: _TrialState, fixed: PyTree, batch: Batch, setting: Setting
    ) -> tuple[_TrialState, jax.Array]:
        params, state, running = trial_state
        with_gradients = jax.value_and_grad(self._objective.loss, has_aux=True, allow_int=True)
        (loss, running), grads = with_gradients(params, fixed, running, batch)
        grads = jax.tree.map(_replace_float0, grads, params)
        updates, state = self._optimizer(setting).update(grads, state, params)
        g, u, w = jax.tree.map(numerics.promote_to_float32, (grads, updates, params))
        sums = [
            jax.tree.map(lambda g, u: -g * u, g, u),
            jax.tree.map(jnp.square, u),
            jax.tree.map(lambda u, w: jnp.where(u == 0, 0, w * w), u, w),
        ]
        metrics = jnp.array([loss, *map(optax.tree.sum, sums)], float)
        is_finite = jnp.isfinite(metrics).all()
        new_state = optax.apply_updates(params, updates), state, running
        return optax.tree.where(is_finite, new_state, trial_state), jnp.where(
            is_finite, metrics, jnp.nan
        )

    def restart(self) -> None:
        self._state = None  # Frees the last trial's memory first.
        self._state, self._has_skipped = jax.device_put(self._init_state(), self._shardings), False

    def _run_micro_step(self, batch: Batch, setting: Setting) -> np.ndarray:
        rates = jax.tree.map(np.float32, setting)
        self._state, on_device = self._step(self._state, self._objective.fixed, batch, rates)
        metrics = np.asarray(on_device.addressable_data(0), float)
        if np.isnan(metrics[0]):
            self._has_skipped = True
        else:
            self.losses.append(metrics[0])
            self.has_nonfinite_batch |= self._has_skipped
        return metrics

    def run_step(self, update: list[Batch], setting: Setting) -> StepMetrics:
        all_metrics = [self._run_micro_step(batch, setting) for batch in update]
        # The optimizer waits for a whole number of micro-batches, so finite ones replace the
        # others.
        finite_batches = [
            batch
            for batch, batch_metrics in zip(update, all_metrics, strict=True)
            if np.isfinite(batch_metrics[0])
        ]
        for i, batch in zip(
            np.flatnonzero(np.isnan(np.stack(all_metrics))[:, 0]),
            itertools.cycle(finite_batches),
        ):
            all_metrics[i] = self._run_micro_step(batch, setting)
        self.step_count += 1
        self._on_step(self.step_count)
        loss, linear_decrease, step, weights = np.sum(all_metrics, axis=0).tolist()
        change = (step / weights) ** 0.5 if weights else 0.0
        return StepMetrics(loss / len(all_metrics), linear_decrease, change)

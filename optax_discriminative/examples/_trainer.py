"""The optimizer that the flags describe, and two ways to run its step on the devices of all hosts.

No method of a `Trainer` waits for its result.
"""

import abc
import concurrent.futures
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm

import optax_discriminative as od
from optax_discriminative.examples import _runtime, _vit
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._data import ImageBatch
from optax_discriminative.examples._errors import UserError

# The learning rate and the drift of each depth.
Layers = dict[str, dict[Hashable, jax.Array]]

_AXIS = "devices"


class State(NamedTuple):
    params: optax.Params
    opt_state: optax.OptState


class Totals(NamedTuple):
    """What all hosts receive for a batch: a sum, its number of images, and any reason to stop."""

    value: jax.Array
    images: jax.Array
    stop: jax.Array


class Evaluation(NamedTuple):
    """The number of correct predictions on a batch, and the sum of its losses."""

    hits: Totals
    losses: Totals


def read_scalar(x: jax.Array) -> float:
    """Waits for a scalar that each device stores."""
    return np.asarray(x.addressable_data(0)).item()


def _make_abstract[Tree](tree: Tree) -> Tree:
    """Returns the shapes and shardings of `tree`, which outlive the arrays that a step donates."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None)),
        tree,
    )


class Trainer(abc.ABC):
    """Stores a state on the devices. It takes and returns arrays that span all hosts."""

    state: State
    _initial: optax.Params | None
    _axis: str | None = None
    _is_compiled = False

    def __init__(
        self, model: _vit.ViT, tx: optax.GradientTransformation, settings: Settings
    ) -> None:
        self.model, self.tx, self.settings = model, tx, settings
        self.mesh = jax.sharding.Mesh(jax.devices(), (_AXIS,))
        self._step = self._compile(self._take_step, donate=(0,))
        self._evaluate = self._compile(self._evaluate_batch)
        self._layers = self._compile(self._measure)
        self._averaged = self._compile(lambda state: od.averaged(state.opt_state, state.params))

    @abc.abstractmethod
    def get_sharding(self, shape: tuple[int, ...]) -> jax.NamedSharding:
        """Returns the sharding of a parameter, or of a leaf of the optimizer state."""

    @abc.abstractmethod
    def start(self, state: State, initial: optax.Params | None = None) -> None:
        """Takes over a state. `initial` are the weights that drift is measured from."""

    @abc.abstractmethod
    def to_global[Tree](self, tree: Tree) -> Tree:
        """Converts a subtree of `state` to the form that `start` takes."""

    @abc.abstractmethod
    def _compile[Tree](
        self, f: Callable[..., Tree], donate: Sequence[int] = ()
    ) -> Callable[..., Tree]: ...

    @abc.abstractmethod
    def _feed(self, host_batch: np.ndarray) -> jax.Array | np.ndarray: ...

    def make_abstract[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.get_sharding(x.shape)),
            tree,
        )

    def shard_tree[Tree](self, tree: Tree) -> Tree:
        """Shards arrays over the devices.

        An array that is on this host alone must be equal on all hosts.
        """

        def shard_leaf(x: jax.Array | np.ndarray) -> jax.Array:
            if isinstance(x, jax.Array) and len(x.sharding.device_set) == self.mesh.size:
                return jax.device_put(x, self.get_sharding(x.shape))
            host_array = np.asarray(x)
            return jax.make_array_from_callback(
                x.shape,
                self.get_sharding(x.shape),
                lambda index: np.array(host_array[index]),
            )

        return jax.tree.map(shard_leaf, tree)

    def step(self, batch: ImageBatch, stop: int = 0) -> Totals:
        """Trains on a batch, and sums its losses."""
        fed = self._feed_batch(batch, stop)
        if self._is_compiled or jax.process_count() > 1:  # There, pmap takes only real arrays.
            self.state, totals = self._step(self.state, *fed)
            return totals
        # Compiling the step leaves cores idle, so a thread compiles the other programs meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            others = pool.submit(
                self._compile_others, *_make_abstract((self.state, self._initial, *fed))
            )
            self.state, totals = self._step(self.state, *fed)
        others.result()
        self._is_compiled = True
        return totals

    def _compile_others(
        self, state: State, initial: optax.Params | None, batch: ImageBatch, stop: jax.Array
    ) -> None:
        cast(jax.stages.Wrapped, self._evaluate).lower(state.params, batch, stop).compile()
        if initial is not None:
            cast(jax.stages.Wrapped, self._layers).lower(state, initial).compile()

    def get_eval_params(self) -> optax.Params:
        """Returns the parameters to evaluate and to export."""
        return self._averaged(self.state) if self.settings.ema else self.state.params

    def evaluate(self, weights: optax.Params, batch: ImageBatch, stop: int = 0) -> Evaluation:
        return self._evaluate(weights, *self._feed_batch(batch, stop))

    def measure_layers(self) -> Layers:
        return self._layers(self.state, self._initial)

    def shard_batch(self, host_batch: np.ndarray) -> jax.Array:
        """Joins each host's shard of a batch into a global array."""
        by_image = jax.NamedSharding(self.mesh, jax.P(_AXIS))
        return jax.make_array_from_process_local_data(by_image, host_batch)

    def compute_loss(
        self, params: optax.Params, batch: ImageBatch, count: jax.Array | None = None
    ) -> jax.Array:
        """Returns the sum over the batch, divided by `count`, which by default makes it the
        mean.
        """
        logits = self._compute_logits(params, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        count = batch.weights.sum() if count is None else count
        return jnp.sum(losses * batch.weights) / jnp.maximum(count, 1)

    def _feed_batch(self, batch: ImageBatch, stop: int) -> tuple[ImageBatch, jax.Array]:
        return jax.tree.map(self._feed, (batch, np.full_like(batch.labels, stop)))

    def _sum_over_devices[Tree](self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, self._axis) if self._axis else tree

    def _compute_totals(self, device_sum: jax.Array, batch: ImageBatch, stop: jax.Array) -> Totals:
        reason = jax.lax.pmax(stop.max(), self._axis) if self._axis else stop.max()
        return Totals(*self._sum_over_devices((device_sum, batch.weights.sum())), reason)

    def _compute_logits(self, params: optax.Params, batch: ImageBatch) -> jax.Array:
        return jnp.asarray(self.model.apply({"params": params}, batch.images))

    def _take_step(self, state: State, batch: ImageBatch, stop: jax.Array) -> tuple[State, Totals]:
        count = self._sum_over_devices(batch.weights.sum())
        loss_fn = (
            od.skip_frozen(self.compute_loss, self.settings.frozen)
            if self.settings.frozen
            else self.compute_loss
        )
        loss, grads = jax.value_and_grad(loss_fn)(state.params, batch, count)
        updates, opt_state = self.tx.update(
            self._sum_over_devices(grads), state.opt_state, state.params
        )
        state = State(optax.apply_updates(state.params, updates), opt_state)
        return state, self._compute_totals(loss * count, batch, stop)

    def _evaluate_batch(
        self, params: optax.Params, batch: ImageBatch, stop: jax.Array
    ) -> Evaluation:
        logits = self._compute_logits(params, batch)
        is_correct = logits.argmax(-1) == batch.labels
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return Evaluation(
            hits=self._compute_totals(jnp.sum(is_correct * batch.weights), batch, stop),
            losses=self._compute_totals(jnp.sum(losses * batch.weights), batch, stop),
        )

    def _measure(self, state: State, initial: optax.Params | None) -> Layers:
        params, depth = state.params, od.label_by_depth()
        stats = od.layer_stats(params, params, depth, initial=initial)
        return {
            "rate": od.layer_rates(self.tx, state.opt_state, params, depth),
            "drift": {label: layer_stats["drift"] for label, layer_stats in stats.items()},
        }


def _reshape_shards(x: jax.Array, shape: tuple[int, ...], sharding: jax.NamedSharding) -> jax.Array:
    """Adds or drops the axis of `pmap`, on each device's own copy."""
    shards = [shard.data.reshape(sharding.shard_shape(shape)) for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


class Pmap(Trainer):
    """Each device stores all parameters, and takes its shard of the batch."""

    _axis = _AXIS

    def get_sharding(self, shape: tuple[int, ...]) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P())

    def start(self, state: State, initial: optax.Params | None = None) -> None:
        local = jax.NamedSharding(self.mesh.local_mesh, jax.P(_AXIS))
        self.state, self._initial = jax.tree.map(
            lambda x: _reshape_shards(self.shard_tree(x), (local.num_devices, *x.shape), local),
            (state, initial),
        )

    def to_global[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: _reshape_shards(x, x.shape[1:], self.get_sharding(x.shape)), tree
        )

    def _compile[Tree](
        self, f: Callable[..., Tree], donate: Sequence[int] = ()
    ) -> Callable[..., Tree]:
        return jax.pmap(f, _AXIS, donate_argnums=donate)

    def _feed(self, host_batch: np.ndarray) -> np.ndarray:
        return host_batch.reshape(jax.local_device_count(), -1, *host_batch.shape[1:])


class ShardedJit(Trainer):
    """The batch, the parameters and the optimizer's state are all split across the devices."""

    def get_sharding(self, shape: tuple[int, ...]) -> jax.NamedSharding:
        even = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        largest = max(even, key=shape.__getitem__, default=None)
        names = (_AXIS if axis == largest else None for axis in range(len(shape)))
        return jax.NamedSharding(self.mesh, jax.P(*names))

    def start(self, state: State, initial: optax.Params | None = None) -> None:
        self.state, self._initial = self.shard_tree((state, initial))

    def to_global[Tree](self, tree: Tree) -> Tree:
        return tree

    def _compile[Tree](
        self, f: Callable[..., Tree], donate: Sequence[int] = ()
    ) -> Callable[..., Tree]:
        def constrain_leaf(x: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(x, self.get_sharding(jnp.shape(x)))

        return jax.jit(lambda *args: jax.tree.map(constrain_leaf, f(*args)), donate_argnums=donate)

    def _feed(self, host_batch: np.ndarray) -> jax.Array:
        return self.shard_batch(host_batch)


SEARCH_STEPS = 100
_CLIP_NORM = 1.0


class _FinetuneArguments(TypedDict):
    layer_decay: float
    weight_decay: float
    frozen: Sequence[str]
    clip_norm: float | None
    compact: bool | None
    accumulate: int | None
    rounding: Literal["exact", "stochastic"] | None


def _make_arguments(settings: Settings, clip_norm: float | None) -> _FinetuneArguments:
    """Returns the arguments of `finetune`, except the learning rates and the average."""
    return _FinetuneArguments(
        layer_decay=settings.layer_decay,
        weight_decay=settings.weight_decay,
        frozen=settings.frozen,
        clip_norm=clip_norm,
        compact=settings.compact,
        accumulate=settings.accumulate if settings.accumulate > 1 else None,
        rounding=None if settings.param_dtype == "float32" else settings.rounding,
    )


def _build_optimizer(
    settings: Settings, learning_rate: optax.ScalarOrSchedule, clip_norm: float | None
) -> optax.GradientTransformation:
    arguments, ema = _make_arguments(settings, clip_norm), settings.ema or None
    if settings.optimizer == "adamw":
        return od.finetune(learning_rate, head_mult=settings.head_mult, ema=ema, **arguments)
    # A trust ratio would limit the updates of the head, which starts at zero, to its own size.
    adapted = od.weight_decay_mask(exclude="head")
    optimizer = od.lars if settings.optimizer == "lars" else od.lamb
    return optimizer(
        learning_rate,
        head_mult=settings.head_mult,
        ema=ema,
        adapt_mask=adapted,
        **arguments,
    )


def build_scheduled_optimizer(settings: Settings) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, settings.lr / settings.head_mult, settings.steps // 10, settings.steps
    )
    return _build_optimizer(settings, schedule, _CLIP_NORM)


def search_learning_rates(
    settings: Settings,
    loss: Callable[[optax.Params, ImageBatch], jax.Array],
    params: optax.Params,
    batches: Iterable[ImageBatch],
) -> Settings:
    with tqdm.tqdm(
        desc="Finding rates", total=SEARCH_STEPS, disable=not _runtime.is_primary_host()
    ) as bar:
        rates = od.find_rates(
            loss,
            params,
            batches,
            head="head",
            steps=SEARCH_STEPS,
            run_steps=settings.steps,
            progress=lambda *_: bar.update(),
            **_make_arguments(settings, _CLIP_NORM),
        )
    if rates.learning_rate is None:
        raise UserError("--lr auto found no learning rate. Pass --resume with a number for --lr.")
    _runtime.print_on_primary_host(f"Found {rates}\n")
    head_mult = cast(dict[str, float], rates.lr_mults).get("head", 1.0)
    lr = round(rates.learning_rate * head_mult, 12)
    return dataclasses.replace(settings, lr=lr, head_mult=head_mult, search="done")


def get_state_settings(settings: Settings) -> tuple[object, ...]:
    """Returns the settings that may change on resume, and that the optimizer's state depends on."""
    return (
        list(settings.frozen),
        settings.weight_decay,
        settings.accumulate,
        settings.rounding,
        bool(settings.ema),
    )


def describe_optimizer(s: Settings, params: optax.Params) -> od.Report:
    """Reports each layer's learning rate at the peak of the schedule, for unclipped gradients."""
    try:
        return od.describe(_build_optimizer(s, s.lr * s.lr_scale / s.head_mult, None), params)
    except ValueError as error:
        raise UserError(str(error)) from error

"""Checks, on import, that Keras is installed and runs on JAX."""

_SET_JAX = (
    'Set os.environ["KERAS_BACKEND"] = "jax" before Keras is first imported, or set "backend" to '
    '"jax" in ~/.keras/keras.json.'
)

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise ImportError('This needs Keras: pip install "optax-discriminative[keras]".') from error
    raise ImportError(f"Keras cannot start without {error.name}. {_SET_JAX}") from error

if keras.backend.backend() != "jax":
    raise ImportError(
        f"This needs Keras's JAX backend, but it runs on {keras.backend.backend()}. {_SET_JAX}"
    )

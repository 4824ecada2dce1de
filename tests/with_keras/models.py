import keras
import numpy as np
from keras import layers

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = np.tanh(X[:, :2] * 2)


def seed_weights(model):
    rng = np.random.default_rng(1)
    for variable in model.trainable_variables:
        variable.assign(rng.normal(0, 0.5, variable.shape))
    return model


def make_transfer_model(**first_layer):
    """A nested backbone, of which one layer shares its name with the head."""
    first = layers.Dense(4, "tanh", name="first", **first_layer)
    backbone = keras.Sequential([first, layers.Dense(4, "tanh", name="fc")], name="backbone")
    inputs = keras.Input((4,))
    return seed_weights(keras.Model(inputs, layers.Dense(2, name="fc")(backbone(inputs))))


def get_values(model):
    return [np.array(x.numpy(), np.float32) for x in model.weights]


def fit_model(model, optimizer=None, epochs=1, batch_size=4, **options):
    if optimizer is not None:
        model.compile(optimizer, "mse")
    model.fit(X, Y, batch_size, epochs, verbose=0, shuffle=False, **options)
    return get_values(model)

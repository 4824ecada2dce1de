import keras
import pytest


@pytest.fixture(autouse=True)
def reset_keras():
    """Names, the dtype policy and the distribution are global."""
    keras.utils.set_random_seed(0)
    yield
    keras.backend.clear_session(free_memory=False)

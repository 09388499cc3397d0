import numpy as np
import pytest

from tests.formats.tflite import cases


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    cases.random.bit_generator.state = np.random.default_rng(1).bit_generator.state

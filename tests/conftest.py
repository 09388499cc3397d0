import os
import sys

import pytest

# With the compiler imported, trainers of small models use it and start no process of their own.
import shohin.compiler.building  # noqa: F401

# The peers that serve as oracles must not report home. OpenVINO does so as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests start with an empty cache, and leave the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOHIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield

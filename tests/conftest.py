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


# Peers that CI's main environment lacks on purpose, and what depends on the platform.
_MAY_BE_ABSENT = ("flwr", "Flower", "llama_cpp", "onert", "dataset-fashion-mnist")
_MAY_BE_ABSENT += ("this processor lacks", "only an emulator")


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = str(report.longrepr[-1])
        if not any(name in reason for name in _MAY_BE_ABSENT):
            report.outcome, report.longrepr = "failed", f"Under CI this may not skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))

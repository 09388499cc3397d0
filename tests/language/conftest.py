import pytest

import shohin
from tests.language.building import build


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="package")
def language(tiny):
    return shohin.LanguageModel(tiny, threads=1)

import pytest

from tests import in_process
from tests.structured.models import chat_model


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def pipe(thinker):
    with in_process.pipeline(thinker) as pipe:
        yield pipe

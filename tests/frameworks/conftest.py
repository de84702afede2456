import pytest

from tests.frameworks import data
from tests.origin import Origin


@pytest.fixture(scope="module")
def served():
    origin = Origin()
    data.serve(origin)
    yield origin
    origin.close()

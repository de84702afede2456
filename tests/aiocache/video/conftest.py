import secrets

import pytest

from aiocache.video import SharedGopStore, VideoReader
from tests.aiocache.video.support import audit, store_files
from tests.support import until


@pytest.fixture
def store_id():
    """After the test, nothing of this store may be left in shared memory."""
    number = secrets.randbits(48)
    yield number
    until(lambda: not store_files(number))


@pytest.fixture
def create(store_id):
    """Makes the test's store. Afterwards its books must balance."""
    made = []

    def create_one(capacity=8, **options):
        made.append(SharedGopStore.create(capacity, store_id, **options))
        return made[-1]

    yield create_one
    for store in made:
        try:
            audit(store)
        finally:
            store.cleanup()


@pytest.fixture
def store(create):
    return create()


@pytest.fixture
def reader(cache, create):
    with VideoReader(cache=cache, store=create(64)) as reader:
        yield reader

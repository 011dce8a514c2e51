from contextlib import closing

import pytest

from tests.sweeping.scene import Scene


@pytest.fixture
def scene(app, url):
    with closing(Scene(app, url)) as scene:
        yield scene

import pytest
from support import CPU

import redraft


@pytest.fixture(scope="session")
def engine():
    with redraft.Engine.demo(slots=4, **CPU) as engine:
        yield engine

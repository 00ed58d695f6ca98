import logging

import pytest

from qba_gym.vllm.plan import log


@pytest.fixture
def logged(caplog):
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield lambda text: sum(text in record.getMessage() for record in set(caplog.records))
    log.removeHandler(caplog.handler)

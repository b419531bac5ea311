import pytest


@pytest.fixture(autouse=True)
def _every_op_gets_nan_buffers(nan_buffers):
    pass

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ["BPROP_VERIFY_IR"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def ctrl_c():
    """Make SIGINT raise KeyboardInterrupt, even in a background job, which inherits SIG_IGN."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

pytest.register_assert_rewrite("harness")

from harness import DEVICES  # noqa: E402


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param

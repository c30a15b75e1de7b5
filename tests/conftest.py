import os
import re

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

pytest.register_assert_rewrite("harness")

from harness import DEVICES, UNOPTIMIZED, assert_gives, counting, cpu_session, mlx_session  # noqa: E402


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def rewrites(device, capfd):
    """Checks a model on the feeds; returns its rewrites and the kernels that a GPU gets for the first."""

    def run(model, *feeds):
        session = mlx_session(model, device, UNOPTIMIZED, verbose=1)
        (names,) = re.findall(r"rewrites: \[(.*)\]", capfd.readouterr().err)
        for feed in feeds:
            assert_gives(session, feed, cpu_session(model, UNOPTIMIZED).run(None, feed))
        counted = session if device != "cpu" else mlx_session(model, "cpu_as_gpu", UNOPTIMIZED)
        with counting() as work:
            counted.run(None, feeds[0])
        return names, work["kernels"]

    return run

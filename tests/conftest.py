import os
import re

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

pytest.register_assert_rewrite("support")

from support.harness import (  # noqa: E402
    DEVICES,
    UNOPTIMIZED,
    assert_gives,
    counting,
    cpu_session,
    mlx_session,
    parse,
)


def pytest_sessionstart():
    """A device that is missing would otherwise fail thousands of tests, one by one."""
    for device in DEVICES:
        try:
            mlx_session(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), device)
        except Exception as error:
            pytest.exit(f"cannot test device={device}: {error}", pytest.ExitCode.TESTS_FAILED)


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

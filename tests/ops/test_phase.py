"""Phases as exporters write them, from a spectrum's two parts."""

import numpy as np
import pytest

from support.harness import cpu_session, i64, mlx_session, parse


@pytest.mark.parametrize("transform", ['STFT(x, size, "", size)', "DFT<onesided = 1>(x)"])
def test_bins_that_cancel_still_have_a_phase(device, transform):
    model = parse(
        f"""g (float[1, 20, 1] x) => (float[] phase) {{
            spectrum = {transform}
            real, imaginary = Split<axis = -1, num_outputs = 2>(spectrum)
            slope = Div(imaginary, real)
            phase = Atan(slope)
        }}""",
        size=i64(20),
    )
    for session in (cpu_session(model), mlx_session(model, device)):
        assert np.isfinite(session.run(None, {"x": np.full((1, 20, 1), 0.3, np.float32)})).all()

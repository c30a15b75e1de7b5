"""A failure of the GPU ends in an error, however late it is reported, and leaves nothing behind.

`cpu_as_gpu` fails the evaluation that it is asked to, and like Metal says so only when the host next
synchronizes.
"""

import threading

import numpy as np
import pytest

import ort_mlx
from support.harness import assert_close, counting, cpu_session, i64, mlx_session, parse, rand

FAILURE = "the GPU failed"
FEED = {"x": rand(3 << 19)}
CHAIN = "a = Neg(x)\n b = Concat<axis = 0>(a, x)\n c = Abs(b)\n d = Concat<axis = 0>(c, a)\n"
COUNT = "peak = ReduceMax(d)\n count = Cast<to = 7>(peak)\n"
GRAPHS = {
    "one evaluation": "y = Relu(x)",
    "several in flight": CHAIN + "y = Relu(d)",
    "a read-back": CHAIN + COUNT + "y = ConstantOfShape(count)",
    "a read-back for the host": CHAIN + COUNT + "some = Expand(one, count)\n y = Cast<to = 1>(some)",
    "a check on the device": CHAIN + COUNT + "picked = Gather(d, count)\n e = Neg(d)\n y = Add(e, picked)",
}


@pytest.fixture
def fail_evaluation(monkeypatch):
    """Makes the nth evaluation from now fail."""

    def arm(nth):
        monkeypatch.setenv("ORT_MLX_TEST_FAILING_EVALUATION", str(ort_mlx.counters()["evaluations"] + nth))

    return arm


@pytest.mark.parametrize("body", GRAPHS.values(), ids=GRAPHS)
def test_whichever_evaluation_fails_the_run_does_and_the_next_is_right(fail_evaluation, body):
    model = parse(f"g (float[N] x) => (float[M] y) {{ {body} }}", one=i64([1]))
    session = mlx_session(model, "cpu_as_gpu", compile="off")
    want = cpu_session(model).run(None, FEED)
    with counting() as work:
        session.run(None, FEED)
    assert work["evaluations"] >= (2 if "Concat" in body else 1)
    for nth in range(1, work["evaluations"] + 1):
        fail_evaluation(nth)
        with pytest.raises(Exception, match=FAILURE):
            session.run(None, FEED)
        assert_close(session.run(None, FEED), want)


def test_nothing_reaches_the_callers_buffer(fail_evaluation):
    session = mlx_session(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "cpu_as_gpu")
    y = np.zeros(4, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.ones(4, np.float32))
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    fail_evaluation(1)
    with pytest.raises(Exception, match=rf'node "y" \(Neg\) or one before it: {FAILURE}'):
        session.run_with_iobinding(binding)
    assert not y.any()


def test_a_flag_from_a_failed_device_is_not_taken_for_a_bad_index(fail_evaluation):
    body = "at = Cast<to = 7>(x)\n picked = Gather(x, at)\n" + CHAIN + "y = Concat<axis = 0>(d, picked)"
    session = mlx_session(parse(f"g (float[N] x) => (float[M] y) {{ {body} }}"), "cpu_as_gpu")
    feed = {"x": FEED["x"] + 1e7}
    with pytest.raises(Exception, match="index"):
        session.run(None, feed)
    fail_evaluation(1)
    with pytest.raises(Exception, match=FAILURE):
        session.run(None, feed)


def test_a_weight_that_failed_to_prepare_fails_the_load(fail_evaluation):
    model = parse("g (float[1, 8, 9] x) => (y) { y = Conv(x, w) }", w=rand(16, 8, 3))
    # Preparing is left out of the counters, so the number of the last evaluation stands for it.
    fail_evaluation(0)
    with pytest.raises(Exception, match=f"Conv.*{FAILURE}"):
        mlx_session(model, "cpu_as_gpu")


def test_a_failure_stays_with_its_run_while_sessions_take_turns(fail_evaluation):
    loop = parse("""
        g (int64 trips, float[N] x) => (float[N] y) {
            y = Loop(trips, "", x) <
                body = step (int64 i, bool go, float[N] state) => (bool go, float[N] next) {
                    next = Neg(state)
                }
            >
        }""")
    long_session = mlx_session(loop, "cpu_as_gpu")
    short_session = mlx_session(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), "cpu_as_gpu")
    errors = []

    def run_for_long():
        try:
            long_session.run(None, {"trips": i64(20_000), "x": FEED["x"]})
        except Exception as error:
            errors.append(str(error))

    before = ort_mlx.counters()["evaluations"]
    fail_evaluation(1)
    thread = threading.Thread(target=run_for_long)
    thread.start()
    while thread.is_alive() and ort_mlx.counters()["evaluations"] == before:
        thread.join(0.001)
    assert_close(short_session.run(None, {"x": rand(3)}), [-rand(3)])
    thread.join()
    assert len(errors) == 1 and FAILURE in errors[0]

import numpy as np
import pytest

from support.harness import (
    assert_close,
    check,
    counting,
    cpu_session,
    f32,
    i64,
    open_session,
    parse,
    placement,
    rand,
)

BRANCHES = """
    g (float[2, 3] x, bool outer) => (float[] y) {
        doubled = Add(x, x)
        y = If(outer) <
            then_branch = nested () => (float[] a) {
                mean = ReduceMean<keepdims = 0>(x)
                positive = Relu(mean)
                inner = Cast<to = 9>(positive)
                a = If(inner) <
                    then_branch = project () => (float[] b) { b = MatMul(x, w) },
                    else_branch = scale () => (float[] c) <float own = {2}> { c = Mul(doubled, own) }
                >
            },
            else_branch = shift () => (float[] d) <float own = {5}> { e = Add(doubled, own)  d = Erf(e) }
        >
    }"""
BRANCH_FEEDS = [
    {"x": rand(2, 3) + by, "outer": np.array(on)} for by, on in [(3, True), (-3, True), (-2, False)]
]


def test_nested_branches_see_outer_values_and_their_own_weights(device):
    check(parse(BRANCHES, w=rand(3, 300)), device, *BRANCH_FEEDS)


@pytest.mark.parametrize(("exclude", "left"), [("If", ["If", "If"]), ("Erf", ["Erf", "If"])])
def test_the_bodies_of_a_refused_node_still_run_on_mlx(device, exclude, left):
    model = parse(BRANCHES, w=rand(3, 300))
    session = open_session(model, device=device, exclude=exclude)
    assert placement(session)[1] == left
    for feed in BRANCH_FEEDS:
        assert_close(session.run(None, feed), cpu_session(model).run(None, feed))


COUNTDOWN = """
    g (int64 trips, bool start, float[3] x, float[1] fuel) => (float[] grown, float[] left, float[] trace) {
        grown, left, trace = Loop(TRIPS, start, x, fuel) <
            body = step (int64 i, bool going, float[] so_far, float[1] tank)
                => (bool[1] again, float[] longer, float[1] less, float[3] row) {
                index = Cast<to = 1>(i)
                row = Mul(x, index)
                longer = Concat<axis = 0>(so_far, row)
                burnt = Sub(tank, one)
                less = Relu(burnt)
                again = Cast<to = 9>(less)
            }
        >
    }"""


@pytest.mark.parametrize("trips", ["trips", '""'])
def test_a_loop_ends_by_count_or_condition_and_its_state_may_grow(device, trips):
    runs = [(4, True, 9), (9, True, 2), (0, True, 1), (5, False, 3), (-1, True, 2)]
    feeds = [
        {"trips": i64(n), "start": np.array(go), "x": rand(3), "fuel": f32([fuel])} for n, go, fuel in runs
    ]
    check(parse(COUNTDOWN.replace("TRIPS", trips), one=f32(1)), device, *feeds)


def test_a_long_counted_loop_never_reads_back(device):
    model = parse("""
        g (int64 trips, float[4, 300] table, float[300] x) => (float[300] y, float[N, 300] all) {
            y, all = Loop(trips, "", x) <
                body = step (int64 i, bool going, float[300] sum)
                    => (bool again, float[300] next, float[300] seen) <int64 stride = {1000}> {
                    again = Identity(going)
                    which = Div(i, stride)
                    row = Gather(table, which)
                    next = Add(sum, row)
                    seen = Identity(sum)
                }
            >
        }""")
    feed = {"trips": i64(4000), "table": rand(4, 300), "x": rand(300)}
    with counting() as work:
        session = check(model, device, feed)
    assert work["read_backs"] == 0
    with pytest.raises(Exception, match=r"\(Loop\).*\(Gather\): index 4 is outside"):
        session.run(None, {**feed, "trips": i64(4001)})


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [1],",
        "scan_input_axes = [1, -1], scan_output_axes = [-1],",
    ],
)
def test_scan(device, attributes):
    model = parse(f"""
        g (float[3] start, float[3, 3] a, float[3, 3] b) => (float[3] total, float[3, 3] trace) {{
            total, trace = Scan(start, a, b) <num_scan_inputs = 2, {attributes}
                body = step (float[3] sum, float[3] u, float[3] v) => (float[3] next, float[3] seen) {{
                    product = Mul(u, v)
                    next = Add(sum, product)
                    seen = Sub(next, start)
                }}
            >
        }}""")
    check(model, device, {"start": rand(3), "a": rand(3, 3), "b": rand(3, 3, seed=1)})


def test_scan_of_opset_8_stops_each_row_at_its_length(device):
    graph = """
        g (int64[2] lengths, float[2, 3] start, float[2, 4, 3] x)
            => (float[2, 3] total, float[2, 4, 3] trace) {
            total, trace = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
                body = step (float[3] sum, float[3] u) => (float[3] next, float[3] seen) {
                    next = Add(sum, u)
                    seen = Relu(next)
                }
            >
        }"""
    check(parse(graph, opset=8), device, {"lengths": i64([2, 4]), "start": rand(2, 3), "x": rand(2, 4, 3)})

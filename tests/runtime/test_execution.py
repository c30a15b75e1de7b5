from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from support.harness import (
    assert_close,
    check,
    counting,
    cpu_session,
    i64,
    mlx_session,
    open_session,
    parse,
    placement,
    rand,
)


def test_shape_arithmetic_needs_no_kernel_and_no_read_back(device):
    model = parse(
        """g (float[B, T, C] x, int64[1] heads) => (float[B, T, H, D] y) {
            positive = Relu(x)
            dims = Shape(positive)
            outer = Slice(dims, zero, two)
            width = Gather(dims, two)
            size = Div(width, heads)
            target = Concat<axis = 0>(outer, heads, size)
            y = Reshape(positive, target)
        }""",
        zero=i64([0]),
        two=i64([2]),
    )
    feeds = [{"x": rand(2, 3, 12), "heads": i64([4])}, {"x": rand(1, 5, 6), "heads": i64([2])}]
    session = check(model, device, *feeds)
    with counting() as work:
        session.run(None, feeds[0])
    assert (work["kernels"], work["read_backs"], work["evaluations"]) == (1, 0, 1)


def test_a_shape_that_depends_on_data_is_read_back_inside_the_partition(device):
    model = parse(
        """g (float[N] x, float[1, 2] gate) => (float[M] y) {
            product = MatMul(gate, w)
            end = Cast<to = 7>(product)
            y = Slice(x, zero, end)
        }""",
        w=np.ones(2, np.float32),
        zero=i64([0]),
    )
    feeds = [{"x": rand(9), "gate": np.float32([[n, 1]])} for n in (2, -1, 20)]
    session = check(model, device, *feeds)
    with counting() as work:
        session.run(None, feeds[0])
    assert work["read_backs"] == 1


def test_outputs_may_be_weights_inputs_strided_or_repeated(device):
    model = parse(
        """g (float[N, 3] x) => (float[3, 3] w, float[N, 3] echo, float[3, N] turned, float[2, N, 3] wide,
                                 float[N, 3] y, float[N, 3] same) {
            echo = Identity(x)
            y = MatMul(x, w)
            turned = Transpose(y)
            wide = Expand(y, twice)
            same = Identity(y)
        }""",
        w=rand(3, 3),
        twice=i64([2, 1, 1]),
    )
    check(model, device, *({"x": rand(n, 3)} for n in (2, 0, 1, 9000)))


def test_a_weight_that_is_also_an_input_can_be_overridden(device):
    model = parse("g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }", w=rand(3))
    check(model, device, {"x": rand(3, seed=1)}, {"x": rand(3, seed=1), "w": rand(3, seed=2)})


@pytest.mark.parametrize("names", [("sum", "echo"), ("echo", "sum")])
def test_an_output_bound_to_an_input_buffer_does_not_spoil_another(device, names):
    outputs = ", ".join(f"float[N] {name}" for name in names)
    model = parse(
        f"g (float[N] x) => ({outputs}) {{ sum = Add(x, x)\n echo = Reshape(x, flat) }}", flat=i64([-1])
    )
    session = mlx_session(model, device)
    x = rand(50_000)
    shared = ort.OrtValue.ortvalue_from_numpy(x.copy())
    echo = ort.OrtValue.ortvalue_from_numpy(0 * x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", shared)
    binding.bind_ortvalue_output("sum", shared)
    binding.bind_ortvalue_output("echo", echo)
    session.run_with_iobinding(binding)
    assert_close([shared.numpy(), echo.numpy()], [x + x, x])


@pytest.mark.parametrize("folder", ["plain", "modèles à espaces 100%"])
def test_external_data_gives_the_same_answer_from_any_path(device, folder, tmp_path):
    model = parse(
        "g (float[N, 40] x) => (float[N, 20] y) { h = MatMul(x, a)\n z = MatMul(h, b)\n y = Add(z, c) }",
        a=rand(40, 30),
        b=rand(30, 20),
        c=rand(20),
    )
    want = cpu_session(model).run(None, {"x": rand(2, 40)})
    path = tmp_path / folder / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="poids é.bin", size_threshold=0)
    session = mlx_session(path, device)
    (path.parent / "poids é.bin").write_bytes(b"short")
    assert_close(session.run(None, {"x": rand(2, 40)}), want)
    with pytest.raises(Exception, match=r"poids|[Ee]xternal"):
        open_session(path, device=device)


def test_a_failure_names_the_node_and_leaves_the_session_working(device):
    model = parse(
        """g (float[A] a, float[B] b, int64[N] ids) => (float[N] y) {
            [join] sum = Add(a, b)
            next = Add(ids, one)
            [pick] y = Gather(sum, next)
        }""",
        one=i64(1),
    )
    good = {"a": rand(4), "b": rand(4), "ids": i64([0, 2])}
    session = check(model, device, good)
    with pytest.raises(Exception, match=r'node "join" \(Add\): shapes \[4\] and \[3\] do not broadcast'):
        session.run(None, {**good, "b": rand(3)})
    with pytest.raises(Exception, match=r'node "pick" \(Gather\): an index is outside \[-4, 3\]'):
        session.run(None, {**good, "ids": i64([2**40])})
    assert_close(session.run(None, good), cpu_session(model).run(None, good))


def test_refused_nodes_between_branches_leave_few_acyclic_partitions(device):
    model = parse("""
        g (float[N] x) => (float[N] y) {
            a = Relu(x)
            b = Mul(x, x)
            a_root = Sqrt(a)
            b_root = Sqrt(b)
            c = Add(a_root, b)
            d = Sub(b_root, a)
            y = Mul(c, d)
        }""")
    session = open_session(model, device=device, exclude="Sqrt")
    assert placement(session) == (2, ["Sqrt", "Sqrt"])
    assert_close(session.run(None, {"x": rand(7)}), cpu_session(model).run(None, {"x": rand(7)}))


def test_sessions_on_different_devices_take_turns_from_many_threads():
    model = parse("g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)\n y = Gelu(h) }", w=rand(8, 8))

    def work(index):
        check(model, ["cpu", "cpu_as_gpu"][index % 2], *({"x": rand(index + n, 8)} for n in range(1, 6)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(24)))

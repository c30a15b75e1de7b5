"""The planned peak is what a run needs: under the limit that follows from it, a run takes little more."""

import json
import math
import random

import numpy as np
import pytest

from support.harness import i64, measured, mlx_session, parse, rand

SHAPE = (1, 16, 32, 128)


def random_graph(seed):
    """Views, copies and arithmetic on tensors of a quarter of a megabyte and more."""
    draw = random.Random(seed)
    shapes = {"x": SHAPE}
    constants = {}
    lines = []

    def ints(*values):
        constants[f"c{len(constants)}"] = i64(values)
        return f"c{len(constants) - 1}"

    for index in range(draw.randint(3, 14)):
        a = draw.choice(list(shapes)[-3:])
        dims = list(shapes[a])
        alike = draw.choice([name for name in shapes if shapes[name] == shapes[a]])
        axis = draw.randint(1, 3)
        can_grow = math.prod(dims) < 4 * math.prod(SHAPE)
        kind = draw.choice(
            ["Tile", "Concat", "Expand"] * can_grow
            + ["Add", "Neg", "Softmax", "Transpose", "Reshape", "Slice", "DepthToSpace", "MatMul"]
        )
        if kind in ("Tile", "Concat"):
            dims[axis] *= 2
            repeats = ints(*(2 if at == axis else 1 for at in range(4)))
            call = f"Tile({a}, {repeats})" if kind == "Tile" else f"Concat<axis = {axis}>({a}, {alike})"
        elif kind == "Expand" and dims[0] == 1:
            dims[0] = 2
            call = f"Expand({a}, {ints(*dims)})"
        elif kind == "Transpose":
            order = [0, *draw.sample([1, 2, 3], 3)]
            dims = [dims[at] for at in order]
            call = f"Transpose<perm = {order}>({a})"
        elif kind == "Reshape":
            dims = [1, dims[0] * dims[3], dims[1], dims[2]]
            call = f"Reshape({a}, {ints(*dims)})"
        elif kind == "Slice" and dims[axis] > 8 and math.prod(dims) > math.prod(SHAPE):
            dims[axis] //= 2
            call = f"Slice({a}, {ints(1)}, {ints(dims[axis] + 1)}, {ints(axis)})"
        elif kind == "DepthToSpace" and dims[1] % 16 == 0:
            dims = [dims[0], dims[1] // 4, dims[2] * 2, dims[3] * 2]
            call = f"DepthToSpace<blocksize = 2>({a})"
        elif kind == "MatMul" and dims[3] <= 128:
            constants[f"w{index}"] = rand(dims[3], dims[3], seed=index) / 8
            call = f"MatMul({a}, w{index})"
        else:
            call = {"Add": f"Add({a}, {alike})", "Softmax": f"Softmax<axis = {axis}>({a})"}.get(
                kind, f"Neg({a})"
            )
        lines.append(f"v{index} = {call}")
        shapes[f"v{index}"] = tuple(dims)
    outputs = {list(shapes)[-1], draw.choice(list(shapes)[1:])}
    return parse(f"g (float[] x) => ({', '.join(sorted(outputs))}) {{ {' '.join(lines)} }}", **constants)


def six_tiles():
    lines = " ".join(f"t{n} = Tile(x, twice)" for n in range(6))
    return parse(
        f"g (float[] x) => ({', '.join(f't{n}' for n in range(6))}) {{ {lines} }}", twice=i64([1, 1, 2, 1])
    )


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_run_under_the_suggested_limit_takes_at_most_a_fifth_more_than_planned(device, tmp_path, count):
    pairs = measured(f"""
        import runpy
        from support.plans import planned_and_measured
        tests = runpy.run_path({__file__!r})
        models = [tests["six_tiles"](), *map(tests["random_graph"], range({count}))]
        feed = {{"x": rand(*{SHAPE})}}
        pairs = [
            planned_and_measured(model, feed, {device!r}, f"{tmp_path}/{{n}}", UNOPTIMIZED)
            for n, model in enumerate(models)
        ]
        print(json.dumps(pairs))
    """)
    assert pairs[0][0] == 12 * rand(*SHAPE).nbytes
    over = {seed: pair for seed, pair in enumerate(pairs, -1) if pair[1] > 1.2 * pair[0]}
    # A few may pass a plan that says it is a lower bound, by what MLX's stock kernels take unseen.
    assert len(over) <= count // 100, over
    assert all(
        is_lower_bound and peak < planned + (2 << 20) for planned, peak, is_lower_bound in over.values()
    )


def test_a_node_with_many_temporaries_keeps_to_the_suggested_limit(device, tmp_path):
    """The plan counts on their being freed in turn, but MLX allocates ahead of the device."""
    planned, peak, _ = measured(f"""
        from support.plans import planned_and_measured
        inputs = [rand(*shape, dtype=np.float16) / 8 for shape in [(8, 256, 384), (384, 1152), (1152,)]]
        model, feed = node_model("Attention", inputs, domain="com.microsoft", constant=[1, 2], num_heads=12)
        print(json.dumps(planned_and_measured(model, feed, {device!r}, {str(tmp_path / "trace.json")!r})))
    """)
    assert peak <= 1.1 * planned


@pytest.mark.parametrize(("rows", "has_body"), [(2, False), (8192, False), (8192, True)])
def test_a_plan_says_when_it_is_a_lower_bound(device, rows, has_body, tmp_path):
    body = "t () => (float[] a) { a = Neg(e) }, else_branch = f () => (float[] b) { b = Abs(e) }"
    last = f"If(on) <then_branch = {body}>" if has_body else "Neg(e)"
    model = parse(f"g (float[] x, bool on) => (y) {{ e = Exp(x) y = {last} }}")
    trace = tmp_path / "trace.json"
    mlx_session(model, device, trace=str(trace)).run(None, {"x": rand(rows, 256), "on": np.array(True)})
    (plan,) = (event["args"] for event in json.loads(trace.read_bytes()) if event["name"] == "memory plan")
    assert plan["is_lower_bound"] == (has_body or (rows == 2 and device != "cpu"))

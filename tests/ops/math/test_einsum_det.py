import numpy as np
import pytest

from support.harness import (
    FLOATS,
    check_op,
    check_rejects,
    counting,
    f32,
    mlx_session,
    node_model,
    open_session,
    placement,
    rand,
)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 2)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 4, 5), (5,)]),
        ("bA", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii,jij->j", [(2, 2, 2), (3, 2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk,kl,j->li", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("ijx,jky->i", [(2, 3, 2), (3, 4, 2)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        ("ij,jk->ik", [(0, 3), (3, 4)]),
        ("ii->i", [(0, 0)]),
    ],
)
def test_einsum(device, equation, shapes):
    inputs = [rand(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check_op(device, "Einsum", inputs, equation=equation, want=[np.einsum(equation, *inputs)])


def test_random_equations(device):
    rng = np.random.default_rng(3)
    sizes = {"a": 2, "b": 3, "c": 1, "D": 4, "e": 2}
    for _ in range(40):
        terms = ["".join(rng.choice(list(sizes), rng.integers(1, 5))) for _ in range(rng.integers(1, 4))]
        output = "".join(
            letter for letter in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5
        )
        equation = f"{','.join(terms)}->{output}"
        inputs = [rand(*(sizes[letter] for letter in term), dtype=np.int32) for term in terms]
        check_op(
            device, "Einsum", inputs, equation=equation, constant=[], want=[np.einsum(equation, *inputs)]
        )


@pytest.mark.parametrize("dtype", [*FLOATS, np.uint8, np.int64])
def test_einsum_types(device, dtype):
    a = rand(2, 3, dtype=dtype) * dtype(2**55 + 1 if dtype == np.int64 else 1)
    b = rand(3, 4, dtype=dtype)
    check_op(device, "Einsum", [a, b], equation="ij,jk", want=[a @ b])


def test_attention_scores_are_one_kernel(device):
    model, feed = node_model("Einsum", [rand(2, 3, 4, 5), rand(2, 3, 6, 5)], equation="bhqd,bhkd->bhqk")
    session = mlx_session(model, device)
    with counting() as moved:
        session.run(None, feed)
    assert moved["kernels"] == 1


@pytest.mark.parametrize("equation", ["%s%n,j", "i->j", "i->ii", "i,j", "i..->i", "......"])
def test_a_malformed_equation_is_not_taken(device, equation):
    model, _ = node_model("Einsum", [rand(2)], equation=equation)
    try:
        session = open_session(model, device=device)
    except Exception as error:
        assert "Einsum" in str(error) or "einsum" in str(error)
    else:
        assert placement(session) == (0, ["Einsum"])


def test_operands_that_do_not_fit(device):
    good = [rand(2, 2), rand(2)]
    check_rejects(device, "Einsum", good, [rand(2, 2), rand(3)], "sizes of a label differ", equation="ii,i")
    check_rejects(device, "Einsum", good, [rand(2, 3), rand(2)], "differ in size", equation="ii,i")
    check_rejects(device, "Einsum", good, [rand(2), rand(2)], "does not fit", equation="ii,i")
    check_rejects(device, "Det", [rand(2, 2)], [rand(2, 3)], "square")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 2), (2, 2, 7, 7), (0, 3, 3), (2, 0, 0)])
def test_det(device, shape, dtype):
    x = rand(*shape, dtype=dtype)
    check_op(device, "Det", [x], want=[np.linalg.det(x.astype(np.float64)).astype(dtype)])


def test_det_pivots_and_meets_singular_matrices(device):
    swap = np.eye(3)[[2, 1, 0]]
    cycle = np.eye(3)[[1, 2, 0]]
    flat = [[0, 1, 2], [0, 3, 4], [0, 5, 6]]
    check_op(device, "Det", [f32([swap, cycle, flat, np.ones((3, 3))])], want=[f32([-1, 1, 0, 0])])

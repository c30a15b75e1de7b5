import onnxruntime as ort
import pytest

import ort_mlx
from support.harness import BACKEND, assert_close, cpu_session, open_session, parse, placement, rand

MODEL = parse("""
    g (float[N] x) => (float[N] y) {
        [first] a = Relu(x)
        [second] b = Sqrt(a)
        [third] y = Add(b, x)
    }""")


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [("", (1, [])), ("Sqrt", (2, ["Sqrt"])), ("first, third", (1, ["Add", "Relu"])), ("Nothing,", (1, []))],
)
def test_exclude_takes_operator_types_and_node_names(device, exclude, expected):
    session = open_session(MODEL, device=device, exclude=exclude)
    assert placement(session) == expected
    assert_close(session.run(None, {"x": rand(5)}), cpu_session(MODEL).run(None, {"x": rand(5)}))


def test_python_takes_lists_booleans_and_paths(tmp_path):
    session = open_session(MODEL, exclude=["first", "Add"], compile=True, verbose=False, trace=tmp_path / "t")
    assert placement(session) == (1, ["Add", "Relu"]) and (tmp_path / "t").exists()


def test_an_exclusion_that_matches_nothing_warns_once(capfd):
    branch = "() => (float[] u) { u = Sin(x) }"
    choice = f"If<then_branch = t {branch}, else_branch = e {branch}>(c)"
    model = parse(f"g (float[N] x, bool c) => (float[] y) {{ a = {choice} [last] y = Neg(a) }}")
    options = ort.SessionOptions()
    ort_mlx.append_to_session_options(options, {"exclude": "Sin,Sine,If"})
    ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    (warning,) = (line for line in capfd.readouterr().err.splitlines() if "exclude" in line)
    assert 'exclude names "Sine", but no operator or node' in warning


def test_python_gives_a_bad_options_message_first():
    with pytest.warns(RuntimeWarning, match='^device .* is "tpu"'):
        ort_mlx.append_to_session_options(ort.SessionOptions(), {"device": "tpu"})


def test_provider_options_come_before_session_config_and_that_before_the_environment(monkeypatch):
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_EXCLUDE", "Relu")
    assert placement(open_session(MODEL))[1] == ["Relu"]
    assert placement(open_session(MODEL, {"ep.mlx.exclude": "Sqrt"}))[1] == ["Sqrt"]
    assert placement(open_session(MODEL, {"ep.mlx.exclude": "Sqrt"}, exclude="Add"))[1] == ["Add"]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"device": "tpu"}, 'device .* is "tpu" in the provider options, but must be auto, gpu, cpu or'),
        ({"ep.mlx.verbose": "yes"}, {}, "verbose .* in the session config, but must be 0 or 1"),
        ({}, {"devise": "cpu"}, 'unknown option "devise".*claim_debug'),
        ({"ep.mlx.Verbose": "1"}, {}, 'unknown option "Verbose"'),
        ({}, {"cache_limit_bytes": "32MiB"}, "ep.mlx.cache_limit_bytes, .*_MLX_CACHE_LIMIT_BYTES.*33554432"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_option_fails_the_session_and_says_what_is_valid(config, options, message):
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{message}"):
        open_session(MODEL, config, **options)


def test_saving_a_compiled_model_is_refused_by_the_options_name(tmp_path):
    config = {"ep.context_enable": "1", "ep.context_file_path": str(tmp_path / "compiled.onnx")}
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*ep\.context_enable.*no compiled model"):
        open_session(MODEL, config)
    assert placement(open_session(MODEL, {"ep.context_enable": "0"})) == (1, [])


@pytest.mark.skipif(BACKEND != "cpu", reason="this machine has a GPU")
def test_asking_for_a_missing_gpu_is_an_error():
    with pytest.raises(Exception, match="MLX has no GPU"):
        open_session(MODEL, device="gpu")


def test_claim_debug_gives_each_refusal_a_reason_on_one_line(capfd):
    model = parse("""
        g (double[N] x, string[N] s) => (double[N] y, string[N] t, string[M] u) {
            y = Sqrt(x)
            [copy] t = Identity(s)
            [join] u = StringConcat(s, s)
        }""")
    model.graph.node[0].name = 'a "root"\n%s'
    open_session(model, device="cpu_as_gpu")
    assert capfd.readouterr().err == ""
    open_session(model, device="cpu_as_gpu", claim_debug=1)
    assert {line.split("] ", 1)[1] for line in capfd.readouterr().err.splitlines()} == {
        r'refused node "a \"root\"\n%s" (Sqrt): float64 is not supported on the GPU',
        'refused node "copy" (Identity): "s" is not known to hold numeric tensors',
        'refused node "join" (StringConcat): the operator is not implemented',
    }


def test_a_refusal_names_the_operators_domain(capfd):
    model = parse("g (float[N] x) => (float[] y) { y = com.microsoft.Gelu(x) }")
    open_session(model, exclude="Gelu", claim_debug=1)
    assert 'refused node "y" (com.microsoft.Gelu)' in capfd.readouterr().err


def test_verbose_summarizes_the_session_and_each_new_input_shape(capfd):
    session = open_session(MODEL, device="cpu", verbose=True)
    assert "claimed 3 of 3 nodes for cpu; partitions: 1" in capfd.readouterr().err
    for length in (1000, 1000, 2000):
        session.run(None, {"x": rand(length)})
    plans = capfd.readouterr().err.splitlines()
    assert len(plans) == 2
    assert "peak 8000 bytes, 12000 with no reuse" in plans[0]

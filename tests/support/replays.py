"""Proof that a session compiled its steps, so that a test of a replay does test one."""

import weakref

# A step is built anew in every run if it reads a small operand on the host, as these may: indices,
# lengths, divisors, scales or seeds. The first row launch no kernel of their own.
BUILT_EACH_RUN = {
    *("Flatten", "Identity", "Slice", "Transpose"),
    *("Div", "Dropout", "Mod", "Pow", "ReduceMean"),
    *("ArrayFeatureExtractor", "Gather", "GatherElements", "GatherND", "ReverseSequence", "SVMClassifier"),
    *("MaxUnpool", "Scatter", "ScatterElements", "ScatterND", "TensorScatter"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    *("GridSample", "MaxRoiPool", "RoiAlign"),
    *("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"),
    *("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"),
    *("QAttention", "QEmbedLayerNormalization", "QGemm", "QLinearConv", "QLinearMatMul"),
    *("CausalConvWithState", "EmbedLayerNormalization", "GroupQueryAttention", "RotaryEmbedding"),
    *("LinearAttention", "MoE", "MRotaryEmbedding", "QMoE"),
    *("GatedDeltaNet", "VarlenCausalConvWithState"),
}

# No compiled graph can take or give a sequence or an optional.
CONTAINERS = ("Sequence", "Optional")

_yet_to_compile = weakref.WeakSet()


def expect(session, provider_options):
    """Notes a new session, if its options have it compile."""
    if provider_options.get("compile") != "off":
        _yet_to_compile.add(session)


def verify(session, work):
    """`work` holds the counters' moves in runs that gave the session the same shapes at least twice."""
    if work["retraces"]:
        _yet_to_compile.discard(session)
    # Sizes that depend on values may differ from run to run.
    if session not in _yet_to_compile or not work["kernels"] or work["read_backs"]:
        return
    parts = session.get_provider_graph_assignment_info()
    operators = {node.op_type for part in parts for node in part.get_nodes()}
    if any(word in operator for word in CONTAINERS for operator in operators - BUILT_EACH_RUN):
        return
    assert operators <= BUILT_EACH_RUN, "nothing was compiled, so no run was a replay"

"""The graph rewrite for onnxruntime 1.23."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from zsl_runtime.backends.compatibility import limit_split_outputs
from zsl_runtime.backends.sessions import OnnxSession


@pytest.mark.parametrize("output_count", [15, 16, 28, 29, 50])
def test_limit_split_outputs_preserves_results(output_count):
    sizes = np.arange(output_count, dtype=np.int64) % 3 + 1
    names = [f"part{index}" for index in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node("Split", ["values", "sizes"], names, axis=1)],
        "split",
        [helper.make_tensor_value_info("values", TensorProto.FLOAT, [2, None])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, None]) for name in names],
        [numpy_helper.from_array(sizes, "sizes")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    content = limit_split_outputs(model.SerializeToString())
    assert max(len(node.output) for node in onnx.load_from_string(content).graph.node) == 15
    values = np.arange(2 * sizes.sum(), dtype=np.float32).reshape(2, -1)
    expected = np.split(values, sizes.cumsum()[:-1], axis=1)
    for part, expected_part in zip(
        OnnxSession(content, "split")(values=values), expected, strict=True
    ):
        np.testing.assert_array_equal(part, expected_part)

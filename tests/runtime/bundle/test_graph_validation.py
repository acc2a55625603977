"""A bundle's graphs may refer to no other file and to no native code."""

from dataclasses import replace

import onnx
import pytest
from onnx import TensorProto, helper

from zsl_runtime import BundleError
from zsl_runtime.bundle.archive import Bundle


def create_external_tensor():
    tensor = TensorProto(name="weight", data_type=1, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="weight.bin")
    return tensor


def add_external_initializer(model):
    model.graph.initializer.append(create_external_tensor())


def add_external_constant(model):
    model.graph.node.append(helper.make_node("Constant", [], ["c"], value=create_external_tensor()))


def add_subgraph_with_external_initializer(model):
    subgraph = helper.make_graph([], "inner", [], [], [create_external_tensor()])
    model.graph.node.append(helper.make_node("If", ["x"], ["y"], then_branch=subgraph))


def add_custom_operator(model):
    model.graph.node.append(helper.make_node("EPContext", [], ["c"], domain="com.microsoft"))


def add_function(model):
    model.functions.add(name="function")


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (add_external_initializer, "another file"),
        (add_external_constant, "another file"),
        (add_subgraph_with_external_initializer, "another file"),
        (add_custom_operator, "EPContext.*not allowed"),
        (add_function, "functions"),
    ],
)
def test_load_refuses_graph_with_external_reference(
    table_directory, tmp_path, modify_model, message
):
    bundle = Bundle.load(table_directory / "model.zsl")
    model = onnx.load_from_string(bundle.files["embed.onnx"])
    modify_model(model)
    files = bundle.files | {"embed.onnx": model.SerializeToString()}
    replace(bundle, files=files).save(tmp_path / "bad.zsl")
    with pytest.raises(BundleError, match=message):
        Bundle.load(tmp_path / "bad.zsl")

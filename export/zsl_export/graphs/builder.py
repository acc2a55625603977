"""Construction of an ONNX graph from nodes and from other graphs, on top of onnx-ir."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from torch import Tensor

from zsl_export.graphs.tracing import IR_VERSION, OPSET, serialize_portable

Constant = Tensor | np.ndarray | Sequence[int] | float
Operand = ir.Value | Constant
Attribute = int | float | Sequence[int] | ir.Graph


def load_graph(content: bytes) -> ir.Graph:
    """Return the graph of a serialised model, for `GraphBuilder.add_graph`."""
    return ir.serde.deserialize_graph(onnx.load_from_string(content).graph)


def get_signature(value: ir.Value) -> tuple[str, ir.DataType, list[int | str]]:
    """Return the name, the type and the shape of a graph's input or output."""
    assert value.name and value.dtype and value.shape is not None
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return value.name, value.dtype, shape


class GraphBuilder:
    """Appends nodes in the order of the calls. A constant operand becomes an initializer.

    No pass rewrites the result: onnxruntime's fusions, and so its speed and its rounding, depend on
    the exact nodes. Values are numbered across all branches, which onnx-ir would number separately.
    """

    def __init__(self) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="graph")
        self._scope = self._graph  # the graph or the branch that receives nodes
        self._value_names = map("v{}".format, itertools.count())
        self._initializers: list[ir.Value] = []
        self._shared_weights: dict[ir.Value, ir.Value] = {}

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        """Declare an input. A string in `shape` names a dynamic axis."""
        value = ir.val(name, dtype, shape)
        self._graph.inputs.append(value)
        return value

    def add_output(
        self, value: ir.Value, name: str, dtype: ir.DataType, shape: Sequence[int | str]
    ) -> None:
        """Declare a node's result as the output `name`."""
        value.name = name
        value.dtype = dtype
        value.shape = ir.Shape(shape)
        self._graph.outputs.append(value)

    def _add_initializer(self, tensor: ir.TensorProtocol | None) -> ir.Value:
        self._initializers.append(ir.Value(name=f"w{len(self._initializers)}", const_value=tensor))
        return self._initializers[-1]

    def add_constant(self, constant: Constant) -> ir.Value:
        """Return a new initializer. Integers become int64, and floats become float32."""
        array = constant.cpu().numpy() if isinstance(constant, Tensor) else np.asarray(constant)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return self._add_initializer(ir.tensor(array))

    def add_multi_output_node(
        self, op_type: str, output_count: int, *operands: Operand, **attributes: Attribute
    ) -> Sequence[ir.Value]:
        """Append a node, and return its outputs."""
        inputs = [x if isinstance(x, ir.Value) else self.add_constant(x) for x in operands]
        outputs = [ir.Value(name=next(self._value_names)) for _ in range(output_count)]
        self._scope.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=""))
        return outputs

    def add_node(self, op_type: str, *operands: Operand, **attributes: Attribute) -> ir.Value:
        """Append a node that has one output, and return that output."""
        return self.add_multi_output_node(op_type, 1, *operands, **attributes)[0]

    def add_graph(self, graph: ir.Graph, values: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """Append a copy of the nodes of `graph`. All copies of one graph share its weights.

        Args:
            graph: The graph to inline, which is not changed.
            values: A value for each of its inputs, by name. Other entries are ignored.

        Returns:
            The copy's outputs, by their names in `graph`.
        """
        for weight in graph.initializers.values():
            if weight not in self._shared_weights:
                self._shared_weights[weight] = self._add_initializer(weight.const_value)
        clone = graph.clone()
        for value in clone.inputs:
            value.replace_all_uses_with(values[str(value.name)])
        for name, weight in graph.initializers.items():
            clone.initializers[name].replace_all_uses_with(self._shared_weights[weight])
        outputs = {str(value.name): value for value in clone.outputs}
        clone.outputs.clear()
        for node in clone.all_nodes():
            node.name = ""
            for value in node.outputs:
                value.name = value.name and next(self._value_names)  # "" is an omitted output
                value.type = None
                value.shape = None
        nodes = list(clone)
        clone.remove(nodes)
        self._scope.extend(nodes)
        return outputs

    def build_branch(self, build_fn: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        """Return a subgraph of the nodes that `build_fn` adds, with its results as outputs."""
        outer_scope = self._scope
        branch = self._scope = ir.Graph([], [], nodes=[])
        branch.outputs.extend(build_fn())
        branch.name = branch.outputs[0].name
        self._scope = outer_scope
        return branch

    def add_if(
        self, condition: ir.Value, then_branch: ir.Graph, else_branch: ir.Graph
    ) -> Sequence[ir.Value]:
        """Append an `If` node, which runs only one of the branches, and return its outputs."""
        output_count = len(then_branch.outputs)
        return self.add_multi_output_node(
            "If", output_count, condition, else_branch=else_branch, then_branch=then_branch
        )

    def serialize(self) -> bytes:
        """Return the portable model, without the initializers that no node reads."""
        for initializer in self._initializers:
            if initializer.uses():
                self._graph.register_initializer(initializer)
        model = ir.Model(self._graph, ir_version=IR_VERSION)
        return serialize_portable(ir.serde.serialize_model(model))

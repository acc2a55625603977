"""The graph of a fused encoder, from the graphs of its members."""

from collections.abc import Sequence

import onnx_ir as ir

from zsl_export.graphs.builder import GraphBuilder, get_signature, load_graph


def fuse_graphs(member_graphs: Sequence[bytes]) -> bytes:
    """Return `fuse_features` of encoder graphs that have the same input."""
    graphs = [load_graph(content) for content in member_graphs]
    builder = GraphBuilder()
    name, dtype, shape = get_signature(graphs[0].inputs[0])
    inputs = {name: builder.add_input(name, dtype, shape)}
    unit_features = []
    feature_dim = 0
    for graph in graphs:
        features = builder.add_graph(graph, inputs)["features"]
        norms = builder.add_node("ReduceL2", features, [1])
        unit_features.append(builder.add_node("Div", features, norms))
        feature_dim += int(get_signature(graph.outputs[0])[2][1])
    fused = builder.add_node("Concat", *unit_features, axis=1)
    builder.add_output(fused, "features", ir.DataType.FLOAT, [shape[0], feature_dim])
    return builder.serialize()

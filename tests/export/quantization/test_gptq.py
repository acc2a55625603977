import onnx
import torch
from onnx.numpy_helper import to_array
from torch import nn

from tests.support.training import write_tiny_encoder
from zsl_export.quantization.convert import convert_encoder
from zsl_export.quantization.gptq import apply_gptq, quantize_weights_gptq
from zsl_train.encoders.image import ImageEncoder


def test_gptq_has_lower_output_error_than_nearest_rounding():
    torch.manual_seed(0)
    mixing = torch.randn(20, 100)
    weight = torch.randn(100, 30)
    calibration_inputs = torch.randn(500, 20) @ mixing + torch.randn(500, 100)
    test_inputs = torch.randn(500, 20) @ mixing + torch.randn(500, 100)
    quantized, scales = quantize_weights_gptq(calibration_inputs, weight)

    def measure_error(integers):
        return (test_inputs @ (integers * scales - weight)).norm()

    assert (quantized.abs().amax(0) == 64).all()
    assert measure_error(quantized) < 0.6 * measure_error((weight / scales).round())


def test_onnxruntime_preserves_gptq_weights_of_convolutions(tmp_path, calibration_pixels):
    encoder = ImageEncoder(write_tiny_encoder(tmp_path / "model", "test_resnet"), 64)
    for layer in encoder.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 2)  # some are initialised to 0
    graph = onnx.load_from_string(convert_encoder("int8", encoder, calibration_pixels)).graph
    stored_weights = [
        to_array(tensor).tolist()
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8
    ]
    gptq_weights = [
        layer.weight
        for layer in apply_gptq(encoder, calibration_pixels, nn.Conv2d).modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1
    ]
    assert len(gptq_weights) > 5
    for weight in gptq_weights:
        integers = (64 * weight / weight.abs().amax((1, 2, 3), keepdim=True)).round()
        assert integers.tolist() in stored_weights

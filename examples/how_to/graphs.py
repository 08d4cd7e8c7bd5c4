"""Writes two pretrained models as ONNX, so that the examples need no PyTorch.

For a model of your own, use its framework's exporter, such as `torch.onnx.export`.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Graph:
    """`graph.Add(a, b)` adds that operator, and returns its output's name. An array becomes a constant."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __getattr__(self, operator):
        def add(*inputs, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            output = f"node{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, [output], **attributes))
            return output

        return add

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def save(self, path, input_type, inputs, output, shape):
        """Names the last operator's result `output`."""
        self.nodes[-1].output[0] = output
        takes = [helper.make_tensor_value_info(name, input_type, dims) for name, dims in inputs.items()]
        gives = [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)]
        graph = helper.make_graph(self.nodes, "model", takes, gives, self.constants)
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path)


def resnet18(weights, path):
    g = Graph()

    def convolve(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = g.Conv(x, kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return g.BatchNormalization(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = g.Relu(convolve("pixels", "conv1", "bn1", stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = g.Relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride=1 + shrinks))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2) if shrinks else x
        x = g.Relu(g.Add(x, y))
    g.Softmax(g.Gemm(g.Flatten(g.GlobalAveragePool(x)), weights["fc.weight"], weights["fc.bias"], transB=1))
    g.save(path, TensorProto.FLOAT, {"pixels": ["rows", 3, 224, 224]}, "probabilities", ["rows", 1000])


def bert_classifier(weights, path, layers=6, heads=12, width=384):
    g = Graph()

    def linear(x, name):
        return g.Add(g.MatMul(x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])

    def norm(x, name):
        scale, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return g.LayerNormalization(x, scale, bias, epsilon=1e-12)

    def by_head(x, name, order):
        return g.Transpose(g.Reshape(linear(x, name), [0, 0, heads, width // heads]), perm=order)

    def look_up(table, ids):
        return g.Gather(weights[f"bert.embeddings.{table}_embeddings.weight"], ids)

    positions = g.Range(0, g.Gather(g.Shape("input_ids"), 1), 1)
    x = g.Add(look_up("word", "input_ids"), look_up("token_type", "token_type_ids"))
    x = norm(g.Add(x, look_up("position", positions)), "bert.embeddings")
    hide_padding = g.Unsqueeze(g.Gather(np.float32([-1e9, 0]), "attention_mask"), [1, 2])
    for layer in (f"bert.encoder.layer.{number}" for number in range(layers)):
        query = by_head(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        key = by_head(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        value = by_head(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        scores = g.Div(g.MatMul(query, key), np.float32((width // heads) ** 0.5))
        y = g.MatMul(g.Softmax(g.Add(scores, hide_padding)), value)
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width])
        x = norm(g.Add(x, linear(y, f"{layer}.attention.output.dense")), f"{layer}.attention.output")
        y = linear(g.Gelu(linear(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense")
        x = norm(g.Add(x, y), f"{layer}.output")
    linear(g.Tanh(linear(g.Gather(x, 0, axis=1), "bert.pooler.dense")), "classifier")
    inputs = {name: ["rows", "tokens"] for name in ("input_ids", "attention_mask", "token_type_ids")}
    g.save(path, TensorProto.INT64, inputs, "logits", ["rows", 1])

"""Families of operations, by autograd's names for them."""

from mlflow_doctor.collect.torch import losses

LEAF = "AccumulateGrad"
COMPILED = "CompiledFunction"

RESHAPES = frozenset(
    {
        "Alias",
        "Clone",
        "Index",
        "Permute",
        "Reshape",
        "ReshapeAlias",
        "Select",
        "Slice",
        "Squeeze",
        "T",
        "ToCopy",
        "Transpose",
        "UnsafeView",
        "Unsqueeze",
        "View",
    }
)
"""These move values or pick among them, and compute nothing."""
PRODUCTS = {
    "Addmm": "mat1",
    "Mm": "self",
    "Mv": "self",
    "Addmv": "mat",
    "Linear": "self",
    "Convolution": "input",
    "MkldnnRnnLayer": "input",
    "CudnnRnn": "input",
}
"""Layers that multiply their input by a weight, each with the name under which it saves that input."""
BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeBatchNormLegit")
NORMS = (*BATCH_NORMS, "NativeLayerNorm", "NativeGroupNorm")
EMBEDDINGS = ("Embedding", "EmbeddingBag")
RECURRENT = ("MkldnnRnnLayer", "CudnnRnn")
KEEP_SCALE = ("Relu", "LeakyRelu", "MaxPool2DWithIndices", "AvgPool2D")
"""Given an input that is a hundred times as large, these give the same result a hundred times as large."""
DROPOUTS = ("Mul", "NativeDropout")
"""On the CPU, dropout is a plain product with its mask."""

CLASSIFICATION = losses.operations("classes")
BINARY = losses.operations("binary")
REGRESSION = losses.operations("regression")
WITH_TARGET = losses.operations()

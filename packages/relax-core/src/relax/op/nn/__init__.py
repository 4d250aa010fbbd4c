"""The operators of neural networks."""

from relax.op.nn.activation import gelu, gelu_tanh, log_softmax, relu, silu, softmax
from relax.op.nn.attention import attention
from relax.op.nn.convolution import conv1d, conv2d, conv3d
from relax.op.nn.normalization import layer_norm, rms_norm
from relax.op.nn.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d

__all__ = [
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
]

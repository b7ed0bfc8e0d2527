"""Every family's layers and fusions. `autotune.nn` exports the layers, and `autotune.patch` reads the two tables."""

from autotune.patching.identity_tests import adapt_pytorch

from .batch_norm import fusions as batch_norm_fusions
from .batch_norm import layers as batch_norm_layers
from .batch_norm.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d
from .convolution import layers as convolution_layers
from .convolution.layers import Conv2d
from .embedding import layers as embedding_layers
from .embedding.layers import Embedding, EmbeddingBag, QATEmbedding, QATEmbeddingBag
from .matmul import layers as matmul_layers
from .matmul.layers import Linear

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv2d",
    "Embedding",
    "EmbeddingBag",
    "Linear",
    "QATEmbedding",
    "QATEmbeddingBag",
]

# A PyTorch layer, and the subclass that replaces it. That subclass adds no state, since `patch` only changes the class.
LAYERS = {**batch_norm_layers.LAYERS, **convolution_layers.LAYERS, **embedding_layers.LAYERS, **matmul_layers.LAYERS}
FUSIONS = (*batch_norm_fusions.FUSIONS,)

adapt_pytorch()

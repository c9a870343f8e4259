"""The blocks in which a norm's output goes straight to an activation, for `fused=True`.

`ADN`, which most other networks use, is a `Sequential`, and so known to the core.
"""

from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiResBlock
from monai.networks.blocks import ResBlock, UnetBasicBlock, UnetResBlock
from monai.networks.nets.autoencoderkl import AEKLResBlock
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock

from modelkit.amp._internal import KnownBlocks

KNOWN_BLOCKS: KnownBlocks = {
    DiffusionUNetResnetBlock: lambda block: (("norm1", "nonlinearity"), ("norm2", "nonlinearity")),
    ResBlock: lambda block: (("norm1", "act"), ("norm2", "act")),
    UnetBasicBlock: lambda block: (("norm1", "lrelu"), ("norm2", "lrelu")),
    # The residual is added between its second norm and the activation.
    UnetResBlock: lambda block: (("norm1", "lrelu"),),
    AEKLResBlock: lambda block: (("norm1", None), ("norm2", None)),
    MaisiResBlock: lambda block: (("norm1", None), ("norm2", None)),
}

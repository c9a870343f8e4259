"""Wrote nnunet.pth with nnU-Net's own trainer (nnunetv2 2.8.1), and nnunet-outputs.pt.

nnU-Net needs 750 MB of other packages, so the tests keep its file and not the trainer.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch

ARCHITECTURE = {
    "n_stages": 2,
    "features_per_stage": [2, 4],
    "conv_op": "torch.nn.modules.conv.Conv2d",
    "kernel_sizes": [[3, 3], [3, 3]],
    "strides": [[1, 1], [2, 2]],
    "n_conv_per_stage": [2, 2],
    "n_conv_per_stage_decoder": [2],
    "conv_bias": True,
    "norm_op": "torch.nn.modules.instancenorm.InstanceNorm2d",
    "norm_op_kwargs": {"eps": 1e-05, "affine": True},
    "dropout_op": None,
    "dropout_op_kwargs": None,
    "nonlin": "torch.nn.LeakyReLU",
    "nonlin_kwargs": {"inplace": True},
}
IMPORTED = ["conv_op", "norm_op", "dropout_op", "nonlin"]


def main(folder):
    os.environ["nnUNet_results"] = os.environ["nnUNet_preprocessed"] = folder  # noqa: SIM112
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    configuration = {
        "data_identifier": "plans_2d",
        "batch_size": 2,
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": ARCHITECTURE,
            "_kw_requires_import": IMPORTED,
        },
    }
    plans = {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "plans",
        "continue_training": False,
        "configurations": {"2d": configuration},
    }
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "organ": 1}}
    trainer = nnUNetTrainer(plans, "2d", 0, dataset, torch.device("cpu"))
    managers = trainer.plans_manager, trainer.configuration_manager
    trainer.network = trainer.build_network_architecture(*managers, 1, 2, True)
    trainer.optimizer, _ = trainer.configure_optimizers()
    image = torch.randn(1, 1, 8, 8)
    trainer.network(image)[0].square().mean().backward()
    trainer.optimizer.step()
    counts = dict.fromkeys(("tp_hard", "fp_hard", "fn_hard"), np.ones(1))
    trainer.on_validation_epoch_end([{"loss": np.array(0.5), **counts}])
    trainer.save_checkpoint(Path(__file__).with_name("nnunet.pth"))
    outputs = {"image": image, "logits": trainer.network(image)[0].detach()}
    torch.save(outputs, Path(__file__).with_name("nnunet-outputs.pt"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)

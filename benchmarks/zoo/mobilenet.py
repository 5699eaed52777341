"""MobileNetV3-Large in PyTorch, as a function of the checkpoint that timm publishes."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

PUBLISHED = "timm/mobilenetv3_large_100.ra_in1k"
STAGES = ((2, 2), (3, 2), (4, 2), (2, 1), (3, 2))  # after the first: the number of blocks, and the first one's stride


class MobileNetV3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for key, value in load_file(hf_hub_download(PUBLISHED, "model.safetensors")).items():
            self.register_buffer(key.replace(".", "_"), value)

    def conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight, bias = getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias", None)
        groups = int(weight.shape[0]) if name.endswith("dw") else 1
        return functional.conv2d(x, weight, bias, stride, int(weight.shape[-1]) // 2, groups=groups)

    def normed(self, x: Tensor, block: str, conv: str, norm: str, stride: int = 1) -> Tensor:
        parts = [getattr(self, f"{block}{norm}_{part}") for part in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(self.conv(x, block + conv, stride), *parts)

    def block(self, x: Tensor, stage: int, number: int, stride: int) -> Tensor:
        name, activation = f"blocks_{stage}_{number}_", torch.relu if stage < 3 else functional.hardswish
        y = activation(self.normed(x, name, "conv_pw", "bn1"))
        y = activation(self.normed(y, name, "conv_dw", "bn2", stride))
        if hasattr(self, f"{name}se_conv_reduce_weight"):
            squeezed = self.conv(y.mean((2, 3), keepdim=True), f"{name}se_conv_reduce").relu()
            y = y * functional.hardsigmoid(self.conv(squeezed, f"{name}se_conv_expand"))
        y = self.normed(y, name, "conv_pwl", "bn3")
        return x + y if number else y

    def forward(self, images: Tensor) -> Tensor:
        x = functional.hardswish(self.normed(images, "", "conv_stem", "bn1", 2))
        x = x + self.normed(self.normed(x, "blocks_0_0_", "conv_dw", "bn1").relu(), "blocks_0_0_", "conv_pw", "bn2")
        for stage, (count, stride) in enumerate(STAGES, 1):
            for number in range(count):
                x = self.block(x, stage, number, 1 if number else stride)
        x = functional.hardswish(self.normed(x, "blocks_6_0_", "conv", "bn1"))
        x = functional.hardswish(self.conv(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        return functional.linear(x.flatten(1), self.classifier_weight, self.classifier_bias)

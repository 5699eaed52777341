"""The benchmarks' models, written for PyTorch. Every peer runs these, directly or exported."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import monotensor as mt
from benchmarks import models
from examples import minilm, resnet


class Elementwise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(1.5 * x + 0.5) * torch.sigmoid(x) + x * x


class Copy(nn.Module):
    """Has a twin of each layer of one of our modules, under the same name. A subclass adds `forward`."""

    def __init__(self, ours: mt.nn.Module) -> None:
        super().__init__()
        for name, value in vars(ours).items():
            if not name.startswith("_"):
                setattr(self, name, _twin(value) if isinstance(value, mt.nn.Module | list) else value)


class Embeddings(Copy):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.words(tokens) + (self.segments.weight[0] + self.positions.weight[: tokens.shape[1]]))


class SelfAttention(Copy):
    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        q, k, v = (f(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2) for f in (self.query, self.key, self.value))
        return self.output(functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(x.shape))


class EncoderLayer(Copy):
    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.attention(x, bias))
        return self.output_norm(x + self.contract(functional.gelu(self.expand(x))))


class MiniLM(Copy):
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask.float()
        # A bool mask would be exported with a check for NaN after each softmax, which stops peers from fusing it.
        bias = (weights[:, None, None, :] - 1) * 1e30
        x = self.embeddings(tokens)
        for layer in self.layers:
            x = layer(x, bias)
        return functional.normalize((x * weights[:, :, None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1))


class Recurrent(Copy):
    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


class Residual(Copy):
    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Skip(Copy):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


class Block(Copy):
    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


class ResNet18(Copy):
    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


COPIES = {
    models.Recurrent: Recurrent,
    models.Residual: Residual,
    models.Skip: Skip,
    resnet.Block: Block,
    resnet.ResNet18: ResNet18,
    minilm.Embeddings: Embeddings,
    minilm.SelfAttention: SelfAttention,
    minilm.EncoderLayer: EncoderLayer,
    minilm.MiniLM: MiniLM,
}


def _twin(ours: object) -> nn.Module:
    match ours:
        case list():
            return nn.ModuleList(map(_twin, ours))
        case mt.nn.Sequential():
            return nn.Sequential(*map(_twin, ours))
        case mt.nn.Linear():
            return nn.Linear(ours.in_features, ours.out_features)
        case mt.nn.Embedding():
            return nn.Embedding(ours.num_embeddings, ours.embedding_dim)
        case mt.nn.LayerNorm():
            return nn.LayerNorm(ours.normalized_shape, ours.eps)
        case mt.nn.Conv2d() | mt.nn.ConvTranspose2d():
            sizes = ours.in_channels, ours.out_channels, ours.kernel_size, ours.stride, ours.padding
            return getattr(nn, type(ours).__name__)(*sizes, groups=ours.groups, bias=ours.bias is not None)
        case mt.nn.BatchNorm2d():
            return nn.BatchNorm2d(ours.num_features, ours.eps)
        case mt.nn.MaxPool2d():
            return nn.MaxPool2d(ours.kernel_size, ours.stride, ours.padding)
        case mt.nn.AdaptiveAvgPool2d():
            return nn.AdaptiveAvgPool2d(ours.output_size)
        case mt.nn.LSTM() | mt.nn.GRU():
            sizes = ours.input_size, ours.hidden_size, ours.num_layers
            return getattr(nn, type(ours).__name__)(*sizes, batch_first=True, bidirectional=ours.bidirectional)
        case mt.nn.Flatten() | mt.nn.Identity() | mt.nn.Tanh() | mt.nn.GELU() | mt.nn.SiLU():
            return getattr(nn, type(ours).__name__)()
        case mt.nn.ReLU():
            return nn.ReLU(inplace=True)
        case models.Softmax():
            return nn.Softmax(-1)
        case models.Elementwise():
            return Elementwise()
    return COPIES[type(ours)](ours)


def twin(ours: mt.nn.Module) -> nn.Module:
    """The same model with the same weights."""
    theirs = _twin(ours)
    theirs.load_state_dict({key: torch.from_numpy(state.value.numpy()) for key, state in ours.states().items()})
    return theirs.eval().requires_grad_(False)

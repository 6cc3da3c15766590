"""Folding each batch norm into the convolution before it, which makes prediction faster."""

import copy
from typing import NamedTuple

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class FoldablePair(NamedTuple):
    """A convolution, and the batch norm that takes its output unchanged."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d


@torch.no_grad()
def fold_batch_norm(network: nn.Module, example: torch.Tensor) -> nn.Module:
    """Return a folded copy of a network in eval mode, or the network itself if the copy answers `example` otherwise."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    folded = copy.deepcopy(network)
    names = {module: name for name, module in folded.named_modules()}
    expected, pairs = run_and_find_pairs(folded, example)
    for conv, norm in pairs:
        activation = getattr(norm, "act", nn.Identity())  # timm's fused layer holds its activation, which must stay.
        folded.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        folded.set_submodule(names[norm], activation)
    if torch.allclose(folded(example), expected, rtol=1e-2, atol=1e-2):
        return folded
    return network


def run_and_find_pairs(network: nn.Module, example: torch.Tensor) -> tuple[torch.Tensor, list[FoldablePair]]:
    """Return the network's output for `example`, and the pairs that hooks saw during that pass.

    torch.fx would be the usual tool, but it does not see through timm's fused norm and activation.
    """
    pairs: list[FoldablePair] = []
    last_conv: nn.Conv2d | None = None
    last_output: torch.Tensor | None = None

    def after_conv(conv: nn.Conv2d, _inputs: object, output: torch.Tensor) -> None:
        nonlocal last_conv, last_output
        last_conv = conv
        last_output = output

    def before_norm(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        if last_conv is not None and inputs[0] is last_output:
            pairs.append(FoldablePair(last_conv, norm))

    hooks = []
    for module in network.modules():
        if type(module) is nn.Conv2d:
            hooks.append(module.register_forward_hook(after_conv))
        elif type(module) in (nn.BatchNorm2d, BatchNormAct2d):
            hooks.append(module.register_forward_pre_hook(before_norm))
    output = network(example)
    for hook in hooks:
        hook.remove()
    return output, pairs

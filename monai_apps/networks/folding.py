"""Batch norm folded into the convolutions before it, for prediction."""

import copy

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


@torch.no_grad()
def fold_batch_norm(network: nn.Module, example: torch.Tensor) -> nn.Module:
    """A faster copy of a network in eval mode, or the network itself if the copy answers `example` differently.

    The pairs are found by watching one pass, since torch.fx does not see through timm's fused norm and activation.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    folded = copy.deepcopy(network)
    names = {module: name for name, module in folded.named_modules()}
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
    latest: list[tuple[nn.Conv2d, torch.Tensor]] = []

    def after_conv(conv: nn.Conv2d, _inputs: object, output: torch.Tensor) -> None:
        latest[:] = [(conv, output)]

    def before_norm(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        pairs.extend((conv, norm) for conv, output in latest if output is inputs[0])

    hooks = [module.register_forward_hook(after_conv) for module in names if type(module) is nn.Conv2d]
    norms = [module for module in names if type(module) in (nn.BatchNorm2d, BatchNormAct2d)]
    hooks += [norm.register_forward_pre_hook(before_norm) for norm in norms]
    expected = folded(example)
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs:
        folded.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        folded.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    return folded if torch.allclose(folded(example), expected, rtol=1e-2, atol=1e-2) else network

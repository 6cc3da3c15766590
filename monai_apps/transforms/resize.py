"""`slides.resample` on a device: the same bicubic kernel, as two matrix products for each tile."""

import numpy as np
import torch

from monai_apps.slides.resample import Request


def kernel_weights(request: Request, device: torch.device) -> torch.Tensor:
    """(x and y, tiles, output pixels, window pixels), for square boxes."""
    origins = request.window_origins
    facts = np.array([request.boxes[:, :2] - origins, -origins, request.level_size - origins], np.float32)
    starts, slide_start, slide_stop = torch.from_numpy(facts).to(device, non_blocking=True).mT[..., None, None]
    size, places = request.size[0], torch.arange(request.window_side, device=device)
    centres = torch.arange(0.5, size, device=device)[:, None]
    scales = ((request.boxes[0, 2:] - request.boxes[0, :2]) / size).tolist()
    distance = torch.stack(
        [(places + 0.5 - (own + centres * scale)) / max(scale, 1) for own, scale in zip(starts, scales, strict=True)]
    ).abs_()
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    on_slide = (places >= slide_start) & (places < slide_stop)
    weights = torch.where(distance < 1, near, far) * ((distance < 2) & on_slide)
    return weights / weights.sum(-1, keepdim=True)


def resample_windows(windows: torch.Tensor, request: Request) -> torch.Tensor:
    """uint8 (n, side, side, 3) to uint8 tiles. Rounded after each axis, as Pillow does."""
    across, down = kernel_weights(request, windows.device)
    for weights in (across, down):
        turned = windows.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        windows = (weights @ turned.flatten(2)).round_().clamp_(0, 255).unflatten(2, (-1, 3))
    return windows.byte()

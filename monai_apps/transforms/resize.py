"""`slides.resample` on a device: the same bicubic kernel, as two matrix products for each tile."""

import torch

from monai_apps.slides.resample import Request


def kernel_weights(request: Request, axis: int, device: torch.device) -> torch.Tensor:
    """(tiles, output pixels, window pixels) along x (axis 0) or y."""
    origins = torch.tensor(request.window_origins[:, axis], device=device)[:, None, None]
    starts = torch.tensor(request.boxes[:, axis] - request.window_origins[:, axis], device=device).float()
    size, places = request.size[axis], torch.arange(request.window_side, device=device)
    scale = float(request.boxes[0, axis + 2] - request.boxes[0, axis]) / size
    centres = starts[:, None] + (torch.arange(size, device=device) + 0.5) * scale
    distance = (places + 0.5 - centres[..., None]).abs_() / max(scale, 1)
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    on_slide = (origins + places >= 0) & (origins + places < request.level_size[axis])
    weights = torch.where(distance < 1, near, far) * ((distance < 2) & on_slide)
    return weights / weights.sum(-1, keepdim=True)


def resample_windows(windows: torch.Tensor, request: Request) -> torch.Tensor:
    """uint8 (n, 3, side, side) to uint8 tiles. Rounded after each axis, as Pillow does."""
    across, down = (kernel_weights(request, axis, windows.device)[:, None] for axis in (0, 1))
    narrowed = (windows.float() @ across.mT).round_().clamp_(0, 255)
    return (down @ narrowed).round_().clamp_(0, 255).byte()

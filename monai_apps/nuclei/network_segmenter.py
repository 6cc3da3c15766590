"""A trained `nuclei` bundle's steps: a window's pixels, to three maps, to nuclei."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import Inferer
from monai.utils import convert_to_tensor
from torch import nn

from monai_apps.base.digests import digest
from monai_apps.base.errors import SlideError
from monai_apps.bundle.loading import Bundle
from monai_apps.nuclei.objects import STRIDE, Finder, Segmenter, Window, screened, split_nuclei
from monai_apps.runtime.devices import usable
from monai_apps.runtime.feeding import one_core_each


class PaddedInferer(Inferer):
    """For pictures of any size."""

    def __call__(self, inputs: torch.Tensor, network: Callable[..., torch.Tensor], *_: object) -> torch.Tensor:  # type: ignore[override]
        height, width = inputs.shape[-2:]
        padded = F.pad(inputs, (0, -width % STRIDE, 0, -height % STRIDE), "replicate")
        return network(padded.contiguous(memory_format=torch.channels_last))[..., :height, :width]


@dataclass(kw_only=True, eq=False)
class NucleusFinder(Segmenter):
    bundle: Bundle
    preprocessing: Callable[[torch.Tensor], torch.Tensor]
    network: nn.Module
    inferer: Inferer
    device: torch.device | str

    def __post_init__(self) -> None:
        self.root, self.device = self.bundle.root, usable(self.device)
        self.network.to(self.device).eval()

    @property
    def identity(self) -> str:  # type: ignore[override]
        return digest(self.bundle.trained.identity, self.bundle.settings)

    @property
    def name(self) -> str:  # type: ignore[override]
        changed = f"-{self.identity[:4]}" * bool(self.bundle.changed)
        return f"{self.bundle.summary.get('name', 'nuclei')} {self.bundle.trained.version}{changed}"

    def on_threads(self) -> AbstractContextManager[object]:
        return one_core_each()

    @torch.no_grad()
    def maps(self, pixels: np.ndarray) -> np.ndarray:
        torch.get_num_threads()  # This makes a new thread take up the setting of `on_threads`.
        inputs = convert_to_tensor(self.preprocessing(torch.tensor(pixels, device=self.device).permute(2, 0, 1)[None]))
        if not (logits := self.inferer(inputs, self.network)[0]).isfinite().all():
            raise SlideError("the segmenter gives no finite score; train it again")
        return logits.softmax(0).contiguous().cpu().numpy()

    def finder(self, window: Window) -> Finder:
        return partial(screened, window, partial(split_nuclei, self.maps(window.pixels)))

"""Which tiles are fit to score. They are judged on their stored pixels, whatever size a network wants them in."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from monai_apps.slides.resample import Block, Request
from monai_apps.tiling.glass import Glass
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.stain import STANDARD_GLASS

GOOD, GLASS, INK, BLURRED, UNREADABLE = "good", "glass", "inked", "blurred", "unreadable"
BACKGROUND_GREY = 220  # DeepPATH's rule
# Eosin that is too pale for DeepPATH's rule still takes this much more green than red; glass does not.
PALE_EOSIN = 15
# Wider than a nucleus, so that only solid colour can be ink.
INK_CELL_UM = 12
MAX_INK_SHARE = 0.1
# Wider than any heap of red cells that has no gap or nucleus in it.
RED_WINDOW_UM = 30
# In optical density: what red pen takes from the brightest light in a window, from the least red pixel, and on glass.
RED_IN_GAPS, RED_THROUGHOUT, RED_ON_GLASS = 0.75, 0.42, 0.15
# Melanin takes red as well, so a window's own darkness counts against it by this much.
DARKNESS_WEIGHT = 0.7
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 4) / (STANDARD_GLASS + 4))
# In grey levels: what JPEG leaves of the second difference in a smooth picture, and the contrast of a flat one.
JPEG_NOISE, FEATURELESS = 1.0, 1.5
COARSE_LAG, FOCUS_LINES = 8, 12
SAMPLE_UM = 3


def greys(tiles: np.ndarray, shrink: int = 1) -> np.ndarray:
    """Of any number of pictures, whose sides `shrink` divides."""
    grey = Image.fromarray(tiles.reshape(-1, *tiles.shape[-2:])).convert("L").reduce(shrink)
    return np.asarray(grey).reshape(*tiles.shape[:-3], -1, grey.width)


def background_fraction(tile: np.ndarray) -> float:
    """The papers' rule: the share of pixels with a grey value of 220 or more."""
    return float((greys(tile) >= BACKGROUND_GREY).mean())


def is_under_glass_limit(tile: np.ndarray, sample: np.ndarray, max_background: float) -> bool:
    """A sample of the pixels settles all but close cases."""
    estimate = background_fraction(sample)
    return (estimate if abs(estimate - max_background) > 0.1 else background_fraction(tile)) <= max_background


def is_ink(colours: np.ndarray) -> np.ndarray:
    """Green, blue and black pen among mean colours, as (3, ..., places). Purple pen looks like haematoxylin."""
    red, green, blue = colours.astype(np.int16)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    black = (brightest < 60) & (brightest - darkest < 16) & (4 * red < 5 * blue + 8)
    # The thickest melanin is black too, but it is dark brown at its edges.
    brown = (5 * red > 7 * blue + 10) & (red >= green) & (brightest < 90)
    navy = (blue - np.maximum(red, green) >= 90) | ((green > red) & (blue > 2 * green + 20))
    return (green - red >= 20) | navy | (black & (black.sum(-1) > 4 * brown.sum(-1))[..., None])


def ink_mask(colours: np.ndarray) -> np.ndarray:
    return is_ink(colours.reshape(-1, 3).T)


def red_pen_share(tile: np.ndarray, mpp: float) -> float:
    """Blood is as red as pen, but has pale gaps and purple nuclei in it. Pen lies over those too."""
    every = max(1, round(1 / mpp))
    density = DENSITY[tile[::every, ::every]]
    count = max(1, round(min(density.shape[:2]) * every * mpp / RED_WINDOW_UM))
    side = min(density.shape[:2]) // count
    windows = density[: count * side, : count * side].reshape(count, side, count, side, 3)
    red, green, blue = windows.transpose(4, 0, 2, 1, 3).reshape(3, count**2, -1)
    redness, darkness = np.minimum(green, blue) - red, DARKNESS_WEIGHT * red.min(1).clip(0)
    in_gaps = np.minimum(green.min(1), blue.min(1)) - red.min(1) - darkness > RED_IN_GAPS
    least = redness.min(1) - darkness
    thin = is_thin_red(red.mean(1), green.mean(1), blue.mean(1)) & (redness.std(1) < 0.1 * least)
    return float((in_gaps | (least > RED_THROUGHOUT) | thin).mean())


def is_thin_red(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """In optical density. Thin pen on glass is as pale as eosin, which takes far more green than blue."""
    return np.minimum(green, blue) - red > np.maximum(RED_ON_GLASS + DARKNESS_WEIGHT * red, 0.6 * (green - red))


def cell_means(samples: np.ndarray, side: int) -> np.ndarray:
    """From (3, tiles, height, width) to (3, tiles, cells)."""
    down, across = (np.eye(-(-n // side), dtype=np.float32).repeat(side, 0)[:n] for n in samples.shape[2:])
    means = (down / down.sum(0)).T @ samples.astype(np.float32) @ (across / across.sum(0))
    return (means + 0.5).astype(np.uint8).reshape(*samples.shape[:2], -1)


def are_inked(tiles: Sequence[np.ndarray], cells: np.ndarray, mpp: float) -> np.ndarray:
    """`cells` are their mean colours, which rule out red pen on most tiles."""
    shares, (red, green, blue) = is_ink(cells).mean(-1), DENSITY.take(cells)
    reddish = (np.minimum(green, blue) - red > RED_THROUGHOUT + 0.1) | is_thin_red(red, green, blue)
    for number in np.flatnonzero((shares <= MAX_INK_SHARE) & (shares + reddish.mean(-1) > MAX_INK_SHARE)).tolist():
        shares[number] += red_pen_share(tiles[number], mpp)
    return shares > MAX_INK_SHARE


def focus_of(tiles: Sequence[np.ndarray], shrink: int) -> np.ndarray:
    """Detail at one pixel over contrast at eight, once `shrink` has made a pixel 1 µm. Sharp H&E gives 0.4 to 1."""
    side = min(tiles[0].shape[:2]) // shrink
    if (lag := min(COARSE_LAG, side // 3)) < 1:
        return np.full(len(tiles), math.inf)
    # A few lines each way are enough. Pixels that will be one are moved as one item, which is far quicker.
    every, full = max(1, side // FOCUS_LINES), side * shrink
    cropped = [tile if tile.strides[1:] == (3, 1) else tile.copy() for tile in tiles]
    items = [tile[:full, :full].reshape(side, shrink, -1).view(f"V{3 * shrink}") for tile in cropped]
    rows = np.array([own[::every] for own in items]).view(np.uint8).reshape(len(tiles), -1, full, 3)
    cols = np.array([own[..., ::every] for own in items]).view(np.uint8).reshape(len(tiles), full, -1, 3)
    lines = np.concatenate([greys(rows, shrink), greys(cols, shrink).swapaxes(1, 2)], 1, dtype=np.float32)
    steps = np.diff(lines)
    fine, coarse = (own.reshape(len(tiles), -1) for own in (np.diff(steps), lines[..., lag:] - lines[..., :-lag]))
    detail, contrast = (np.sqrt(np.vecdot(own, own) / own.shape[1] / share) for own, share in ((fine, 1), (coarse, 2)))
    return np.where(contrast > FEATURELESS, (detail - JPEG_NOISE).clip(0) / contrast.clip(FEATURELESS), math.inf)


def focus(tile: np.ndarray) -> float:
    return float(focus_of([tile], 1)[0])


def judge_alike(tiles: Sequence[np.ndarray], mpp: float, tiling: Tiling) -> np.ndarray:
    """Tiles of one shape are judged together: one by one it takes more than half as long as decoding them."""
    every = max(1, min(round(SAMPLE_UM / mpp), len(tiles[0]) // 32))
    samples = np.array([[tile[::every, ::every, colour] for tile in tiles] for colour in range(3)])
    blurred = focus_of(tiles, max(1, round(1 / mpp))) < tiling.min_focus if tiling.min_focus else False
    inked = are_inked(tiles, cell_means(samples, max(1, round(INK_CELL_UM / mpp / every))), mpp)
    tissue = (
        np.count_nonzero(samples[0].astype(np.int16) - samples[1] >= PALE_EOSIN, (1, 2)) > 0.75 * samples[0, 0].size
    )
    for number in np.flatnonzero(~tissue).tolist():
        tissue[number] = is_under_glass_limit(tiles[number], np.dstack([*samples[:, number]]), tiling.max_background)
    return np.select([~tissue, inked, blurred], [GLASS, INK, BLURRED], GOOD)


def judge(tiles: Iterable[np.ndarray], mpp: float, tiling: Tiling) -> list[str]:
    by_shape: dict[object, dict[int, np.ndarray]] = defaultdict(dict)
    verdicts: dict[int, str] = {}
    for number, tile in enumerate(tiles):
        by_shape[tile.shape][number] = tile
    for alike in by_shape.values():
        verdicts |= dict(zip(alike, judge_alike([*alike.values()], mpp, tiling).tolist(), strict=True))
    return [verdicts[number] for number in range(len(verdicts))]


def screen(request: Request, tiling: Tiling, glass: Glass, wanted: tuple[str, ...]) -> tuple[list[str], np.ndarray]:
    """In a helper process: each box's verdict, and the pixels of those whose verdict is `wanted`."""
    block = Block(request)
    verdicts = judge((glass.whitened(block.stored(n)) for n in range(len(request.boxes))), request.level_mpp, tiling)
    kept = np.flatnonzero(np.isin(verdicts, wanted))
    return verdicts, block.resampled(kept)

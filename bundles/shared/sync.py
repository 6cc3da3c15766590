"""Copy what the recipes share into their configs: python bundles/shared/sync.py

README.md in this folder says why the configs hold copies, and how to mark one.
"""

import re
from pathlib import Path

import jinja2

SHARED = Path(__file__).absolute().parent
BUNDLES = SHARED.parent
MARKED_BLOCK = re.compile(r"^# >>> shared/(?P<name>\S+)\n.*?^# <<<\n", re.MULTILINE | re.DOTALL)
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(SHARED),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def synced_text(config: Path) -> str:
    """Return a config's text, with each marked block as its template now has it."""
    bundle = config.parents[1].name

    def render_block(block: re.Match[str]) -> str:
        lines = TEMPLATES.get_template(block["name"]).render(bundle=bundle)
        return f"# >>> shared/{block['name']}\n{lines}# <<<\n"

    return MARKED_BLOCK.sub(render_block, config.read_text(encoding="utf-8"))


def stale_configs() -> list[Path]:
    """Return the configs in which a marked block differs from its template."""
    configs = sorted(BUNDLES.glob("*/configs/*"))
    return [config for config in configs if synced_text(config) != config.read_text(encoding="utf-8")]


if __name__ == "__main__":
    for config in stale_configs():
        config.write_text(synced_text(config), encoding="utf-8")
        print(f"Rewrote {config.relative_to(BUNDLES.parent)}")

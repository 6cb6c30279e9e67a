"""Write the generated pages of docs/reference/ from the signatures, docstrings and declarations in the code."""

from pathlib import Path

from config_pages import keys_page
from layer_pages import layers_page
from python_pages import api_page, datasets_page, rf_page

FOLDER = Path(__file__).resolve().parents[2] / "docs" / "reference"
PAGES = {
    "api.md": api_page,
    "config-keys.md": keys_page,
    "datasets.md": datasets_page,
    "layers.md": layers_page,
    "rf.md": rf_page,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (FOLDER / name).write_text(page(), encoding="utf-8")

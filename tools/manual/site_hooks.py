"""MkDocs hooks that let the site have the pages and source files outside of docs/, which the manual links to.

The pages keep plain relative links, so that they also read well in the repository.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[\w./-]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the top-level pages, and each linked source file as plain text. A linked folder becomes a list of files."""
    outside = {ROOT / name for name in TOP_PAGES}
    for page in [*outside, *DOCS.rglob("*.md")]:
        targets = [(page.parent / link).resolve() for link in LINK.findall(page.read_text(encoding="utf-8"))]
        outside |= {target for target in targets if target.exists() and not target.is_relative_to(DOCS)}
    for path in sorted(outside):
        if path.is_dir():
            listing = "\n".join(sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__"))
            files.append(File.generated(config, _site_path(path), content=listing))
        else:
            files.append(File.generated(config, _site_path(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each relative link at the place that its target has in the site."""
    folder, site_folder = Path(page.file.abs_src_path).parent, os.path.dirname(page.file.src_uri) or "."
    return LINK.sub(lambda link: os.path.relpath(_site_path((folder / link[0]).resolve()), site_folder), markdown)


def _site_path(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    return TOP_PAGES.get(name, f"source/{name}.txt")

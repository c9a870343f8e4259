"""Add the README, the changelog and the examples to the site, and adjust the links to them."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_text("utf-8")))
    for example in (ROOT / "examples").glob("*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for source, page in PAGES.items():
        for link in f"](../{source}", f"]({source}":
            markdown = markdown.replace(link, f"]({page}")
    return markdown.replace("](docs/", "](").replace("](../examples/", "](examples/")

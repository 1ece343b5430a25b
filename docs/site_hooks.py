"""MkDocs hooks that add the README, the changelog, the examples and other files from outside docs/ to the site.

The pages link to each other by their paths in the repository, so that they can be read there too. These hooks rewrite
the links whose source or target has another path in the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = [f"examples/{path.name}" for path in (ROOT / "examples").iterdir() if path.suffix in (".py", ".sbatch")]

# The path in the site of each file that lies outside docs/.
SITE_PATHS = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
SITE_PATHS |= {name: f"{name}.md" for name in ("LICENSE", *EXAMPLES)}
REPOSITORY_PATHS = {site_path: name for name, site_path in SITE_PATHS.items()}

RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each outside file. One that is not Markdown is shown as a listing, and left out of the search."""
    for name, site_path in SITE_PATHS.items():
        text = (ROOT / name).read_text()
        if not name.endswith(".md"):
            language = "python" if name.endswith(".py") else "text"
            text = f"---\nsearch: {{exclude: true}}\n---\n# {name}\n\n````{language}\n{text}````\n"
        files.append(File.generated(config, site_path, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Turn each link from a path in the repository into a path in the site."""
    site_path = page.file.src_uri
    folder_in_repository = posixpath.dirname(REPOSITORY_PATHS.get(site_path, f"docs/{site_path}"))

    def rewrite(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder_in_repository, link[0]))
        target_in_site = SITE_PATHS.get(target) or posixpath.relpath(target, "docs")
        return posixpath.relpath(target_in_site, posixpath.dirname(site_path) or ".")

    return RELATIVE_LINK.sub(rewrite, markdown)

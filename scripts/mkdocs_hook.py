"""Gives the site the repository's layout, so that the same relative links work in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, set_exclusions

ROOT = Path(__file__).parents[1]
PUBLISHED = ("*.md", "docs/**/*.*", "examples/*.*", "benchmarks/results/*.*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT) for each in PUBLISHED for path in ROOT.glob(each))
    ours = [
        File(str(path), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths
    ]
    set_exclusions(ours, config)
    return Files([*of_the_theme, *ours])

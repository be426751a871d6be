"""The README and the manual: their Python runs, their links lead somewhere, and the generated pages are current."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tutorials/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("tutorials/*.ipynb"))


def name_of(path):
    return str(path.relative_to(ROOT))


def tokens_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return MarkdownIt().enable("table").parse(text)


def python_of(page):
    """The page's Python blocks as one script, each on the lines that it has in the page."""
    script = ""
    for token in tokens_of(page):
        if token.type == "fence" and token.info.strip() in ("python", "py"):
            script += "\n" * (token.map[0] + 1 - script.count("\n")) + token.content
    return script


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [tokens[k + 1].content for k, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=name_of)
def test_the_python_in_a_page_runs(page, tmp_path):
    # In a process of its own, as a page may set the thread count or add a primitive.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"The line numbers are those of {name_of(page)}.\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_the_links_in_a_page_lead_somewhere(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    links = [x.attrs.get("href") or x.attrs["src"] for x in inline if x.type in ("link_open", "image")]
    broken = []
    for link in links:
        if not re.match(r"\w+:", link):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(link)
    assert not broken


@pytest.mark.parametrize("name", ["primitives.md", "api.md"])
def test_a_generated_page_is_current(name):
    write = runpy.run_path(str(ROOT / "tools/write_reference.py"))["PAGES"][name]
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == write(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_source_file_that_is_named_exists(page):
    named = re.findall(r"`((?:ir|schedule|backends|cinnpy|tests|tools|benchmarks)/[\w/.]*)`", page.read_text("utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []

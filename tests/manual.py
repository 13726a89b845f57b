"""Reading the project's Markdown, for the tests that keep it true. Pages are named by their path from the root."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^(#+) (.*)$", re.MULTILINE)


def pages():
    paths = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def read(page):
    return (ROOT / page).read_text()


def prose(text):
    """The text without its code blocks, whose comments would look like headings."""
    return CODE_BLOCK.sub("", text)


def section(page, title):
    """The text under a heading, with its subsections."""
    text = read(page)
    levels = {name: marks for marks, name in HEADING.findall(prose(text))}
    marks = levels[title]
    _, _, rest = text.partition(f"\n{marks} {title}\n")
    next_heading = rf"^#{{2,{len(marks)}}} "
    return re.split(next_heading, rest, flags=re.MULTILINE)[0]


def code(text):
    """All that the text shows as code, in blocks or between backticks."""
    blocks = [block for _, block in CODE_BLOCK.findall(text)]
    spans = re.findall(r"`([^`]+)`", prose(text))
    return blocks + spans


def names(text):
    """The identifiers and flags that the text shows as code."""
    return set(re.findall(r"[\w-]+", " ".join(code(text))))


def shell_text(page):
    blocks = [textwrap.dedent(block) for language, block in CODE_BLOCK.findall(read(page)) if language == "sh"]
    return "\n".join(blocks)


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    titles = [title.lower() for _, title in HEADING.findall(prose(read(page)))]
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}

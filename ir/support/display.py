"""Printed IR as HTML.

Text takes the page's own colour, accents are mid-tones and backgrounds are translucent, so one style suits light and
dark themes. Styles are inline, as notebooks drop style sheets from output that they do not trust.
"""

from __future__ import annotations

import html
import re

_BOX = "margin:4px 0;padding:8px 12px;border:1px solid #8884;border-radius:6px;background:#8881;color:inherit"
_CODE = "font:13px/1.45 ui-monospace,Menlo,Consolas,monospace;white-space:pre;overflow-x:auto;text-align:left"
MUTED = "opacity:.65"


def badge(colour: str) -> str:
    return f"background:{colour}55;border-radius:4px;padding:0 3px;font-weight:600"


# What each kind of token looks like, and its style. The first that matches wins.
_TOKENS = [
    (r"#.*", f"{MUTED};font-style:italic"),
    (r"(?<= in )parallel(?=\()", badge("#f08c00")),
    (r"\bvectorized(?=\()", badge("#2fb344")),
    (r"\bunrolled(?=\()", badge("#ae5fe0")),
    (r'"blockIdx\.[xyz]"', badge("#f08c00")),
    (r'"threadIdx\.[xyz]"', badge("#e64980")),
    (r'"shared"', badge("#15aabf")),
    (r'"(?:local|warp)"', badge("#4c8bf5")),
    (r'"global"', badge("#888888")),
    (r"\b(?:def|for|in|if|else|and|or|not|is|with|assert|pass)\b", "color:#3f83e0;font-weight:600"),
    (r"\b(?:Out|bool|(?:u?int|b?float)\d+)\b", "color:#12948a"),
    (r"\b\d+(?:\.\d*)?(?:e[-+]?\d+)?", "color:#c46a1b"),
]
_PATTERN = "|".join(f"({pattern})" for pattern, _ in _TOKENS)


def span(text: str, style: str) -> str:
    return f'<span style="{style}">{html.escape(text)}</span>'


def highlighted(code: str) -> str:
    parts, end = [], 0
    for match in re.finditer(_PATTERN, code):
        parts += [html.escape(code[end : match.start()]), span(match[0], _TOKENS[(match.lastindex or 1) - 1][1])]
        end = match.end()
    return "".join([*parts, html.escape(code[end:])])


def code_box(markup: str) -> str:
    return f'<pre style="{_BOX};{_CODE}">{markup}</pre>'


def code_html(printable: object) -> str:
    return code_box(highlighted(repr(printable)))

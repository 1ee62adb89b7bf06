"""Pieces of HTML, and a page of them. Any plain text is escaped here, and only `Html` goes in as it is."""

import html
from collections.abc import Iterable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white }
body { max-width: 1480px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: .5em 0 }
td, th { padding: .25em 1.2em .25em 0; text-align: left; vertical-align: top; overflow-wrap: break-word }
td { max-width: 60em; unicode-bidi: plaintext; font-variant-numeric: tabular-nums }
tr + tr { border-top: 1px solid #e5e5e5 }
svg { max-width: 100%; height: auto }
code { background: #eee; padding: 0 .3em }
mark { background: #ffe9a8 }
.count { display: block; min-width: 2.5em; padding: 0 .4em; text-align: right }
.note { color: #666 }
.warning { color: #a33 }
"""
_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    '<meta name="viewport" content="width=device-width">'
)


class Html(str):
    """Markup that is safe to put in the page."""


def join(parts: Iterable[str], separator: str = "") -> Html:
    return Html(separator.join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def tag(name: str, *children: str, css_class: str = "", style: str = "") -> Html:
    attributes = {"class": css_class, "style": style}
    written = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items() if value)
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, css_class="note")


def warning(text: str) -> Html:
    return tag("p", text, css_class="warning")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Html:
    heading = [tag("th", title) for title in header]
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("table", tag("tr", *heading), *body) if heading else tag("table", *body)


def page(title: str, body: Iterable[str]) -> bytes:
    """Returns a whole page, which has no script and loads nothing."""
    text = f"{_HEAD}{tag('title', title)}<style>{_STYLE}</style>\n" + join(body, "\n") + "</html>\n"
    return text.encode(errors="backslashreplace")  # JSON may hold a lone surrogate.

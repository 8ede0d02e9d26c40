"""One HTML file that needs nothing else. Every text is escaped, and the page may run no script and fetch nothing."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import pandas as pd

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1180px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
p, footer { color: #555; max-width: 50em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25em 1.3em .25em 0; text-align: left; white-space: nowrap; border-bottom: 1px solid #eee }
tbody th { font-weight: 500 }
.pictures { display: flex; flex-wrap: wrap; gap: 1.2em; margin-top: 1em }
figure { margin: 0; display: table; break-inside: avoid }
figcaption { display: table-caption; font-size: 14px; font-weight: 500; overflow-wrap: anywhere }
footer { margin-top: 3em }
</style>
<h1>{{ title }}</h1>
{% for section in sections %}
<h2>{{ section.title }}</h2>
{% if section.note %}<p>{{ section.note }}</p>{% endif %}
{% if section.table is not none %}<div class="table"><table>
<thead><tr><td></td>{% for name in section.table.columns %}<th>{{ name }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in section.table.itertuples() %}
<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table></div>{% endif %}
<div class="pictures">{% for picture in section.pictures %}
<figure><figcaption>{{ picture.title }}</figcaption><img alt="{{ picture.title }}" src="{{ picture.address }}"></figure>
{% endfor %}</div>
{% endfor %}
<footer>Made by fundusfast, which is research software and not a medical device.</footer>
</html>
"""


class Picture(NamedTuple):
    title: str
    content: bytes
    kind: str = "svg+xml"

    @property
    def address(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    table: pd.DataFrame | None = None
    pictures: Iterable[Picture] = ()


def facts(title: str, values: Mapping[str, Any]) -> Section:
    shown = [", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value) for value in values.values()]
    return Section(title, table=pd.DataFrame({"": shown}, list(values)))


def render(title: str, sections: Sequence[Section]) -> bytes:
    return jinja2.Template(_TEMPLATE, autoescape=True).render(title=title, sections=sections).encode()

"""A Sphinx extension: the notebooks, a page for each public name, and formulas with no script."""

import re
import shutil
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

import jaxscm
from jaxscm.model.fields import REQUIRED, Declared, declared

DOCS = Path(__file__).parent
SIDEBAR = {
    "Start here": "getting-started model glossary",
    "State a problem": "conventions activations wider losses optimizers extending",
    "Study it": "solving sweeps analysis equilibrium papers gradients design files",
    "Check it": "simulation scatter accuracy performance",
    "Notebooks": "notebooks/introduction notebooks/*",
    "Look it up": "api references changelog",
}


def slug(heading: str) -> str:
    """As on GitHub, so that the same links work there."""
    return re.sub(r"[^\w -]|²", "", heading.lower()).replace(" ", "-")


def public_names() -> dict[str, list[str]]:
    """By module. A name that is also at the top level is listed there alone."""
    top = {name: getattr(jaxscm, name) for name in jaxscm.__all__ if name != "__version__"}
    modules = {name: x for name, x in top.items() if isinstance(x, types.ModuleType)}
    return {"jaxscm": [name for name in top if name not in modules]} | {
        f"jaxscm.{name}": [x for x in module.__all__ if vars(module)[x] is not top.get(x)]
        for name, module in modules.items()
    }


def page_of(module: str, name: str) -> str:
    """`Sensitivity` and `sensitivity` must not share a file where letter case is ignored."""
    return f"api/{module}.{name}{'-class' * name[0].isupper()}"


def write_pages(_: Sphinx) -> None:
    """Sphinx reads only its own folder. Git ignores what is written here."""
    for folder in ("api", "notebooks"):
        shutil.rmtree(DOCS / folder, ignore_errors=True)
        (DOCS / folder).mkdir()
    for module, names in public_names().items():
        for name in names:
            text = "\n".join(_api_page(module, name))
            (DOCS / f"{page_of(module, name)}.rst").write_text(text, "utf-8")
    for path in DOCS.parent.glob("notebooks/*.ipynb"):
        text = path.read_text("utf-8").replace("](../docs/", "](../")
        (DOCS / "notebooks" / path.name).write_text(text, "utf-8")
    changes = (DOCS.parent / "CHANGELOG.md").read_text("utf-8")
    (DOCS / "changelog.md").write_text(changes.replace("](docs/", "]("), "utf-8")


def _api_page(module: str, name: str) -> Iterator[str]:
    owner: Any = getattr(jaxscm, module.partition(".")[2], jaxscm)
    kind = getattr(owner, name)
    title = f"{module}.{name}".removeprefix("jaxscm.")
    yield f"{title}\n{'=' * len(title)}\n"
    if getattr(kind, "__name__", name) != name:
        yield f"Another name for :doc:`/{page_of(module, kind.__name__)}`."
    elif not isinstance(kind, type):
        yield f".. autofunction:: {module}.{name}"
    elif issubclass(kind, Declared):
        arguments = (
            key if field.default is REQUIRED else f"{key}={field.default!r}"
            for key, field in declared(kind).items()
        )
        yield f".. autoclass:: {module}.{name}({', '.join(arguments)})"
        yield "   :members:\n   :inherited-members: Module"
    else:
        yield f".. autoclass:: {module}.{name}"
        yield "   :members:\n   :inherited-members: Module, int, tuple, BaseException"


def as_restructured_text(*arguments: Any) -> None:
    """Docstrings fence their examples, and use * and | in formulas."""
    lines: list[str] = arguments[-1]
    text = "\n".join(lines)
    parts = re.split(r"^( *)```python\n(.*?)^ *```$", text, flags=re.M | re.S)
    converted = _escaped(parts[0])
    for indent, code, prose in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        body = re.sub(r"^(?=.)", "   ", code, flags=re.M)
        converted += f"{indent}.. code-block:: python\n\n{body}{_escaped(prose)}"
    lines[:] = converted.splitlines()


def _escaped(prose: str) -> str:
    """Code must stand apart from its neighbours, if only by an escaped space."""
    prose = re.sub(r"(`[^`]+`)|([*|])", lambda found: found[1] or f"\\{found[2]}", prose)
    return re.sub(r"`[^`]+`(?=(\S?))", lambda found: found[0] + "\\ " * bool(found[1]), prose)


def with_links(_: Sphinx, page: str, source: list[str]) -> None:
    """Code such as `scm.Loss` leads to its page, and in the overview any public name does."""
    if "/" in page:
        return
    names = public_names()

    def link(code: str, module: str, name: str) -> str:
        return f"[{code}]({page_of(module, name)}.rst)" if name in names.get(module, ()) else code

    def in_overview(row: str) -> str:
        """The row's first cell may name the module."""
        first = re.match(r"\| \[?`(\w+)([`(])", row)
        own = first and ("jaxscm.plot" if first[2] == "(" else f"jaxscm.{first[1]}")
        module = own if own in names else "jaxscm"
        return re.sub(r"(?<!\[)`(\w+)[^`]*`", lambda x: link(x[0], module, x[1]), row)

    text = source[0].replace("](../notebooks/", "](notebooks/")
    text = text.replace("](../CHANGELOG.md", "](changelog.md")
    if page == "api":
        text = "\n".join(map(in_overview, text.splitlines()))
        text += _in_sidebar("api/*")
    if page == "index":
        text += "".join(_in_sidebar(pages, title) for title, pages in SIDEBAR.items())
    dotted = r"(?<!\[)`scm(\.\w+)?\.(\w+)`"
    source[0] = re.sub(dotted, lambda x: link(x[0], f"jaxscm{x[1] or ''}", x[2]), text)


def _in_sidebar(pages: str, title: str = "") -> str:
    """It is added here, since GitHub would show it as code."""
    options = [":hidden:", ":glob:", *[f":caption: {title}"] * bool(title)]
    return "\n".join(["\n\n```{toctree}", *options, *pages.split(), "```"])


def with_subscripts(_: Sphinx, page: str, template: str, context: dict, tree: object) -> None:
    """Prose writes x_i, which also reads well in `help()`. Code, formulas and tags stay."""
    verbatim = r"(<code.*?</code>|<pre.*?</pre>|<dt .*?</dt>|<math.*?</math>|<[^>]*>)"
    subscript = r"(?<![\w.])([A-Za-zΑ-ω][*′]?)_([a-z\d]{1,3})\b"
    context["body"] = re.sub(
        f"{verbatim}|{subscript}",
        lambda found: found[1] or f"{found[2]}<sub>{found[3]}</sub>",
        context.get("body", ""),
        flags=re.S,
    )


def as_mathml(writer: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    if isinstance(node, nodes.math_block):
        writer.body.append(f'<div class="formula">{convert(node.astext(), display="block")}</div>')
    else:
        writer.body.append(convert(node.astext()))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (as_mathml, None), (as_mathml, None))
    app.connect("builder-inited", write_pages)
    app.connect("source-read", with_links)
    # Before Napoleon, which adds markup of its own.
    app.connect("autodoc-process-docstring", as_restructured_text, priority=400)
    app.connect("html-page-context", with_subscripts)

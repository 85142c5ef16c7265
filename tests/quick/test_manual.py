import re
import types

from cases import PAGES, ROOT

import jaxscm as scm


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs" / "api.md").read_text("utf-8")))
    modules = [x for x in map(vars(scm).get, scm.__all__) if isinstance(x, types.ModuleType)]
    public = {name for module in (scm, *modules) for name in module.__all__}
    assert public - listed == {"__version__"}


def test_every_link_leads_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(
            r"\]\((?!https:)([\w./-]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.is_file(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                slugs = [re.sub(r"[^\w -]|²", "", x).replace(" ", "-") for x in headings]
                assert anchor in slugs, (page.name, path, anchor)

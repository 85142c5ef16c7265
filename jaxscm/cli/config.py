"""Reading the settings of a run from TOML."""

import codecs
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from jaxscm._core.inputs import unknown
from jaxscm.curves.options import TYPED
from jaxscm.model import EVOLVING, Scenario, State, declared

FORMAT_VERSION = 1
MAX_BYTES = 20 * 2**20

# The fields that can be typed. A run from a file starts at α = 0.
_START = {name: declared(State)[name] for name in EVOLVING}
FIELDS = {name: x for name, x in (declared(Scenario) | _START).items() if x.kind != "objects"}

SECTIONS = {
    "scenario": (*(name for name in FIELDS if name not in _START), "M"),
    "start": (*(name for name in FIELDS if name in _START), "K", "seed", "overlap", "dim", "norm"),
    "solve": ("alpha", "alpha_max", "points", "until", *TYPED),
    "simulate": ("dim", "runs", "space", "seed", "own_starts", "inputs", "test_examples"),
    "sweep": ("keep", "wrt", "target", "chunk_size"),
}
_HOME = {key: section for section, keys in reversed(SECTIONS.items()) for key in keys}
_KEYS = {key.lower(): key for key in _HOME}

Config = dict[str, Any]


def example_texts() -> dict[str, str]:
    files = sorted((resources.files(__package__) / "examples").iterdir(), key=lambda f: f.name)
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in files}


def example_text(name: str) -> str:
    texts = example_texts()
    text = texts.get(name.strip().lower().replace("_", "-"))
    if text is None:
        raise unknown("example", name, texts)
    return text


def read_file(path: Path) -> Config:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB for a scenario file.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # No valid key or value goes beyond ASCII, so a comment in any encoding does no harm.
        return parse(data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _likely_remedy(text: str, error: str) -> str:
    """For a value that is written as in Python or in a flag."""
    place = re.search(r"Invalid value \(at line (\d+), column (\d+)", error)
    if place is None:
        return ""
    value = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    if re.match(r"(true|false|yes|no|on|off)\b", value, re.I):
        return "Write true or false, in small letters and without quotes. "
    if re.match(r"(none|null)\b", value, re.I):
        return "To get a default, leave its key out. "
    if re.match(r"-?\.\d", value):
        return "Write a number with a digit before its point, as in 0.5. "
    return 'Put text in straight quotes, as in "erf". ' if re.match(r"[^\W\d]|[“‘]", value) else ""


def parse(text: str) -> Config:
    """The keys of all sections in one dict. Those of [simulate] begin with "simulate.".

    [over] and [[points]] stay whole, as "over" and "points.".
    """
    text = re.sub("\r\n?", "\n", text.replace("\xa0", " "))  # A web page has non-breaking spaces.
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f"Not valid TOML: {error}. {_likely_remedy(text, str(error))}`jaxscm examples "
            "gelu-learns-swish` prints a sample."
        ) from None
    version = document.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"format_version is {version!r}; write the number {FORMAT_VERSION}, or upgrade jaxscm."
        )
    config: Config = {}
    for heading, table in document.items():
        section = heading.lower()
        is_points = section == "points" and isinstance(table, list)
        if is_points or (section == "over" and isinstance(table, dict)):
            if is_points and not all(isinstance(point, dict) for point in table):
                raise ValueError("Each of the points must be a table; write [[points]] above it.")
            name = "points." if is_points else "over"
            if name in config:
                raise ValueError(f"{section!r} is given twice; keep one.")
            config[name] = table
            continue
        if not isinstance(table, dict):
            if section in (*SECTIONS, "over"):
                raise ValueError(f"{heading} must be a section; write [{section}] on its own line.")
            section = ""
            table = {heading: table}
        elif section not in SECTIONS:
            raise unknown("section", heading, [*SECTIONS, "over", "[points]"])
        for written, value in table.items():
            key = _KEYS.get(written.lower().replace("-", "_"))
            if key is None:
                raise unknown("key", written, SECTIONS.get(section, ("format_version", *_HOME)))
            if key not in SECTIONS.get(section, ()):
                raise ValueError(f"{written!r} is in the wrong place; move it to [{_HOME[key]}].")
            key = f"simulate.{key}" if section == "simulate" else key
            if key in config:
                raise ValueError(f"{key!r} is given twice; keep one.")
            config[key] = value
    return config

"""Run the notebooks, the studies, and the examples in the README and docs/."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def run_page(page: Path, folder: Path) -> None:
    def blocks(language: str) -> list[str]:
        return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)

    for text in blocks("toml"):
        (folder / "run.toml").write_text(text, "utf-8")
        command = "sweep" if "[over]" in text else "solve"
        subprocess.run(["jaxscm", command, "run.toml"], cwd=folder, check=True)
    for line in "".join(blocks("sh")).splitlines():
        if line.startswith("jaxscm "):
            subprocess.run(line, shell=True, cwd=folder, check=True)
    if program := "\n".join(blocks("python")):
        strict = "-Werror::UserWarning"
        subprocess.run([sys.executable, strict, "-c", program], cwd=folder, check=True)


def run_notebook(path: Path, folder: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


def run_studies(folder: Path) -> None:
    """In a short form, since in full they take a quarter of an hour."""
    for name, flags in (("activation", ["--rivals", "relu"]), ("schedule", [])):
        script = ROOT / "studies" / f"{name}.py"
        short = ["--steps", "2", "--dim", "100", *flags]
        subprocess.run([sys.executable, script, *short], cwd=folder, check=True)


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")):
        print(f"Running {path.relative_to(ROOT)}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            (run_page if path.suffix == ".md" else run_notebook)(path, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        run_studies(Path(folder))


if __name__ == "__main__":
    main()

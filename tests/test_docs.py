"""The README and the docs are true: their Python runs, their output is what it prints, and their links lead on."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpus import gpu
from tests.jobs import mpiexec
from tests.needs import need
from tools import reference

ROOT = Path(__file__).parents[1]


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run(blocks, folder):
    assert blocks
    (folder / "page.py").write_text("\n".join(blocks))
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def plain(text):
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tour.md",
        "docs/operations.md",
        "docs/layers.md",
        "docs/control-flow.md",
        "docs/jit.md",
        "docs/training.md",
        "docs/gradients.md",
        "docs/vision.md",
        "docs/artifacts.md",
        "docs/onnx.md",
        "docs/precision.md",
        "docs/deployment.md",
        "docs/gpu.md",
        "docs/backends.md",
        "docs/new-backend.md",
        "docs/numba.md",
    ],
)
def test_the_code_of_a_page_runs(page, tmp_path):
    if page == "docs/gpu.md":
        gpu()
    for name in ("torch", "jax", "dask", "ndonnx", "einops") if page == "docs/backends.md" else ():
        need(find_spec(name), f"{name} is not installed")
    run(blocks_of(page), tmp_path)


def test_the_code_for_a_cluster_and_for_a_job_runs(tmp_path):
    need(find_spec("distributed"), "needs the extra `dask`")
    cluster, *job = blocks_of("docs/scaling.md")
    run([cluster], tmp_path)
    (tmp_path / "train.py").write_text("\n".join(job))
    done = mpiexec("train.py", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Epoch 3/3")) == (0, 1), done.stderr


def test_the_tutorial_prints_what_it_shows(tmp_path):
    codes, excerpts = (blocks_of("docs/tutorial.md", language) for language in ("python", "text"))
    _, *outputs = run([f"{code}print(end='\\0')" for code in codes], tmp_path).split("\0")[:-1]
    for output, excerpt in zip(outputs, excerpts, strict=True):
        rest = plain(output)
        for lines in plain(excerpt).split("\n...\n"):
            assert lines in rest
            rest = rest.partition(lines)[2]


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m tools.reference"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)

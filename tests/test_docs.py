"""Every `python` and `sh` sample in the manual runs, and every link leads somewhere."""

import re
import shlex
import tomllib

import pytest
from conftest import ROOT

from qba_gym.engine.metrics import METRICS
from qba_gym.scenario import SECTIONS, preset_names, resolve

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WRITTEN = re.compile(r"cat > (\S+) <<'END'\n(.*?)END\n", re.DOTALL)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_samples_run(page, cli, downloaded, tmp_path):
    namespace = {}
    for language, code in SAMPLE.findall(page.read_text()):
        if language == "python":
            code = re.sub(r"learn\([\d_]+\)", "learn(2048)", code)  # what more learns is a benchmark
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "toml":
            resolve(**tomllib.loads(code))
        else:
            code = re.sub("qba-gym (paper|score)", r"\g<0> --seeds 42-44", code)  # all 100 take a minute
            code = code.replace("--minutes 2", "--steps 500")
            for name, text in WRITTEN.findall(code):
                (tmp_path / name).write_text(text)
            for line in WRITTEN.sub("", code).replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                done = cli(*arguments)
                assert (program, done.returncode) == ("qba-gym", 0), done.stderr


@pytest.mark.parametrize(
    "page",
    [*PAGES, *sorted(ROOT.glob("agents/*.md")), ROOT / "baselines/claims.md"],
    ids=lambda page: page.name,
)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readmes_table_is_the_benchmarks():
    results = (ROOT / "agents/benchmark.md").read_text()
    assert results.split("## Overview")[1].split("##")[0].strip() in PAGES[0].read_text()


def test_every_setting_preset_and_metric_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [*(key for section in SECTIONS.values() for key in section.model_fields), *preset_names()]
    names += [metric for metric in METRICS if not metric.endswith(("ttft", "tpot", "latency"))]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_manual_is_short_and_uses_every_word_of_its_glossary():
    texts = {page.stem: page.read_text() for page in PAGES}
    assert sum(text.count("\n") for text in texts.values()) <= 1500
    rows = re.findall(r"^\| (.*?) \|", texts.pop("glossary"), re.MULTILINE)[1:]
    words, used = (
        [word for row in rows for word in row.split(", ")],
        " ".join(" ".join(texts.values()).split()),
    )
    assert words
    assert [word for word in words if not re.search(rf"\b{word}", used, re.IGNORECASE)] == []

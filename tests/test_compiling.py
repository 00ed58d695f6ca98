"""The compile cache, and a Numba that behaves otherwise than the tested ones."""

import ast
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from numba.extending import is_jitted

import qba_gym
from qba_gym._compile import Kernel, kernels

# The generator's kernel is the quickest to compile.
DRAW = (
    "from qba_gym.traffic.generator import *; "
    "print(generate(Workload(requests=1), 42, 0, 4096, 4096)[0]['prompt_tokens'][0])"
)
FIRST_PROMPT = "102"


def draw(before="", **options):
    return subprocess.run(
        [sys.executable, "-c", f"{before}\n{DRAW}"], capture_output=True, text=True, **options
    )


@pytest.fixture
def own_cache(tmp_path):
    return os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(
        ROOT / "qba_gym", tmp_path / "qba_gym", ignore=shutil.ignore_patterns("__pycache__")
    )


def test_the_cache_key_covers_every_module_with_compiled_code():
    compiled = set()
    for found in pkgutil.walk_packages(qba_gym.__path__, "qba_gym."):
        if not found.name.endswith(
            ("__main__", "vllm.scheduler", "vllm.waiting", "vllm.follower", "vllm.monitor", "vllm.metrics")
        ):  # those need vLLM
            module = importlib.import_module(found.name)
            own = [x for x in vars(module).values() if is_jitted(x) and x.__module__ == found.name]
            if own or any(isinstance(x, Kernel) for x in vars(module).values()):
                compiled.add(Path(module.__file__))
    assert {path.parent.name for path in compiled} >= {
        "scheduling",
        "engine",
        "vllm_server",
        "traffic",
    }
    assert compiled <= set(kernels.compiled_sources())


def test_an_edit_to_compiled_code_in_any_folder_compiles_again(package, own_cache):
    options = {"cwd": package.parent, "env": own_cache}
    assert "compiling" in draw(**options).stderr
    assert draw(**options).stderr == ""
    with (package / "engine/vllm_server/pool.py").open("a") as file:
        file.write("# edited\n")
    assert "compiling" in draw(**options).stderr


@pytest.mark.release
def test_processes_that_compile_at_once_share_one_cache_which_heals(tmp_path, own_cache):
    racers = [
        subprocess.Popen([sys.executable, "-c", DRAW], env=own_cache, stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    assert [racer.communicate()[0].strip() for racer in racers] == [FIRST_PROMPT] * 3
    for file in tmp_path.rglob("*.nb[ci]"):  # as a power cut may leave them
        file.write_bytes(file.read_bytes()[:40])
    damaged, healed = draw(env=own_cache), draw(env=own_cache)
    assert (damaged.stdout.strip(), healed.stdout.strip(), healed.stderr) == (FIRST_PROMPT, FIRST_PROMPT, "")


def test_it_runs_with_nowhere_to_cache(package):
    # Permissions do not stop root, but a file in each cache folder's place does.
    (package / "traffic/__pycache__").touch()
    nowhere = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    assert draw(cwd=package.parent, env=os.environ | nowhere).stdout.strip() == FIRST_PROMPT
    assert not list(package.rglob("*.nbi"))


def test_a_numba_that_names_its_cache_files_otherwise_gives_no_stale_result(package, own_cache):
    renamed = "import numba; numba.core.caching.CacheImpl.get_filename_base = lambda *_: 'one-name'"
    options = {"cwd": package.parent, "env": own_cache}
    assert draw(renamed, **options).stdout.strip() == FIRST_PROMPT
    # Like a change in a callee's file, this is one that Numba itself does not notice.
    source = package / "traffic/generator.py"
    before = source.stat()
    source.write_text(source.read_text().replace("+ 1) * 40", "+ 1) * 20"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree(package / "traffic/__pycache__", ignore_errors=True)
    assert draw(renamed, **options).stdout.strip() == "51"


def test_a_numba_that_returns_no_entry_point_takes_the_slower_path(own_cache):
    silent = (
        "from numba.core.dispatcher import Dispatcher as D; compile = D.compile\n"
        "D.compile = lambda d, types: (f := compile(d, types)) and (0 if '_draw' in repr(d) else f)"
    )
    assert draw(silent, env=own_cache).stdout.strip() == FIRST_PROMPT


def test_a_numba_without_our_options_or_its_compiler_says_what_to_do(own_cache):
    without_option = "from numba.core import cpu; del cpu.CPUTargetOptions.__bases__[0]._nrt"
    refused = draw(without_option, env=own_cache)
    assert "does not compile with Numba" in refused.stderr.splitlines()[-1]
    assert "unset NUMBA_DISABLE_JIT" in draw(env=own_cache | {"NUMBA_DISABLE_JIT": "1"}).stderr


@pytest.mark.release
def test_an_edit_elsewhere_compiles_nothing_and_outdated_entries_go(package, own_cache, tmp_path):
    options = {"cwd": package.parent, "env": own_cache}
    other_numba = "import numba; numba.__version__ += '.1'"
    assert "compiling" in draw(**options).stderr
    assert "compiling" in draw(other_numba, **options).stderr
    for name in (
        "engine/simulator.py",
        "engine/fleet/view.py",
        "traffic/source.py",
        "envs/shell.py",
        "_checks.py",
    ):
        with (package / name).open("a") as file:
            file.write("# edited\n")
    assert draw(**options).stderr == draw(other_numba, **options).stderr == ""
    before = set(tmp_path.glob("cache/**/*.nb[ci]"))
    with (package / "scheduling/queue.py").open("a") as file:
        file.write("# edited\n")
    draw(**options)
    after = set(tmp_path.glob("cache/**/*.nb[ci]"))
    assert (len(before), len(after), before & after) == (4, 2, set())


def test_compiled_code_reads_only_constants_that_the_cache_key_covers():
    sources, strays = kernels.compiled_sources(), []
    for path in sources:
        tree = ast.parse(path.read_text())
        imported = {
            alias.asname or alias.name: Path(importlib.import_module(node.module).__file__)
            for node in tree.body
            if isinstance(node, ast.ImportFrom) and node.module.startswith("qba_gym")
            for alias in node.names
            if alias.name.isupper()
        }
        for function in (
            node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list
        ):
            names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            strays += [(path.name, name) for name in names & set(imported) if imported[name] not in sources]
    assert strays == []

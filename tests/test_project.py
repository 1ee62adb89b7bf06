"""The project's shape and its manual."""

import ast
import doctest
import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]
# Each group may import its own and earlier ones. Whatever is not listed is a command or what a command does.
LAYERS = [("errors", "system"), ("text", "model")]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_and_frameworks_stay_in_their_places():
    def level(name):
        return next((index for index, layer in enumerate(LAYERS) if name in layer), len(LAYERS))

    places = {
        "tensorflow": ("data/", "interop/tf1", "system/framework", "text/wordpiece/graph"),
        "flax": ("model/",),
        "orbax": ("training/checkpoints",),
        "torch": (),
    }
    wrong = []
    for file in ROOT.glob("bertjax/**/*.py"):
        name = file.relative_to(ROOT / "bertjax").as_posix()
        for package, part, *_ in (f"{imported}.".split(".") for imported in imports(file)):
            upward = package == "bertjax" and level(part) > level(re.split(r"[/.]", name)[0])
            if upward or not name.startswith(places.get(package.partition("_")[0], "")):
                wrong.append((name, package, part))
    assert wrong == []


def test_tensorflow_loads_only_when_it_is_used():
    modules = "bertjax.pretraining.run, bertjax.finetuning.run, bertjax.inference.model, bertjax.planning.preflight"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('tensorflow' in sys.modules)"], check=True)


def test_the_worked_example_runs_as_written():
    results = doctest.testfile(str(ROOT / "docs/example.md"), module_relative=False)
    assert results.attempted > 10 and not results.failed


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)

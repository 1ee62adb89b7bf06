"""The project's shape and its manual."""

import ast
import collections
import doctest
import graphlib
import pathlib
import re
import subprocess
import sys

import bertjax
from bertjax import extend
from bertjax.__main__ import COMMANDS

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.glob("bertjax/**/*.py")
}
# Each of these may import only from itself and those before it. A command may import any of them.
ORDER = (
    "errors system text model data cleaning training interop objectives tasks inference probing pretraining finetuning "
    "planning reporting evaluating config task_config checking fitting extend"
).split()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
FRAMEWORK_HOMES = {
    "tensorflow": ("system.runtime", "data.", "interop.tf1"),
    "flax": ("model.",),
    "orbax": ("training.checkpoints",),
    "ml_collections": ("config", "task_config"),
    "torch": ("interop.torch_files",),
    "transformers": (),
}


def named_by(text):
    """The modules that "bertjax.a.b" or "bertjax.a.b:name" names, or that an f-string beginning "bertjax.a." may."""
    name, _, _ = text.partition(":")
    if not name.startswith("bertjax."):
        return set()
    if name.endswith("."):
        return {module for module in SOURCES if module.rpartition(".")[0] == name[:-1]}
    return {name} & SOURCES.keys()


def imports(module):
    """The modules that one imports: also inside functions, for type checking, and by a name in a string."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from named_by(node.value) - {module}
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def own_imports(module):
    return {name for name in imports(module) if name.partition(".")[0] == "bertjax"}


def top(module):
    return module.split(".")[1]


def test_no_import_goes_round_in_a_circle():
    graphlib.TopologicalSorter({module: own_imports(module) for module in SOURCES}).prepare()


def test_imports_by_string_are_seen():
    assert "bertjax.model.kernels.gpu_attention" in own_imports("bertjax.model.attention")  # From a table.
    assert "bertjax.train" in own_imports("bertjax.__main__")  # From an f-string.
    assert "bertjax.fitting" in own_imports("bertjax")  # With an attribute.


def test_imports_run_one_way_and_nothing_imports_a_command():
    assert {top(module) for module in SOURCES.keys() - {"bertjax"}} <= {*ORDER, *COMMANDS, "__main__"}
    wrong = []
    for module in SOURCES.keys() - {"bertjax", "bertjax.__main__"}:
        allowed = ORDER[: ORDER.index(top(module)) + 1] if top(module) in ORDER else ORDER
        wrong += [(module, name) for name in own_imports(module) if name == "bertjax" or top(name) not in allowed]
    assert wrong == []


def test_frameworks_stay_in_their_places():
    wrong = [
        (module, name)
        for module in SOURCES
        for name in imports(module)
        for framework, homes in FRAMEWORK_HOMES.items()
        if name.startswith(framework) and not module.removeprefix("bertjax.").startswith(homes)
    ]
    assert wrong == []


def test_few_modules_lie_loose():
    assert len(list(ROOT.glob("bertjax/*.py"))) <= 18


def test_only_wordpiece_knows_how_its_pieces_are_spelled():
    knowing = [module for module, file in SOURCES.items() if re.search(r"[\"' ]##(?! )", file.read_text())]
    assert knowing and [module for module in knowing if not module.startswith("bertjax.text.wordpiece")] == []


def test_tensorflow_loads_only_when_it_is_used():
    modules = "bertjax.pretraining.run, bertjax.finetuning.run, bertjax.inference.model, bertjax.planning.preflight"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('tensorflow' in sys.modules)"], check=True)


def test_the_worked_example_runs_as_written():
    results = doctest.testfile(str(ROOT / "CONTRIBUTING.md"), module_relative=False)
    assert results.attempted > 10 and not results.failed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_paths_in_the_manual_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            assert not anchor or anchor in anchors(file), (page.name, target, anchor)
        for target in re.findall(r"(?<![\w/])(?:tests|benchmarks|launch|bertjax)/[a-z_/]+\.py", page.read_text()):
            assert (ROOT / target).exists(), (page.name, target)


def test_no_public_class_name_is_used_twice():
    trees = (ast.parse(file.read_text()) for file in SOURCES.values())
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    names = [*bertjax.__all__, *bertjax.config.__all__, *extend.__all__]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", page)] == []


def test_no_page_names_a_folder_that_users_lack():
    assert [page.name for page in PAGES if "../shared" in page.read_text()] == []

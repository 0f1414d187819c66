import ast
import re

import kit

LAYERS = """
    callables compiled errors out_of_resources seeds settings batch world collectives synthetic
    storage writing tables samples discovery samplers decoding augment workers cache fields search metrics lightning
    loading prediction previews tasks public cli __main__
""".split()  # noqa: SIM905
"""Each may import those before it."""


def imported(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_imports_run_one_way():
    package = kit.REPOSITORY / "datamodules"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imported(ast.parse(path.read_text()))):
            assert top != "datamodules" or LAYERS.index(rest[0]) <= LAYERS.index(layer), (path, rest)
            assert top not in ("hydra", "omegaconf") or layer == "cli", path


def test_no_module_uses_the_underscore_names_of_another():
    trees = {path: ast.parse(path.read_text()) for path in (kit.REPOSITORY / "datamodules").rglob("*.py")}

    def private(tree, *, defined):
        for node in ast.walk(tree):
            name = next((getattr(node, key) for key in ("attr", "id", "name") if hasattr(node, key)), None) or ""
            defines = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            defines = defines or isinstance(getattr(node, "ctx", 0), ast.Store)
            if name.startswith("_") and not name.endswith("__") and defines == defined:
                yield name

    own = {path: set(private(tree, defined=True)) for path, tree in trees.items()}
    ours = set().union(*own.values()) - {"_batches_that_stepped", "_wrap_compute", "_fields"}  # libraries have them too
    assert {
        (path.name, name) for path in trees for name in set(private(trees[path], defined=False)) & ours - own[path]
    } == set()


def test_one_module_does_every_collective():
    """Any other may only look: at the ranks, and at the store, where nobody has to answer."""
    harmless = {"is_available", "is_initialized", "get_rank", "get_world_size", "group", "distributed_c10d", "utils"}
    for path in (kit.REPOSITORY / "datamodules").rglob("*.py"):
        tree = ast.parse(path.read_text())
        names = [*imported(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]
        used = {found[1] for name in names if (found := re.match(r"(?:torch\.distributed|dist)\.(\w+)", name))}
        assert (used <= harmless) == (path.name != "collectives.py"), (path, used - harmless)


def test_nothing_reads_the_call_stack():
    for path in (kit.REPOSITORY / "datamodules").rglob("*.py"):
        assert not re.search(r"currentframe|_getframe|inspect\.stack|f_back", path.read_text()), path

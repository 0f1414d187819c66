import ast

import kit

LAYERS = [
    *("errors", "seeds", "settings", "batch", "synthetic", "sources", "samplers", "decoding", "transforms", "metrics"),
    *(
        "loading",
        "options",
        "checkpoint",
        "supply",
        "previews",
        "base",
        "classification",
        "video",
        "retrieval",
        "cli",
        "__main__",
    ),
]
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

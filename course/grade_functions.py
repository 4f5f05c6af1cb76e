"""Finding a function in a file's text, to blank it or to put it into other code."""

import ast
import importlib


def find_function(source: str, name: str) -> ast.FunctionDef:
    """`name` is that of a function, or Class.method."""
    node: ast.AST = ast.parse(source)
    for word in name.split("."):
        children = ast.iter_child_nodes(node)
        [node] = [child for child in children if getattr(child, "name", None) == word]
    assert isinstance(node, ast.FunctionDef) and node.returns is not None
    return node


def replace_function(file: str, name: str, source: str) -> None:
    """In this process, give the module of `file` the function of this name from `source`."""
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))

    # The function may need an import that the module has lost.
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), vars(module))

    defined: dict[str, object] = {}
    exec(ast.unparse(find_function(source, name)), vars(module), defined)
    class_name, _, function_name = name.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    setattr(owner, function_name, defined[function_name])

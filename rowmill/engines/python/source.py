"""The source code of a `module:function`, read without importing it."""

import ast
import importlib.util
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rowmill._util.user_code import module_file
from rowmill.errors import BadJob, did_you_mean
from rowmill.store.store import digest_of


@dataclass(frozen=True)
class Source:
    path: Path
    function: str
    installed_as: str | None = None
    """The module's name, if it is found on Python's path and not as a file that the job names."""

    @classmethod
    def find(cls, model: str) -> "Source":
        """Raises BadJob."""
        module, _, function = model.rpartition(":")
        if not module or not all(part.isidentifier() for part in function.split(".")):
            raise BadJob(f"model: the python engine calls a function, and {model} names none. Write module:function.")
        source = cls(module_file(module), function)
        if not source.path.is_file():
            source = cls(_installed_file(module), function, installed_as=module)
        source._refuse_unknown_function()
        return source

    def digest(self) -> str:
        """Of the module, and of the modules beside it that it imports. Comments and layout do not count."""
        folder = self.path.parent
        trees = {self.path: _parsed(self.path)}
        waiting = [self.path]
        while waiting:
            importer = waiting.pop()
            for path in _imported_files(trees[importer], importer, folder):
                if path not in trees:
                    trees[path] = _parsed(path)
                    waiting.append(path)
        return digest_of([ast.unparse(tree) for tree in trees.values()])

    def _refuse_unknown_function(self) -> None:
        tree, name = _parsed(self.path), self.function.partition(".")[0]
        symbols = symtable.symtable(ast.unparse(tree), str(self.path), "exec").get_identifiers()
        may_have_any = "__getattr__" in symbols or any(_is_star(node) for node in ast.walk(tree))
        if name not in symbols and not may_have_any:
            hint = did_you_mean(name, symbols) or " Name one of its functions."
            raise BadJob(f"model: {self.path.name} has no function {name}.{hint}")


def _is_star(node: ast.AST) -> bool:
    return isinstance(node, ast.alias) and node.name == "*"


def _installed_file(module: str) -> Path:
    try:
        spec = None if module.endswith(".py") else importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None or not str(spec.origin).endswith(".py"):
        raise BadJob(f"model: there is no Python module {module}. Put its file beside the job file, or install it.")
    return Path(str(spec.origin))


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise BadJob(f"model: {path} line {error.lineno}: {error.msg}. Fix it.") from None


def _imported_files(tree: ast.Module, importer: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            root, names = folder, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            root = importer.parents[node.level - 1] if 0 < node.level <= len(importer.parents) else folder
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
        else:
            continue
        for name in names:
            place = root
            for part in name.split("."):
                place /= part
                yield from filter(Path.is_file, (place.with_name(f"{part}.py"), place / "__init__.py"))

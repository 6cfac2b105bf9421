"""The source code of a `module:function`, read without importing it."""

import ast
import importlib.machinery
import importlib.util
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rowmill._util.user_code import module_file
from rowmill.errors import BadJob, did_you_mean
from rowmill.store.store import digest_of

_LIBRARIES = tuple({f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")})


def is_in_a_library(file: str) -> bool:
    """If not, it is the user's own code, which may be edited at any time."""
    return file.startswith(_LIBRARIES) or "site-packages" in Path(file).parts


@dataclass(frozen=True)
class Source:
    path: Path
    function: str

    @classmethod
    def find(cls, model: str) -> "Source":
        """Raises BadJob."""
        module, _, function = model.rpartition(":")
        if not module or not all(part.isidentifier() for part in function.split(".")):
            raise BadJob(f"model: the python engine calls a function, and {model} names none. Write module:function.")
        file = module_file(module)
        source = cls(file if file.is_file() else _file_on_path(module), function)
        source._refuse_unknown_function()
        return source

    @cached_property
    def root(self) -> Path:
        """The folder that its imports start from: its own, or the one above its top package."""
        folder, imported = self.path.parent, {name.partition(".")[0] for _, name in _imports(_parsed(self.path))}
        # A package needs no __init__.py, and then shows only in the module's imports.
        while (folder / "__init__.py").is_file() or (folder.name in imported and not _has_module(folder, folder.name)):
            folder = folder.parent
        return folder

    @property
    def module(self) -> str:
        return self.module_of(self.path)

    def module_of(self, file: Path) -> str:
        return ".".join(file.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")

    @cached_property
    def files(self) -> dict[Path, ast.Module]:
        """The module, and those under `root` that it imports. In a library, only those of its own package."""
        trees: dict[Path, ast.Module] = {}
        package = self.module.partition(".")[0]
        waiting = [*_files_of(self.root, self.module), self.path]
        while waiting:
            if (file := waiting.pop()) in trees:
                continue
            trees[file] = _parsed(file)
            for level, name in _imports(trees[file]):
                top = name.partition(".")[0]
                if level and self.root in file.parents[level:]:
                    waiting += _files_of(file.parents[level - 1], name)
                elif not level and top not in sys.stdlib_module_names and top != "rowmill":
                    waiting += _files_of(self.root, name) if top == package or not self.is_a_library else []
        return trees

    @property
    def is_a_library(self) -> bool:
        return is_in_a_library(str(self.path))

    def digest(self) -> str:
        """Comments and layout do not count."""
        return digest_of([ast.unparse(tree) for tree in self.files.values()])

    def _refuse_unknown_function(self) -> None:
        tree, name = _parsed(self.path), self.function.partition(".")[0]
        symbols = symtable.symtable(ast.unparse(tree), str(self.path), "exec").get_identifiers()
        may_have_any = "__getattr__" in symbols or any(_is_star(node) for node in ast.walk(tree))
        if name not in symbols and not may_have_any:
            hint = did_you_mean(name, symbols) or " Name one of its functions."
            raise BadJob(f"model: {self.path.name} has no function {name}.{hint}")


def _is_star(node: ast.AST) -> bool:
    return isinstance(node, ast.alias) and node.name == "*"


def _file_on_path(module: str) -> Path:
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


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each dotted name that it imports, after the number of dots before it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names)


def _files_of(folder: Path, name: str) -> Iterator[Path]:
    """Of a dotted name's module, and of each package above it."""
    for part in name.split("."):
        folder /= part
        yield from filter(Path.is_file, (folder.with_name(f"{part}.py"), folder / "__init__.py"))


def _has_module(folder: Path, name: str) -> bool:
    """Whether `import name` would find something other than this folder."""
    if any(_files_of(folder, name)):
        return True
    spec = importlib.machinery.PathFinder.find_spec(name)
    return name in sys.stdlib_module_names or bool(spec and spec.has_location)

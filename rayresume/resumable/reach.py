"""A digest of a callable's code together with all the code that it refers to."""

import dis
import importlib.util
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial, partialmethod
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import xxhash

from rayresume.resumable import code
from rayresume.resumable.tensors import digest_json

_INSTALLED = frozenset({"site-packages", "dist-packages"})
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None))
# These types have no code of their own. Each is described by the attributes that hold what it wraps.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
}


def reachable_code_digest(root: Any) -> str:
    """A digest of a function, a class or a callable object, and of the helpers and constants that it names.

    It is the same in any process. Other packages' code counts by its name and version. Data that can change while a
    program runs, such as an object's attributes or a list's items, doesn't count.
    """
    return CodeWalk(root).digest()


class CodeWalk:
    """Walks from a root to all the code that it refers to, and describes each thing once.

    Stored records and run identities hold these digests. Neither a description nor the order of the walk may change.
    """

    def __init__(self, root: Any) -> None:
        self._package = _module_of(root).partition(".")[0]
        self._objects = [root]
        self._indices = {id(root): 0}

    def digest(self) -> str:
        return digest_json([self.describe(value) for value in self._objects])  # The list grows during the loop.

    def refer(self, value: Any) -> Any:
        """How a description mentions a value: a constant as it is, and anything else by its place in the walk."""
        if type(value) in _CONSTANTS:
            return repr(value)
        if isinstance(value, tuple):
            return [self.refer(item) for item in value]
        if isinstance(value, frozenset):
            return sorted(repr(item) for item in value if type(item) in _CONSTANTS)
        if isinstance(value, list | dict):
            return self.members(value)
        return self.place_of(value)

    def place_of(self, value: Any) -> int:
        """An object's index in the walk. A new object is added at the end, to be described later."""
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._indices[id(value)]

    def members(self, items: Any) -> list[Any]:
        """The keys and items of a list or a dict. Only the items that are code count."""
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        callables = [(key, item) for key, item in pairs if callable(item) or type(item) in WRAPPERS]
        return [(self.refer(key), self.refer(item)) for key, item in callables]

    def describe(self, value: Any) -> Any:
        """One object of the walk as JSON data."""
        if type(value) in WRAPPERS:
            parts = [getattr(value, name) for name in WRAPPERS[type(value)]]
            return [self.refer(tuple(part.items()) if isinstance(part, dict) else part) for part in parts]
        if isinstance(value, ModuleType):
            return value.__name__
        module = _module_of(value)
        if not self._is_own(module):
            return self._foreign(value, module)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self.refer(value.__bases__), self.members(dict(vars(value)))
        return self.refer(type(value)), self.members(getattr(value, "__dict__", {}))

    def _foreign(self, value: Any, module: str) -> Any:
        """Describe another package's object by its name and version. If it wraps other code, the walk follows that."""
        is_named = isinstance(value, type | FunctionType | BuiltinFunctionType)
        name = value.__qualname__ if is_named else type(value).__qualname__
        # Like the choice of kernels, torch's version is no part of a call.
        package = module.partition(".")[0]
        version = None if package == "torch" else _attribute(sys.modules.get(package), "__version__")
        return module, name, str(version), self.refer(_attribute(value, "__wrapped__"))

    def _function(self, function: FunctionType) -> Any:
        """Describe a function by its bytecode, its defaults, the values that it names and the files that it imports."""
        uses = _uses(function.__code__)
        named = {name: function.__globals__[name] for name in uses.globals if name in function.__globals__}
        named |= zip(function.__code__.co_freevars, code.closure(function), strict=True)
        # A variable that the function assigns is its state, and not part of its code.
        named = {name: value for name, value in named.items() if name not in uses.assigned}
        for name, value in list(named.items()):
            named |= self._attributes(name, value, uses.attributes, seen=())
        keyword_defaults = function.__kwdefaults__ or {}
        defaults = (function.__defaults__, tuple(keyword_defaults.items()))
        imports = [self._source(name) for name in _imported(function, uses)]
        return code.code_digest(function.__code__), self.refer((defaults, *named.items())), imports

    def _attributes(self, path: str, module: Any, names: tuple[str, ...], seen: tuple[Any, ...]) -> dict[str, Any]:
        """The values that expressions such as `utils.helper` or `package.utils.helper` may stand for, by expression.

        `module` is the value of the expression `path`, and `names` are all the attributes that the function reads.
        """
        if not isinstance(module, ModuleType) or module in seen or not self._is_own(module.__name__):
            return {}
        by_expression = {}
        for name in names:
            if name in vars(module):
                expression = f"{path}.{name}"
                value = vars(module)[name]
                by_expression[expression] = value
                by_expression |= self._attributes(expression, value, names, seen=(*seen, module))
        return by_expression

    def _source(self, module: str) -> str | None:
        """A digest of the file of a module that a function imports. It may not be loaded yet, so it can't be walked."""
        if not self._is_own(module):
            return None
        spec = _find(module)
        if spec is None or not spec.origin or not Path(spec.origin).is_file():
            return None
        return xxhash.xxh3_128_hexdigest(Path(spec.origin).read_bytes())

    def _is_own(self, module: str) -> bool:
        """Whether a module is the user's own: it is in the root's package, or in one that is not in site-packages."""
        package = module.partition(".")[0]
        if code.is_library(package) or package in sys.stdlib_module_names:
            return False
        if package == self._package:
            return True
        spec = _find(package)
        if spec is None:
            return True
        places = [spec.origin or "", *(spec.submodule_search_locations or ())]
        return all(_INSTALLED.isdisjoint(Path(place).parts) for place in places)


def _module_of(value: Any) -> str:
    """The module that defines a function or a class, or else an object's class."""
    definition = value if isinstance(value, FunctionType | type) else type(value)
    return code.module_of(definition)


def _attribute(value: Any, name: str) -> Any:
    """An object's own attribute, or None. This never runs the object's `__getattr__`."""
    return getattr(value, "__dict__", {}).get(name)


def _find(module: str) -> ModuleSpec | None:
    """Where a module is, without importing it or its packages."""
    if module in sys.modules:
        return _attribute(sys.modules[module], "__spec__")
    parent, _, name = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(module)
    spec = _find(parent)
    if spec is None or not spec.submodule_search_locations:
        return None
    return PathFinder.find_spec(name, list(spec.submodule_search_locations))


class _Uses(NamedTuple):
    """The names in a function's bytecode, and in that of the functions defined inside it."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    assigned: frozenset[str]
    imports: tuple[tuple[str, tuple[str, ...]], ...]  # each module, with leading dots, and the names taken from it


@lru_cache(maxsize=4096)
def _uses(bytecode: CodeType) -> _Uses:
    steps = list(_instructions(bytecode))
    imports = []
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            # The two instructions before an import load the number of its leading dots, and the names that it takes.
            level = steps[index - 2].argval
            names = steps[index - 1].argval
            imports.append(("." * level + step.argval, names or ()))

    def names_of(*operations: str) -> tuple[str, ...]:
        return tuple(sorted({step.argval for step in steps if step.opname in operations}))

    return _Uses(
        globals=names_of("LOAD_GLOBAL", "LOAD_NAME"),
        attributes=names_of("LOAD_ATTR", "LOAD_METHOD"),
        assigned=frozenset(names_of("STORE_GLOBAL", "STORE_DEREF")),
        imports=tuple(imports),
    )


def _instructions(bytecode: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(bytecode) if step.opname != "EXTENDED_ARG")
    for constant in bytecode.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(function: FunctionType, uses: _Uses) -> Iterator[str]:
    """The modules that a function's import statements may name. In `from a import b`, `a.b` may be one too."""
    for name, members in uses.imports:
        try:
            module = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        except ImportError:  # The statement would fail too.
            continue
        yield module
        yield from (f"{module}.{member}" for member in members)

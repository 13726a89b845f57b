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
# What each of these holds in place of code of its own.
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
    """Changes when a function, a class or a callable object is edited, or a helper or a constant that it names.

    It is the same in any process. Other packages' code goes by its name and version. Data that can change while a
    program runs, such as an object's attributes or a list's items, doesn't count.
    """
    return CodeWalk(root).digest()


class CodeWalk:
    def __init__(self, root: Any) -> None:
        self._package = _module_of(root).partition(".")[0]
        self._objects = [root]
        self._indices = {id(root): 0}

    def digest(self) -> str:
        return digest_json([self.describe(each) for each in self._objects])  # The list grows during the loop.

    def refer(self, value: Any) -> Any:
        """A constant as it is, and anything else by its place in the walk."""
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
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._indices[id(value)]

    def members(self, items: Any) -> list[Any]:
        """Those of a list's or a dict's that count: the callables."""
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        found = [(key, item) for key, item in pairs if callable(item) or type(item) in WRAPPERS]
        return [(self.refer(key), self.refer(item)) for key, item in found]

    def describe(self, value: Any) -> Any:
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
        """Another package's decorator may wrap code that is followed."""
        is_named = isinstance(value, type | FunctionType | BuiltinFunctionType)
        name = (value if is_named else type(value)).__qualname__
        # Like the choice of kernels, torch's version is no part of a call.
        package = module.partition(".")[0]
        version = None if package == "torch" else _attribute(sys.modules.get(package), "__version__")
        return module, name, str(version), self.refer(_attribute(value, "__wrapped__"))

    def _function(self, function: FunctionType) -> Any:
        uses = _uses(function.__code__)
        named = {name: function.__globals__[name] for name in uses.globals if name in function.__globals__}
        named |= zip(function.__code__.co_freevars, code.closure(function), strict=True)
        named = {name: value for name, value in named.items() if name not in uses.assigned}  # Those are its state.
        for name, value in list(named.items()):
            named |= self._attributes(name, value, uses.attributes, ())
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        imports = [self._source(name) for name in _imported(function, uses)]
        return code.code_digest(function.__code__), self.refer((defaults, *named.items())), imports

    def _attributes(self, path: str, module: Any, names: tuple[str, ...], seen: tuple[Any, ...]) -> dict[str, Any]:
        """What `utils.helper` or `package.utils.helper` may stand for."""
        if not isinstance(module, ModuleType) or module in seen or not self._is_own(module.__name__):
            return {}
        found = {}
        for name in names:
            if name in vars(module):
                found[f"{path}.{name}"] = vars(module)[name]
                found |= self._attributes(f"{path}.{name}", vars(module)[name], names, (*seen, module))
        return found

    def _source(self, module: str) -> str | None:
        """A function may import a module that nothing has imported yet, so the whole file stands for that."""
        if not self._is_own(module):
            return None
        spec = _find(module)
        if spec is None or not spec.origin or not Path(spec.origin).is_file():
            return None
        return xxhash.xxh3_128_hexdigest(Path(spec.origin).read_bytes())

    def _is_own(self, module: str) -> bool:
        """Whether it is in the root's package, or in none that was installed."""
        package = module.partition(".")[0]
        if code.is_library(package) or package in sys.stdlib_module_names:
            return False
        if package == self._package:
            return True
        spec = _find(package)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        return all(_INSTALLED.isdisjoint(Path(place).parts) for place in places)


def _module_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # Its own `__module__` may be copied from one that it wraps.
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def _attribute(value: Any, name: str) -> Any:
    """Without running the object's `__getattr__`."""
    return getattr(value, "__dict__", {}).get(name)


def _find(module: str) -> ModuleSpec | None:
    """Where a module is, without importing it or its packages."""
    if module in sys.modules:
        return _attribute(sys.modules[module], "__spec__")
    parent, _, name = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(module)
    spec = _find(parent)
    places = spec.submodule_search_locations if spec else None
    return PathFinder.find_spec(name, list(places)) if places else None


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
            level, names = (each.argval for each in steps[index - 2 : index])
            imports.append(("." * level + step.argval, names or ()))

    def names_of(*operations: str) -> tuple[str, ...]:
        return tuple(sorted({step.argval for step in steps if step.opname in operations}))

    assigned = frozenset(names_of("STORE_GLOBAL", "STORE_DEREF"))
    return _Uses(names_of("LOAD_GLOBAL", "LOAD_NAME"), names_of("LOAD_ATTR", "LOAD_METHOD"), assigned, tuple(imports))


def _instructions(bytecode: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(bytecode) if step.opname != "EXTENDED_ARG")
    for constant in bytecode.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(function: FunctionType, uses: _Uses) -> Iterator[str]:
    """The modules that its import statements may name."""
    for name, members in uses.imports:
        try:
            module = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        except ImportError:  # The statement would fail too.
            continue
        yield module
        yield from (f"{module}.{member}" for member in members)

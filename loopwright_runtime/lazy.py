"""Import a package's public names lazily, so that its lightweight modules load quickly."""

import importlib
import sys
from collections.abc import Callable, Collection, Sequence


def make_lazy_getattr(
    package: str, names: Collection[str], modules: Sequence[str]
) -> Callable[[str], object]:
    """Return a `__getattr__` for `package` that imports `names` from `modules` on first use.

    Each name comes from the first module that defines it.
    """

    def import_attribute(name: str) -> object:
        for module_name in modules if name in names else ():
            module = importlib.import_module(f"{package}.{module_name}")
            if hasattr(module, name):
                setattr(sys.modules[package], name, getattr(module, name))
                return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_attribute

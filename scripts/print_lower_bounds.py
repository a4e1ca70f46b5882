"""Print pip constraints that pin a pyproject.toml's requirements to their lower bounds."""

import re
import sys
import tomllib
from pathlib import Path


def read_requirements(path: Path) -> list[str]:
    """Return the dependencies of the pyproject.toml at `path`, including those of all extras."""
    project = tomllib.loads(path.read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return sorted({requirement for group in groups for requirement in group})


def pin_lower_bound(requirement: str) -> str:
    match = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    if not match:
        raise ValueError(f"the requirement {requirement!r} has no lower bound")
    return f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    print(*map(pin_lower_bound, read_requirements(Path(sys.argv[1]))), sep="\n")

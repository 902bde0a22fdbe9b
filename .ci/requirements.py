"""Print what the `oldest` or `newest` environment installs, from pyproject.toml and constraints.txt.

`requirements.py NAME` prints the direct requirements, and `requirements.py NAME pins` the constraints on the rest.
"""

import re
import sys
import tomllib
from pathlib import Path


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def least(requirement: str) -> str:
    """An exact pin, because a resolver would quietly step over a bound that cannot be installed."""
    versions, semicolon, marker = requirement.partition(";")
    if not re.search("[>=]=", versions):
        sys.exit(f"{requirement!r} has no least version to test. Give it one with >= in pyproject.toml.")
    return versions.replace(">=", "==") + semicolon + marker


def main(environment: str, part: str = "direct") -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    # Tests need no type stubs, and stubs demand the newest release of what they describe.
    tools = [tool for tool in extras.pop("dev") if not re.search("^types-|-stubs$", name_of(tool))]
    libraries = project["dependencies"] + [library for extra in extras.values() for library in extra]
    tools, libraries = ([item for item in items if name_of(item) != project["name"]] for items in (tools, libraries))
    unpinned = {"torch"}  # its CPU builds for a new Python lag behind the pin
    if environment == "oldest":
        libraries = [least(library) for library in libraries]
        unpinned = {name_of(library) for library in libraries} | {"sb3-contrib"}  # released in step with SB3
    pins = [pin for pin in Path("constraints.txt").read_text().splitlines() if name_of(pin) not in unpinned]
    print("\n".join(pins if part == "pins" else libraries + tools))


if __name__ == "__main__":
    main(*sys.argv[1:])

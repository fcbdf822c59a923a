"""The build hook for editable installs.

The subpackages of `bprop` are top-level directories, so the checkout has no `bprop` directory to
put on `sys.path`. An import hook could map the names, but type checkers and editors do not run
import hooks. This hook creates `.editable/bprop/`, with a link to each top-level directory, and
the editable install puts `.editable` on `sys.path`.
"""

import sys
from pathlib import Path, PurePosixPath
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableLinksHook(BuildHookInterface):
    """Link the directories of the `only-include` setting into the `dev-mode-dirs` directory."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        settings = self.build_config.target_config
        package_directory = Path(self.root, settings["dev-mode-dirs"][0], "bprop")
        package_directory.mkdir(parents=True, exist_ok=True)
        for link in package_directory.iterdir():
            if link.is_symlink() or link.is_junction():
                link.unlink()
        for name in {PurePosixPath(path).parts[0] for path in settings["only-include"]}:
            link_directory(package_directory / name, Path(self.root, name))


def link_directory(link: Path, target: Path) -> None:
    """Create a symbolic link, or a junction on Windows, where symbolic links need a privilege."""
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target)

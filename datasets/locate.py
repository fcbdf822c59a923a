"""Find a data set's files: in the user's data directory, else in the package, else by download."""

import os
from pathlib import Path

from . import download
from .catalogue import DataFile, DatasetManifest
from .lines import FilePath

SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"


def locate_files(manifest: DatasetManifest, data: FilePath | None) -> tuple[list[Path], str]:
    """Return the path of each file in `manifest`, and a description of their source."""
    data_directory = _resolve_data_directory(data)
    if data_directory and (paths := _search_directory(manifest, data_directory)):
        return paths, str(paths[0].parent)
    if manifest.remote_path:
        return download.fetch_files(manifest, data_directory), "a download, checked by SHA-256"
    paths = [SHIPPED_DIRECTORY / f"{file.names[0]}.gz" for file in manifest.files]
    return paths, "the copy shipped with bprop"


def _resolve_data_directory(data: FilePath | None) -> Path | None:
    name = data or os.environ.get("BPROP_DATA")
    if not name:
        return None
    directory = Path(os.path.expanduser(name))
    if not directory.is_dir():
        problem = "is a file; name its directory" if directory.exists() else "does not exist"
        raise FileNotFoundError(
            f"the data directory {directory}{'' if data else ' (from BPROP_DATA)'} {problem}; "
            "without a data directory, the data is read from the package or downloaded"
        )
    return directory


def _search_directory(manifest: DatasetManifest, directory: Path) -> list[Path]:
    """Find the files in the data set's subdirectory or in `directory`; return [] if none exists.

    An incomplete data set is an error, because a fallback to another copy would hide a misspelt
    file name.
    """
    subdirectory = directory / manifest.directory_name
    path_by_file = {
        file: _find_file(file, subdirectory) or _find_file(file, directory)
        for file in manifest.files
    }
    paths = [path for path in path_by_file.values() if path]
    if len(paths) == len(path_by_file) or not (paths or any(subdirectory.glob("[!.]*"))):
        return paths
    missing_files = [file for file, path in path_by_file.items() if path is None]
    names = " and no ".join(" or ".join(file.names) for file in missing_files)
    if manifest.remote_path:
        urls = " and ".join(download.get_url(manifest, file) for file in missing_files)
        advice = f"fetch {urls} into it"
    else:
        advice = "add the file, or omit the data directory to use the shipped copy"
    searched_directory = paths[0].parent if paths else subdirectory
    raise FileNotFoundError(f"{searched_directory} has no {names}; {advice}")


def _find_file(file: DataFile, directory: Path) -> Path | None:
    candidates = (directory / (name + suffix) for name in file.names for suffix in ("", ".gz"))
    return next((path for path in candidates if path.is_file()), None)

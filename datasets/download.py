"""Download a data set's files into the user's cache with pooch, which checks their SHA-256."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .catalogue import DataFile, DatasetManifest

if TYPE_CHECKING:
    from requests import Response

DEFAULT_HOST = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 10
MAX_RETRIES = 2
MAX_RETRY_AFTER_SECONDS = 60


def get_url(manifest: DatasetManifest, file: DataFile) -> str:
    """Return the URL of `file`, on the host that BPROP_MIRROR names or else the default host."""
    host = os.environ.get("BPROP_MIRROR") or DEFAULT_HOST
    return f"{host.rstrip('/')}/{manifest.remote_path}/{file.names[0]}"


def fetch_files(manifest: DatasetManifest, data_directory: Path | None) -> list[Path]:
    """Return the paths of the cached files, after downloading any that are missing or corrupt.

    If a download fails, the error tells the user to put the files in `data_directory`.
    """
    import pooch

    cache_directory = _find_cache_directory(manifest)
    cache = pooch.create(
        cache_directory,
        base_url="",
        registry={file.names[0]: f"sha256:{file.sha256}" for file in manifest.files},
        urls={file.names[0]: get_url(manifest, file) for file in manifest.files},
        retry_if_failed=MAX_RETRIES,
    )
    paths = [cache_directory / file.names[0] for file in manifest.files]
    for index, path in enumerate(paths):
        try:
            cache.fetch(path.name, downloader=_Downloader())  # pyright: ignore[reportArgumentType]
        except (OSError, ValueError) as error:
            cause = _describe_error(error)
            if path.exists():
                cause = f"the cached copy fails its SHA-256; {cause}"
            # All files are read from one directory, so a data directory needs the cached files too.
            files = manifest.files if data_directory else manifest.files[index:]
            urls = " and ".join(get_url(manifest, file) for file in files)
            destination = (
                data_directory / manifest.directory_name
                if data_directory
                else f"{cache_directory} (or into a data directory, which BPROP_DATA can name)"
            )
            raise OSError(
                f"could not download {path.name} ({cause}); fetch {urls} into {destination}"
            ) from error
    return paths


def _find_cache_directory(manifest: DatasetManifest) -> Path:
    """Return the XDG cache path if it exists or `XDG_CACHE_HOME` is set; else the platform's."""
    import pooch

    xdg_home = os.environ.get("XDG_CACHE_HOME")
    xdg_directory = Path(xdg_home or Path.home() / ".cache", "bprop/data", manifest.directory_name)
    if xdg_home or xdg_directory.is_dir():
        return xdg_directory
    return pooch.os_cache("bprop") / "data" / manifest.directory_name


class _Downloader:
    """Pooch's HTTP downloader, extended with Retry-After and permanent-failure handling.

    It waits for a response's Retry-After before the next attempt. For a permanent failure it
    raises a plain OSError, which pooch does not retry.
    """

    def __init__(self) -> None:
        self._delay_seconds = 0.0

    def __call__(self, url: str, output_file: str, cache: Any) -> None:
        import pooch

        time.sleep(self._delay_seconds)
        self._delay_seconds = 0.0
        pooch.HTTPDownloader(
            progressbar=sys.stderr.isatty(),
            chunk_size=1 << 16,
            timeout=TIMEOUT_SECONDS,
            hooks={"response": self._check_response},
        )(url, output_file, cache)

    def _check_response(self, response: Response, **_: object) -> None:
        from requests import HTTPError
        from urllib3.exceptions import InvalidHeader
        from urllib3.util import Retry

        if response.ok:
            return
        response.close()
        message = f"the server returned {response.status_code} {response.reason}"
        if response.status_code < 500 and response.status_code not in (408, 429):
            raise OSError(message)
        with contextlib.suppress(InvalidHeader):
            self._delay_seconds = Retry().get_retry_after(response.raw) or 0.0
        if self._delay_seconds > MAX_RETRY_AFTER_SECONDS:
            raise OSError(f"{message} with Retry-After: {response.headers['Retry-After']}")
        raise HTTPError(message)


def _describe_error(error: Exception) -> str:
    """Return a one-line cause. The libraries' own messages are long and describe internals."""
    from requests import exceptions

    match error:
        case exceptions.ChunkedEncodingError():
            return "the response was truncated"
        case exceptions.ConnectionError() | exceptions.Timeout():
            return f"no connection: {type(error).__name__}"
        case OSError():
            return str(error)
        case _:
            return "the downloaded file has the wrong SHA-256"

"""Public traces by name, downloaded from their publisher on first use."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pooch

from qba_gym._files import as_path
from qba_gym.workloads.traces.errors import TraceError

BASE_URL = "https://raw.githubusercontent.com/"
_AZURE = "Azure/AzurePublicDataset/b469a113cedca53ddc3bdea71a143dc4b7d8700c/data/"
_AZURE_CREDIT = "Azure LLM inference trace 2023, by Microsoft (Patel et al., Splitwise, ISCA 2024), CC BY 4.0"


class Published(NamedTuple):
    file: str
    checksum: str
    folder: str
    credit: str


PUBLIC = {
    "azure2023-conv": Published(
        "AzureLLMInferenceTrace_conv.csv",
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
        _AZURE,
        _AZURE_CREDIT,
    ),
    "azure2023-code": Published(
        "AzureLLMInferenceTrace_code.csv",
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
        _AZURE,
        _AZURE_CREDIT,
    ),
    "mooncake-conversation": Published(
        "conversation_trace.jsonl",
        "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
        "kvcache-ai/Mooncake/3b5a594133958449a1feaf1c9e0fc1b553e34a28/FAST25-release/traces/",
        "Mooncake conversation trace, by Moonshot AI (Qin et al., Mooncake, FAST 2025), Apache-2.0",
    ),
}
_TIMEOUT_SECONDS, _RETRIES = 20, 2


def cache_folder() -> Path:
    return as_path(os.environ.get("QBA_GYM_CACHE") or pooch.os_cache("qba-gym"))


def fetch(name: str) -> Path:
    file, checksum, folder, credit = PUBLIC[name]
    url, path = BASE_URL + folder + file, cache_folder() / file
    if not path.exists():
        pooch.get_logger().info(credit)
    is_new, address = not path.exists(), BASE_URL + folder
    try:
        cache = pooch.create(
            path.parent, address, registry={file: f"sha256:{checksum}"}, retry_if_failed=_RETRIES
        )
        cache.fetch(file, downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS))
    except (OSError, ValueError) as error:
        if not is_new:
            raise TraceError(
                f"the copy at {path} is damaged or unreadable, and a new one could not be downloaded "
                f"({_cause_of(error)}); replace it with {url}"
            ) from None
        raise TraceError(
            f"it could not be downloaded ({_cause_of(error)}); fetch {url} and save it as {path}"
        ) from None
    if path.stat().st_mode & 0o777 == 0o600:  # as the download's temporary file was
        _share(path)
    return path


def _cause_of(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP status {status}"
    return "the download does not match its checksum" if type(error) is ValueError else type(error).__name__


def _share(path: Path) -> None:
    """Give it the mode of any new file, so that other users of the cache can read it."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        (probe := Path(folder, "new")).touch()
        shutil.copymode(probe, path)

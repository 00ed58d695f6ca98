"""Public traces by name, downloaded from their publisher on first use."""

import os
from pathlib import Path

import pooch

from qba_gym._files import as_path
from qba_gym.workloads.traces.errors import TraceError

BASE_URL = "https://raw.githubusercontent.com/Azure/AzurePublicDataset/b469a113cedca53ddc3bdea71a143dc4b7d8700c/data/"
CREDIT = "Azure LLM inference trace 2023, by Microsoft (Patel et al., Splitwise, ISCA 2024), CC BY 4.0"
PUBLIC = {
    "azure2023-conv": (
        "AzureLLMInferenceTrace_conv.csv",
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
    ),
    "azure2023-code": (
        "AzureLLMInferenceTrace_code.csv",
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
    ),
}
_TIMEOUT_SECONDS = 20


def cache_folder() -> Path:
    return as_path(os.environ.get("QBA_GYM_CACHE") or pooch.os_cache("qba-gym"))


def fetch(name: str) -> Path:
    file, checksum = PUBLIC[name]
    url, path = BASE_URL + file, cache_folder() / file
    if not path.exists():
        pooch.get_logger().info(CREDIT)
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        return Path(pooch.retrieve(url, f"sha256:{checksum}", file, path.parent, downloader=downloader))
    except (OSError, ValueError) as error:
        cause = (
            "the download does not match its checksum" if type(error) is ValueError else type(error).__name__
        )
        raise TraceError(f"it could not be downloaded ({cause}); fetch {url} and save it as {path}") from None

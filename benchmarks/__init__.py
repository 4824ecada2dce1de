"""Benchmarks. Run them from the repository's root, as in `python -m benchmarks.speed`."""

import os

# huggingface_hub's HTTP client overflows on a timeout of more than 24 days, which some proxies
# recommend. It reads this variable when it is imported.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

"""Times monotensor against its peers. Run `python -m benchmarks --help` from the repository's root."""

import os

# Peers read these as they are imported, and every module of this package is imported after this one.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

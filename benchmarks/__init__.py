"""The race of Relax against other runtimes, and the real models that it and the slow tests use."""

import os
import sys

# Set on import, before any peer is loaded, because each one reports home while it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# OpenVINO has no switch that lasts for one process, but uses a stub when it cannot import this.
sys.modules["openvino_telemetry"] = None
# An installed package has its bytecode, as the peers do. Without it every start would compile our source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

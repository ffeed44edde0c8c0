"""A stand-in for an engine that compiles at its start, unless its cache folder has the result.

It knows nothing of onggi. It prints one line of JSON: whether it compiled, and an inference's output.
"""

import argparse
import json
import signal
import sys
from pathlib import Path

# OpenVINO reports usage by default; switch that off before it loads.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino as ov
import openvino.opset13 as ops

WIDTH = 256


def tiny_model() -> ov.Model:
    """Four dense layers with seeded weights, so that every pod builds the same model."""
    random = np.random.default_rng(0)
    layer = features = ops.parameter([1, WIDTH], np.float32, name="features")
    for _ in range(4):
        weights = random.standard_normal((WIDTH, WIDTH), np.float32) / 16
        layer = ops.tanh(ops.matmul(layer, ops.constant(weights), False, False))
    return ov.Model([layer], [features], "tiny")


def main() -> None:
    parser = argparse.ArgumentParser(description="Start a tiny model from a compile cache.")
    parser.add_argument("cache", type=Path, help="OpenVINO's CACHE_DIR")
    parser.add_argument("--warm-up-only", action="store_true", help="fill the cache, and exit")
    args = parser.parse_args()
    # PID 1 has no default action for SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    model = ov.Core().compile_model(tiny_model(), "CPU", {"CACHE_DIR": str(args.cache)})
    output = model(np.ones((1, WIDTH), np.float32))[0]
    compiled = not model.get_property("LOADED_FROM_CACHE")
    print(json.dumps({"compiled": compiled, "output": output[0, :4].tolist()}), flush=True)
    if not args.warm_up_only:
        signal.pause()


if __name__ == "__main__":
    main()

"""Runs serialised requests as an NDIF actor does, in a process that can import neither vlmscope nor jaxtyping."""

import pickle
import sys
import traceback

sys.modules["vlmscope"] = sys.modules["jaxtyping"] = sys.modules["test_client"] = None

import transformers  # noqa: E402
from nnsight import NNsight  # noqa: E402
from nnsight.schema.request import RequestModel  # noqa: E402
from nnsight.tracing.tracer import _saves, dec, inc  # noqa: E402

model = NNsight(transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1]).requires_grad_(False))
held = {"Interleaver": model.interleaver} | {f"Module:{envoy.path}": envoy._module for envoy in model.modules()}
while sys.stdin.buffer.peek(1):
    payload = pickle.load(sys.stdin.buffer)
    inc()
    try:
        tracer = RequestModel.deserialize(payload, held, compress=True)
        tracer.execute(tracer.info.code)
        reply = {name: value for name, value in tracer.info.frame.f_locals.items() if id(value) in _saves()}
    except Exception:
        reply = traceback.format_exc()
    dec()
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.flush()

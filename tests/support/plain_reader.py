"""Run saved checkpoints and adapters as a stranger would, with no vlmscope: `python plain_reader.py FOLDER`."""

import sys
from pathlib import Path

import peft
import torch
import transformers

torch.set_num_threads(1)
for job in sorted(Path(sys.argv[1]).glob("*.job")):
    class_name, inputs = torch.load(job)
    folder = job.with_suffix("")
    is_adapter = (folder / "adapter_config.json").exists()
    model = getattr(transformers, class_name).from_pretrained(job.with_suffix(".base") if is_adapter else folder)
    if is_adapter:
        model = peft.PeftModel.from_pretrained(model, folder)
    with torch.no_grad():
        output = model.eval()(**inputs)
    torch.save(output.logits[0, -1] if "input_ids" in inputs else output.last_hidden_state[0], job.with_suffix(".out"))
assert "vlmscope" not in sys.modules

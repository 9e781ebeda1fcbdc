"""NDIF's sandboxed actor, on a CPU. As in production, a trusted key's jobs run outside the sandbox."""

import ray
import torch
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel


@ray.remote(num_cpus=0, max_restarts=-1)
class Actor(SandboxModelDeployment):
    def load_from_disk(self):
        torch.cuda.synchronize = lambda *_: None
        self.gpu_mem_bytes_by_id = {}
        model = HuggingFaceModel.from_model_key(self.model_key, dispatch=True, device="cpu", dtype=self.dtype_name)
        model._module.requires_grad_(False)
        return model

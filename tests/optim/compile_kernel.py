"""Compile the AdamW kernel for Hopper, outside the interpreter, and print each variant's resources as JSON."""

import json
import re

import torch

from rpo_kernels.backends.gpu.configs import ARCHITECTURES
from rpo_kernels.optim import CompensatedAdamW

from ..backends.offline import CompilingBackend, resources

if __name__ == "__main__":
    backend = CompilingBackend(ARCHITECTURES["sm_90"])
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for sizes in ([1], [16, 5000, 33]):
            parameters = [torch.nn.Parameter(torch.zeros(size, dtype=dtype)) for size in sizes]
            optimizer = CompensatedAdamW(parameters, backend=backend)
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.step()
    variants = [
        vars(resources(kernel)) | {"vector_load_count": len(re.findall(r"ld\.global\.v4", kernel.asm["ptx"]))}
        for kernel in backend.compiled.values()
    ]
    print(json.dumps(variants))

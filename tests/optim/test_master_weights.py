"""`MasterWeightOptimizer` gives any optimizer its float32 result on 16-bit parameters."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from rpo_kernels.optim import MasterWeightOptimizer

from .test_adamw import create_parameters, run_steps

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02),
    "momentum": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "adagrad": partial(torch.optim.Adagrad, lr=1e-4),
    "adafactor": partial(torch.optim.Adafactor, lr=1e-3),
    "amsgrad": partial(torch.optim.AdamW, lr=1e-4, amsgrad=True, fused=True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resumed_run_equals_float32_rounded_once(name, dtype, device):
    parameters = [*create_parameters([(20, 30)], dtype, device), *create_parameters([(9,)], torch.float32, device)]
    expected = [nn.Parameter(parameter.detach().float().clone()) for parameter in parameters]
    run_steps(OPTIMIZERS[name](expected), expected, range(10))
    optimizer = MasterWeightOptimizer(OPTIMIZERS[name](parameters))
    run_steps(optimizer, parameters, range(5))
    resumed = MasterWeightOptimizer(OPTIMIZERS[name](parameters))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(resumed, parameters, range(5, 10))
    assert resumed.param_groups[0]["params"][0] is parameters[0]
    assert all(torch.equal(actual, exact.to(actual)) for actual, exact in zip(parameters, expected, strict=True))


def test_mode_switch_acts_on_the_master_weights():
    class ShiftingSGD(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["params"][0].data.add_(2**-10)

    parameter = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = MasterWeightOptimizer(ShiftingSGD([parameter]))
    for _ in range(8):
        optimizer.eval()
    assert parameter.item() == 1 + 2**-7 and not hasattr(optimizer, "train")

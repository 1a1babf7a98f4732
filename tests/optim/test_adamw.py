"""`CompensatedAdamW` follows float32 AdamW: in plain torch, in Triton's interpreter, and on a GPU if there is one."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from rpo_kernels.optim import CompensatedAdamW, adamw_compiled
from rpo_kernels.optim.adamw import RESIDUAL
from rpo_kernels.optim.adamw_math import compute_master_weight
from rpo_kernels.torch_compat import count_compilations

from ..runners import RUNNERS

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[name for name in ("torch", "torch-cuda", "triton") if name in RUNNERS])
def runner(request):
    return RUNNERS[request.param]


def create_parameters(shapes, dtype, device, scale=0.2):
    torch.manual_seed(0)
    return [nn.Parameter((scale * torch.randn(shape)).to(device, dtype)) for shape in shapes]


def get_master_weight(optimizer, parameter):
    residual = optimizer.state[parameter].get(RESIDUAL)
    return parameter.detach() if residual is None else compute_master_weight(parameter.detach(), residual)


def run_steps(optimizer, parameters, steps, get_scale=lambda step: 1e-3):
    """Step on gradients that depend only on the step and that every dtype represents exactly."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in parameters:
            gradient = (get_scale(step) * (0.5 + torch.randn(parameter.shape, generator=generator))).bfloat16()
            parameter.grad = gradient.half().to(parameter)
        optimizer.step()


def assert_follows_float32(runner, parameters, step_count, tolerance, get_scale=lambda step: 1e-3, **settings):
    initial_values = [parameter.detach().float().clone() for parameter in parameters]
    expected = [nn.Parameter(value.clone()) for value in initial_values]
    optimizers = (
        CompensatedAdamW(parameters, backend=runner.backend, **settings),
        torch.optim.AdamW(expected, **settings),
    )
    for optimizer, trained in zip(optimizers, (parameters, expected), strict=True):
        run_steps(optimizer, trained, range(step_count), get_scale)
    for parameter, exact, initial in zip(parameters, expected, initial_values, strict=True):
        master = get_master_weight(optimizers[0], parameter)
        assert (master - exact).norm() <= tolerance * (exact - initial).norm()
        assert torch.equal(parameter, master.to(parameter.dtype))
    return [optimizer.state for optimizer in optimizers], expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("lr", "weight_decay"), [(1e-6, 0.0), (1e-2, 0.5)])
def test_update_follows_float32(runner, dtype, lr, weight_decay):
    parameters = create_parameters([(70, 64), (300,), (0,), (2048,)], dtype, runner.device)
    assert_follows_float32(runner, parameters, 6, 0.015, lr=lr, weight_decay=weight_decay)


def test_unaligned_transposed_and_zero_parameters(runner):
    buffer, matrix, zeros = create_parameters([(5000,), (40, 30), (100,)], torch.bfloat16, runner.device)
    before = buffer.detach().clone()
    parameters = [nn.Parameter(value) for value in (buffer.data[3:4500], matrix.data.T, zeros.data.zero_())]
    assert_follows_float32(runner, parameters, 4, 0.015, lr=1e-3)
    assert torch.equal(buffer[:3], before[:3]) and torch.equal(buffer[4500:], before[4500:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_second_moment_decays_after_gradients_shrink(runner, dtype):
    if runner.is_interpreted:
        pytest.skip("too slow; test_kernel_matches_plain_torch covers the interpreter")
    parameters = create_parameters([(2048,)], dtype, runner.device)
    (state, exact_state), expected = assert_follows_float32(
        runner, parameters, 1500, 0.02, lambda step: 1e-4 if step < 300 else 1e-5, lr=1e-6
    )
    ratio = state[parameters[0]]["exp_avg_sq"].float() / exact_state[expected[0]]["exp_avg_sq"]
    assert abs(ratio.mean() - 1) < 0.005 and ratio.std() < 0.04


@pytest.mark.skipif("triton" not in RUNNERS, reason="needs Triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernel_matches_plain_torch(dtype):
    states = []
    for runner in (RUNNERS["torch"], RUNNERS["triton"]):
        parameters = create_parameters([(77,), (66_000,)], dtype, runner.device)
        optimizer = CompensatedAdamW(parameters, lr=1e-5, backend=runner.backend)
        run_steps(optimizer, parameters, range(2))
        states.append(optimizer.state[parameters[1]] | {"master": get_master_weight(optimizer, parameters[1])})
    expected, actual = states
    torch.testing.assert_close(actual["master"].cpu(), expected["master"], rtol=4e-7, atol=1e-7)
    for name in ("exp_avg", "exp_avg_sq"):
        assert (actual[name].cpu() != expected[name]).float().mean() < 0.002


def test_state_takes_six_bytes_and_operands_keep_their_addresses(runner):
    (parameter,) = parameters = create_parameters([(100,)], torch.bfloat16, runner.device)
    parameter.grad = gradient = torch.ones_like(parameter)
    optimizer = CompensatedAdamW(parameters, backend=runner.backend)
    address, version = parameter.data_ptr(), parameter._version
    optimizer.step()
    assert sum(value.nbytes for value in optimizer.state[parameter].values() if torch.is_tensor(value)) == 600
    assert parameter.grad is gradient and bool((gradient == 1).all())
    assert parameter.data_ptr() == address and parameter._version > version


def test_parameter_without_gradient_keeps_its_own_step_count(runner):
    results = []
    for optimizer_class, settings in ((CompensatedAdamW, {"backend": runner.backend}), (torch.optim.AdamW, {})):
        parameters = create_parameters([(50,), (60,)], torch.float32, runner.device)
        optimizer = optimizer_class(parameters, **settings)
        run_steps(optimizer, parameters[:1], range(2))
        run_steps(optimizer, parameters, range(2))
        results.append(parameters)
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)


def test_external_write_to_a_weight_takes_effect(runner):
    (parameter,) = parameters = create_parameters([(100,)], torch.bfloat16, runner.device)
    optimizer = CompensatedAdamW(parameters, lr=1e-4, backend=runner.backend)
    run_steps(optimizer, parameters, range(2))
    parameter.data.zero_()
    optimizer.param_groups[0]["lr"] = 0
    run_steps(optimizer, parameters, range(1))
    assert parameter.abs().max() < 1e-30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
def test_resumed_run_is_bitwise_equal(runner, dtype):
    parameters = create_parameters([(200,)], dtype, runner.device)
    optimizer = CompensatedAdamW(parameters, lr=1e-4, backend=runner.backend)
    run_steps(optimizer, parameters, range(2))
    restored = [nn.Parameter(parameters[0].detach().clone())]
    resumed = CompensatedAdamW(restored, backend=runner.backend)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(optimizer, parameters, range(2, 4))
    run_steps(resumed, restored, range(2, 4))
    assert torch.equal(get_master_weight(resumed, restored[0]), get_master_weight(optimizer, parameters[0]))


def test_loads_the_state_of_torch_adamw(runner):
    (parameter,) = parameters = create_parameters([(200,)], torch.bfloat16, runner.device)
    stock = torch.optim.AdamW(parameters, fused=True)
    run_steps(stock, parameters, range(3))
    optimizer = CompensatedAdamW(parameters, backend=runner.backend)
    optimizer.load_state_dict(stock.state_dict())
    assert torch.equal(optimizer.state[parameter]["exp_avg_sq"], stock.state[parameter]["exp_avg_sq"])
    assert not optimizer.state[parameter][RESIDUAL].any()
    run_steps(optimizer, parameters, range(1))
    assert optimizer.state_dict()["state"][0]["step"] == 4


@requires_gpu
def test_step_launches_once_and_does_not_synchronize(monkeypatch):
    parameters = create_parameters([(64, 100)] * 50, torch.bfloat16, "cuda")
    optimizer = CompensatedAdamW(parameters)
    run_steps(optimizer, parameters, range(1))
    backend_class, launches = type(RUNNERS["triton"].backend), []
    launch = backend_class.launch
    monkeypatch.setattr(backend_class, "launch", lambda *args, **kwargs: launches.append(launch(*args, **kwargs)))
    for parameter in parameters:
        parameter.grad = parameter.grad.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launches) == 1


@requires_gpu
def test_parameter_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 26 * 2**30:
        pytest.skip("needs 26 GiB")
    parameter = nn.Parameter(torch.zeros(2**31 + 5000, dtype=torch.bfloat16, device="cuda"))
    parameter.grad = torch.ones_like(parameter)
    CompensatedAdamW([parameter], lr=0.5).step()
    assert parameter[-6000:].eq(-0.5).all() and parameter[:6000].eq(-0.5).all()


@pytest.mark.skipif("triton" not in RUNNERS or torch.cuda.is_available(), reason="compiles Triton without a GPU")
def test_kernel_compiles_once_for_each_dtype_with_vector_loads(pytestconfig):
    command, environment = [sys.executable, "-m", "tests.optim.compile_kernel"], os.environ | {"TRITON_INTERPRET": "0"}
    variants = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    assert len(variants) == len(DTYPES)
    assert all(variant["spilled_bytes"] == 0 and variant["vector_load_count"] >= 10 for variant in variants)


@pytest.mark.parametrize("dtype", DTYPES[: 2 if torch.cuda.is_available() else 1])
def test_compiled_step_follows_float32_in_one_compilation(dtype, monkeypatch):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    compiled, compilation_count = adamw_compiled.create_compiled_adamw(device, dtype), count_compilations()
    assert compiled is not None
    monkeypatch.setattr(CompensatedAdamW, "_get_launcher", lambda *_: compiled)
    parameters = create_parameters([(70, 64), (300,), (0,), (70000,)], dtype, device)
    assert_follows_float32(RUNNERS["torch"], parameters, 6, 0.015, lr=1e-6, weight_decay=0.1)
    assert count_compilations() == compilation_count


def test_a_compiled_step_that_loses_the_residual_is_not_used(monkeypatch, caplog):
    def compile_without_residual(function, **_):
        return lambda values, *tensors: function(values, *tensors[:4], tensors[4].clone())

    monkeypatch.setattr(torch, "compile", compile_without_residual)
    assert adamw_compiled.create_compiled_adamw.__wrapped__(torch.device("cpu"), torch.bfloat16) is None
    assert "AdamW runs unfused" in caplog.text

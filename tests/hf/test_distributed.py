"""A custom loop on two real processes over gloo gives the gradients of one process with full logits."""

import contextlib
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from rpo_kernels import rpo_loss
from rpo_kernels.hf import compile_model, forward_logprobs, last_route, model_logprobs
from tests.hf.compare import SMALL_CHUNKS, batch_on, flat, routed, with_transform
from tests.reference import relative_error
from tests.small_models import VOCAB_SIZE, enable_checkpointing, own_logprobs, small_hybrid, small_model

pytestmark = pytest.mark.xdist_group("hf ranks")  # or each worker would start them

RANKS = 2
COMPILERS = []


def different_tokens(rank):
    return batch_on(lengths=[(30, 18, 7), (3, 9, 12)] if rank else [(4, 3, 30), (6, 2, 2)], seed=rank)


def same_tokens(_):
    return different_tokens(1)


def none_against_5000(rank):
    return batch_on(lengths=[(3, 110, 140) if rank else (3, 0, 0)] * 20)


def one_rank_padded(rank):
    batch = different_tokens(rank)
    batch["attention_mask"][0, 1] = rank
    return batch


def with_lora(model, *targets, **settings):
    config = peft.LoraConfig(target_modules=["v_proj", *targets], init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def checkpointed(model):
    enable_checkpointing(model)
    return model


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, units=lambda model: [], **options):
    layers = [module for module in model.modules() if type(module).__name__.endswith(("DecoderLayer", "Block"))]
    for unit in [*layers, *units(model), model]:
        fully_shard(unit, mesh=init_device_mesh("cpu", (RANKS,)), **options)
    return model


def compiled(wrap):
    def wrap_and_compile(model):
        wrapped = wrap(model)
        COMPILERS.append(compile_model(wrapped, backend="eager"))
        return wrapped

    return wrap_and_compile


def head_unit(model):
    return [model.lm_head]


def linears_in_head(model):
    return [module for module in model.lm_head.modules() if isinstance(module, torch.nn.Linear)]


def split_head(model, style):
    return parallelize_module(model, init_device_mesh("cpu", (RANKS,)), {"lm_head": style})


def transformers_tp(model):
    directory = Path(os.environ["RESULTS"]) / "model"
    model.save_pretrained(directory)
    dist.barrier()
    is_new = hasattr(DistributedConfig, "tp_size")
    split = {"distributed_config": DistributedConfig(tp_size=RANKS)} if is_new else {"tp_plan": "auto"}
    return AutoModelForCausalLM.from_pretrained(directory, **split).train()


@dataclass
class Scenario:
    build: Callable
    wrap: Callable
    head: str = "fused"
    batch: Callable = different_tokens
    packed: tuple[bool, bool] = (True, True)
    options: tuple = tuple(SMALL_CHUNKS.items())


llama = partial(small_model, "llama", num_hidden_layers=2)
uneven = {"batch": none_against_5000, "options": (("workspace_bytes", 2**23),)}
padded = {"packed": (False, False)}
SCENARIOS = {
    "ddp": Scenario(llama, ddp),
    "ddp, finding unused parameters": Scenario(llama, partial(ddp, find_unused_parameters=True)),
    "ddp, checkpointed LoRA on the head": Scenario(lambda: with_lora(checkpointed(llama()), "lm_head"), ddp, "chunked"),
    "ddp, replayed": Scenario(partial(routed, "replayed"), ddp, "replayed"),
    "ddp, 0 and 5,000 tokens": Scenario(llama, ddp, **uneven),
    "ddp, compiled layers": Scenario(lambda: with_lora(llama()), compiled(ddp)),
    "fsdp, compiled and checkpointed layers": Scenario(lambda: checkpointed(llama()), compiled(fsdp)),
    "fsdp, head in the root": Scenario(llama, fsdp),
    "fsdp, root resharded": Scenario(llama, partial(fsdp, reshard_after_forward=True)),
    "fsdp, tied head": Scenario(partial(llama, tie_word_embeddings=True), fsdp),
    "fsdp, head as a unit": Scenario(lambda: checkpointed(llama()), partial(fsdp, units=head_unit)),
    "fsdp, head and norm as a unit": Scenario(llama, partial(fsdp, units=lambda m: [[m.model.norm, m.lm_head]])),
    "fsdp, LoRA": Scenario(lambda: with_lora(llama()), partial(fsdp, units=head_unit)),
    "fsdp, modules_to_save": Scenario(
        lambda: with_lora(llama(), modules_to_save=["lm_head"]), partial(fsdp, units=head_unit)
    ),
    "fsdp, 0 and 5,000 tokens": Scenario(llama, partial(fsdp, units=head_unit), **uneven),
    "fsdp, 0 and 5,000 tokens, chunked": Scenario(
        lambda: with_lora(llama(), "lm_head"), partial(fsdp, units=linears_in_head), "chunked", **uneven
    ),
    "fsdp, 0 and 5,000 tokens, replayed": Scenario(
        partial(routed, "replayed"), partial(fsdp, units=head_unit, reshard_after_forward=True), "replayed", **uneven
    ),
    "fsdp, one rank's batch is not packable": Scenario(llama, fsdp, batch=one_rank_padded, packed=(False, True)),
    "fsdp, the packing check fails inside a layer": Scenario(partial(small_model, "bloom"), fsdp, **padded),
    "fsdp, a checkpointed hybrid": Scenario(lambda: checkpointed(small_hybrid("qwen3_5_text")), fsdp),
    "fsdp, an unpacked mixer": Scenario(partial(small_hybrid, "mamba"), fsdp),
    "tp, gathered logits": Scenario(
        partial(small_model, "phi", vocab_size=VOCAB_SIZE + 1),
        partial(split_head, style=ColwiseParallel(output_layouts=Replicate())),
        batch=same_tokens,
    ),
    "tp, local logits, padded vocabulary": Scenario(
        partial(with_transform, lambda _, logits: logits[..., :VOCAB_SIZE], vocab_size=VOCAB_SIZE + 9),
        partial(split_head, style=ColwiseParallel()),
        batch=same_tokens,
    ),
    "tp, DTensor logits": Scenario(
        llama, partial(split_head, style=ColwiseParallel(use_local_output=False)), batch=same_tokens
    ),
    "tp, split along the hidden size": Scenario(
        llama, partial(split_head, style=RowwiseParallel(input_layouts=Replicate())), "replayed", same_tokens
    ),
    "tp, transformers' plan": Scenario(llama, transformers_tp, batch=same_tokens),
}


def loss_of(logprobs, batch):
    counts = (batch["labels"] != -100).sum(1)
    return rpo_loss(logprobs.sum(1), -5.5 * counts, counts, beta=0.01, eta=1.0).loss


def gradients_then_step(model):
    """Stepping makes the next pass show a weight that was gathered once and kept."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            whole = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            gradients[name.removeprefix("module.")] = whole.clone()
            parameter.data -= 0.1 * parameter.grad
    model.zero_grad()
    return gradients


def run_scenario(scenario, rank):
    single, model = scenario.build(), scenario.wrap(scenario.build())
    batches = [scenario.batch(other) for other in range(RANKS)]
    for _ in range(2):
        expected = [own_logprobs(single, **batch) for batch in batches]
        (sum(map(loss_of, expected, batches)) / RANKS).backward()
        gathered = []

        def full_tensor(tensor, gather=DTensor.full_tensor, gathered=gathered):
            gathered.append(tensor.ndim)
            return gather(tensor)

        with mock.patch.object(DTensor, "full_tensor", full_tensor):
            with torch.no_grad():
                without_gradient = model_logprobs(model, **batches[rank], **dict(scenario.options)).logprobs
            logprobs = model_logprobs(model, **batches[rank], **dict(scenario.options)).logprobs
            loss_of(logprobs, batches[rank]).backward()
        assert set(gathered) <= {3}  # hidden states and probe logits, never a weight
        assert last_route(model)[:2] == (scenario.head, scenario.packed[rank]), last_route(model)
        assert max(relative_error(values, expected[rank]) for values in (logprobs, without_gradient)) < 1e-5
        gradients, expected_gradients = gradients_then_step(model), gradients_then_step(single)
        assert gradients.keys() == expected_gradients.keys()
        assert relative_error(flat(gradients), flat(expected_gradients)) < 1e-5
    assert all(compiler.description == "compiled layers" for compiler in COMPILERS)


def run_mixed_precision(rank):
    """FSDP's `output_dtype` must round neither the results nor the learned transform."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    build, batch = partial(small_model, "granite", logits_scaling=0.3), different_tokens(rank)
    model, single = fsdp(build(), head_unit, mp_policy=policy), build()
    for parameter in single.parameters():
        parameter.data = parameter.data.bfloat16()
    logprobs = model_logprobs(model, **batch).logprobs
    loss_of(logprobs, batch).backward()
    assert last_route(model)[:3] == ("fused", True, None)
    assert logprobs.dtype == torch.float32
    assert relative_error(logprobs, model_logprobs(single, **batch).logprobs) < 1e-6


def run_disagreement(rank):
    """A check that fails on one rank alone sends both to the padded path."""
    model = fsdp(llama())
    with mock.patch("rpo_kernels.hf.packing_check.get_tolerance", return_value=0) if rank else contextlib.nullcontext():
        model_logprobs(model, **different_tokens(rank))
    assert ("does not reproduce" if rank else "another rank") in last_route(model).reason


def run_rounding_unseen_in_the_weights(rank):
    """FSDP's mixed precision rounds a deep model's layers, with no autocast and float32 weights outside them."""
    model = small_model("llama", num_hidden_layers=8)
    for layer in model.model.layers:
        fully_shard(layer, mesh=init_device_mesh("cpu", (RANKS,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    model_logprobs(model, **different_tokens(rank))
    assert last_route(model).packed, last_route(model).reason


def run_hook_on_one_rank(rank):
    """Such as an experiment tracker's. That rank runs padded, and no rank starts a check by itself."""
    model = fsdp(llama())
    model_logprobs(model, **different_tokens(rank))
    with model.model.norm.register_forward_hook(lambda *_: None) if rank else contextlib.nullcontext():
        model_logprobs(model, **different_tokens(rank)).logprobs.sum().backward()
    assert last_route(model).packed is not bool(rank)
    model_logprobs(model, **different_tokens(rank)).logprobs.sum().backward()
    assert last_route(model).packed


def run_ungathered_shard(rank):
    """A head that FSDP was not given the chance to gather fails as it does in the model's own forward."""
    model = llama()
    model_logprobs(model, **different_tokens(rank))
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), ignored_params=set(model.model.parameters()))
    with pytest.raises(RuntimeError, match="DTensor"):
        forward_logprobs(model, model.forward, **different_tokens(rank))


def run_alone(rank):
    """An unsharded model waits for no other rank, so one rank can evaluate by itself."""
    if rank == 0:
        model = routed("chunked")
        model_logprobs(model, **different_tokens(rank))
        assert last_route(model)[:3] == ("chunked", True, None)
    dist.barrier()


CHECKS = {name: partial(run_scenario, scenario) for name, scenario in SCENARIOS.items()} | {
    "fsdp, mixed precision": run_mixed_precision,
    "an FSDP shard is never taken for a tensor-parallel one": run_ungathered_shard,
    "fsdp, mixed precision in the layers alone": run_rounding_unseen_in_the_weights,
    "fsdp, a hook on one rank": run_hook_on_one_rank,
    "ranks decide alike": run_disagreement,
    "one rank alone": run_alone,
}


def run_rank(rank, directory):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", RESULTS=str(directory))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    rendezvous = (directory / "rendezvous").as_uri()
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=120), RANKS, rank)
    for name, check in CHECKS.items():
        try:
            check(rank)
        except Exception:
            (directory / f"{name}.{rank}").write_text(traceback.format_exc())
            raise  # the ranks may be out of step now
        (directory / f"{name}.{rank}").write_text("passed")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Starting the ranks costs more than the checks, so one launch runs them all."""
    directory = tmp_path_factory.mktemp("ranks")
    with contextlib.suppress(torch.multiprocessing.ProcessRaisedException):
        torch.multiprocessing.spawn(run_rank, args=(directory,), nprocs=RANKS)
    return {file.name: file.read_text() for file in directory.glob("*.[01]")}


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(reports, name):
    results = [reports.get(f"{name}.{rank}", "not finished") for rank in range(RANKS)]
    assert results == ["passed"] * RANKS, "\n".join(results)

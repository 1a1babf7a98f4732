"""A custom loop on DeepSpeed's ZeRO-3, which frees the head's weight between the forward and the backward pass."""

import os
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from rpo_kernels.hf import last_route, model_logprobs
from tests.hf.compare import SMALL_CHUNKS, batch_on, flat, routed
from tests.hf.test_distributed import RANKS, checkpointed, llama, loss_of, with_lora
from tests.reference import relative_error
from tests.small_models import own_logprobs, small_model

MODELS = [
    ("fused", lambda: checkpointed(llama())),
    ("fused", partial(llama, tie_word_embeddings=True)),
    ("fused", lambda: with_lora(llama(), modules_to_save=["lm_head"])),
    ("fused", partial(small_model, "llama4_text")),  # its start-up check raises inside a layer, and then unpacks that
    ("chunked", lambda: with_lora(llama(), "lm_head")),
    ("replayed", partial(routed, "replayed")),
]
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    # Small weights would otherwise stay whole on every rank.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def run_rank(rank, rendezvous):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    import deepspeed

    dist.init_process_group("gloo", rendezvous, timedelta(seconds=120), RANKS, rank)
    batches = [batch_on(lengths=[(3, 0, 0)]), batch_on(lengths=[(5, 40, 30)])]
    for route, build in MODELS:
        single, model = build(), build()
        start = flat(trainable(single)).detach()
        optimizer, sharded_optimizer = (torch.optim.SGD(trainable(part).values(), 0.1) for part in (single, model))
        engine = deepspeed.initialize(model=model, optimizer=sharded_optimizer, config=CONFIG)[0]
        for step in range(3):
            batch = batches[(rank + step) % RANKS]
            engine.backward(loss_of(model_logprobs(engine, **batch, **SMALL_CHUNKS).logprobs, batch))
            engine.step()
            (sum(loss_of(own_logprobs(single, **part), part) for part in batches) / RANKS).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert last_route(engine).head == route
        assert last_route(engine).packed, last_route(engine).reason
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert relative_error(flat(trainable(model)) - start, flat(trainable(single)) - start) < 1e-5, route
    dist.destroy_process_group()


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_each_route_gives_one_processs_update(tmp_path):
    torch.multiprocessing.spawn(run_rank, args=((tmp_path / "rendezvous").as_uri(),), nprocs=RANKS)

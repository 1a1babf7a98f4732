"""Sees the passes that a run makes, and makes some of them run out of memory."""

from contextlib import contextmanager
from functools import wraps
from typing import NamedTuple
from unittest.mock import patch

import torch

from rpo_kernels.hf import last_route
from rpo_kernels.hf.structure import decoder_layers
from rpo_kernels.hf.wrappers import unwrap_model
from rpo_kernels.loss_types import LOSS_TYPES
from rpo_kernels.trl import RPOTrainer
from tests.trl.support import assert_same_run, make_model, train

COUPLED_LOSS_TYPES = [name for name, loss_type in LOSS_TYPES.items() if not loss_type.is_separable]
SUMMED_LOSS_TYPES = [name for name in LOSS_TYPES if name not in COUPLED_LOSS_TYPES]
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


class Seen(NamedTuple):
    step: int
    pairs: int
    positions: int
    recomputed: int


@contextmanager
def watching_passes(fails=lambda seen: False):
    """A pass that `fails` runs out of memory at the end of its backward pass, when its gradients have been added."""
    passes, compute_loss = [], RPOTrainer._compute_loss

    def run_out():
        raise torch.OutOfMemoryError("out of memory")

    @wraps(compute_loss)
    def watched(trainer, model, inputs, return_outputs):
        recomputed = sum(layer.gradient_checkpointing for layer in decoder_layers(unwrap_model(model)).values())
        loss = compute_loss(trainer, model, inputs, return_outputs)
        if model.training:
            pairs = len(inputs["input_ids"]) // 2
            passes.append(Seen(trainer.state.global_step, pairs, last_route(model).positions, recomputed))
            if fails(passes[-1]):
                loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(run_out))
        return loss

    with patch.object(RPOTrainer, "_compute_loss", watched):
        yield passes


def train_like_plain(output_dir, model=make_model, *, fails=lambda seen: False, options=dict, **settings):
    """The passes of a run whose weights and log are those of a run without the fast step."""
    with watching_passes(fails) as passes:
        fast = train(output_dir, model(), trainer_options=options(), **settings)
    assert_same_run(fast, train(output_dir, model(), trainer_options=options(), **settings | {"fast_step": False}))
    return passes


def pairs_in(passes, step=0):
    return [seen.pairs for seen in passes if seen.step == step]

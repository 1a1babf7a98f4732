"""Regrouped updates equal plain ones, and batches that cannot be regrouped stay as they are."""

import heapq
import random
from unittest.mock import MagicMock, patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainerCallback

from rpo_kernels.trl import RPOTrainer
from rpo_kernels.trl.data.collator import PairCollator
from rpo_kernels.trl.fast_step import distributed, partition
from rpo_kernels.trl.fast_step.partition import partition_within
from tests.trl.fast_step.support import (
    ACCUMULATED,
    COUPLED_LOSS_TYPES,
    SUMMED_LOSS_TYPES,
    pairs_in,
    train_like_plain,
    watching_passes,
)
from tests.trl.support import disturb, logged, make_model, make_pairs, train, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing:FutureWarning")


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.integers(1, 200))
def test_every_piece_is_in_one_pass_within_the_limit(sizes, limit):
    groups = partition_within(sizes, limit)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    assert all(len(group) == 1 or 0 < sum(sizes[index] for index in group) <= limit for group in groups)


@pytest.mark.parametrize("loss_type", [*SUMMED_LOSS_TYPES, *sorted(COUPLED_LOSS_TYPES)])
def test_every_loss_type(tmp_path, loss_type):
    settings = {"loss_type": [loss_type], "label_smoothing": 0.1, "learning_rate": 0.002, "tokens_per_pass": 60}
    passes = train_like_plain(tmp_path, **settings, **ACCUMULATED)
    assert len(pairs_in(passes)) == (4 if loss_type in COUPLED_LOSS_TYPES else 3)


@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (1, 8), (3, 3)])
def test_passes_do_not_depend_on_the_batch_size(tmp_path, size, accumulation):
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    passes = train_like_plain(tmp_path, tokens_per_pass=80, sft_reduction="token_mean", eta=0.5, **settings)
    assert pairs_in(passes) == [4, 4]
    assert all(60 < seen.positions <= 80 for seen in passes)


@pytest.mark.parametrize(
    "settings",
    [
        {"ld_alpha": 0.5, "use_weighting": True, "sft_reduction": "mean"},
        {"precompute_ref_log_probs": True, "ref_model": make_model(seed=1)},
        {"max_length": 9, "truncation_mode": "keep_end"},
        {"pad_to_multiple_of": 16, "logging_nan_inf_filter": True, "include_num_input_tokens_seen": "all"},
        {"pairs": make_pairs(7).to_iterable_dataset(), "max_steps": 1},
        {"model": lambda: disturb(with_adapter(make_model(), modules_to_save=["norm"]))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings(tmp_path, settings):
    assert len(pairs_in(train_like_plain(tmp_path, **ACCUMULATED | settings))) == 1


class Halved(RPOTrainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) / inputs["input_ids"].shape[1]


class Decayed(RPOTrainer):
    def training_step(self, model, *args):
        model.lm_head.weight.square().mean().backward()
        return super().training_step(model, *args)


def with_positions(examples):
    batch = PairCollator(pad_token_id=0)(examples)
    return batch | {"position_ids": torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])}


def centre_over_the_batch(model):
    model.model.norm.register_forward_hook(lambda module, args, output: output - output.mean(dim=0))
    return model


def hooked_wrapper():
    model = with_adapter(make_model())
    model.register_forward_pre_hook(lambda module, args: None)
    return model


def long_rope(length):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": length}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0} | factors
    return make_model(rope_parameters=rope, max_position_embeddings=2 * length)


KEPT = {
    "compute_loss of its own": {"kind": Halved},
    "training_step of its own": {"kind": Decayed},
    "a batch has position_ids": {"options": lambda: {"data_collator": with_positions}},
    "NEFTune": {"neftune_noise_alpha": 5.0},
    "dropout": {"model": lambda: make_model(attention_dropout=0.2), "disable_dropout": False},
    "router loss": {"model": lambda: make_model("mixtral", num_local_experts=2), "router_aux_loss_coef": 0.1},
    "runs padded": {"share_prompts": False},
    "not known to treat each token by itself": {"model": lambda: centre_over_the_batch(make_model())},
    "a hook or a wrapper around the model": {"model": hooked_wrapper},
    "RoPE": {"model": lambda: long_rope(16)},
}


@pytest.mark.parametrize("reason", KEPT)
def test_batches_that_stay_as_they_are(tmp_path, caplog, reason):
    passes = train_like_plain(tmp_path, **ACCUMULATED, **KEPT[reason])
    assert [(seen.pairs, seen.recomputed) for seen in passes] == [(2, 0)] * 8
    (line,) = [message for message in caplog.messages if message.startswith("Fast step")]
    assert "batches as they are" in line and reason in line


def test_long_rope_is_regrouped_below_its_threshold(tmp_path):
    assert pairs_in(train_like_plain(tmp_path, lambda: long_rope(64), **ACCUMULATED)) == [8]


@pytest.mark.parametrize("model", [make_model, lambda: with_adapter(make_model())], ids=["full", "lora"])
def test_an_equal_reference_gives_exactly_0(tmp_path, model):
    trainer = train(tmp_path, model(), learning_rate=0.0, max_steps=3, tokens_per_pass=40, **ACCUMULATED)
    assert logged(trainer, "rewards/chosen") == logged(trainer, "rewards/rejected") == [0, 0, 0]


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.seen.append((name, state.global_step, state.epoch))


def test_callbacks_and_the_order_of_the_data(tmp_path):
    runs = []

    def options():
        runs.append(events := Events())

        def collate(examples):
            events.seen.append([example["chosen_ids"] for example in examples])
            return PairCollator(pad_token_id=0)(examples)

        return {"callbacks": [events], "data_collator": collate}

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 5}
    passes = train_like_plain(tmp_path, options=options, **settings)
    assert [seen.pairs for seen in passes] == [3, 3, 2, 3, 3]
    assert runs[0].seen == runs[1].seen and ("on_substep_end", 0, 0) in runs[0].seen


def test_false_turns_it_all_off(tmp_path, caplog):
    with watching_passes() as passes:
        train(tmp_path, make_model(), fast_step=False, **ACCUMULATED)
    assert [(seen.pairs, seen.recomputed) for seen in passes] == [(2, 2)] * 8
    assert "Fast step" not in caplog.text


def test_planning_takes_a_few_heap_operations_for_each_pair():
    sizes = random.Random(0).choices(range(700, 1501), k=2050)
    with patch.object(partition, "heapq", wraps=heapq) as heap:
        groups = partition_within(sizes, 2048)
    assert len(sizes) / 2 < len(groups) and len(heap.mock_calls) <= 2 * len(sizes)


def test_a_model_that_is_sharded_at_load_time_defers_its_reduction(monkeypatch):
    monkeypatch.setattr(distributed, "is_fsdp_managed_module", lambda _: True)
    trainer = MagicMock(is_deepspeed_enabled=False, is_distributed_loading_by_transformers=True)
    trainer.accelerator.gradient_state.plugin_kwargs = {}
    with distributed.accumulate_gradients(trainer, trainer.model, defers_reduction=True):
        trainer._defer_fsdp_gradient_reduction.return_value.__enter__.assert_called_once()
        assert trainer.accelerator.sync_gradients is False

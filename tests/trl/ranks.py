"""The scenarios of the distributed tests, and the program that each rank runs: `ranks.py DIRECTORY SCENARIO...`."""

import gc
import os
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
import trl
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from datasets import load_from_disk
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import rpo_kernels.trl
from rpo_kernels.hf import last_route
from tests.trl.fast_step.ranks import FAST_STEP_CASES, run_fast_step
from tests.trl.support import (
    disturb,
    logged,
    make_model,
    make_pairs,
    make_trainer,
    pairs_of_lengths,
    select_metrics,
    with_adapter,
)
from tests.trl.trainer_runs import Run

# In order, one pair a rank: none of the first's tokens is scored, and 5,000 of the second's.
LOPSIDED = [(0, 0, 0), (4, 2399, 2599)]


@dataclass(frozen=True)
class Scenario:
    engine: str
    sft_reduction: str = "token_mean"
    tied: bool = False
    head_in_root: bool = False  # accelerate makes the head an FSDP unit; users who shard the model often do not
    lora_targets: tuple[str, ...] = ()
    trained_adapter: bool = False
    lopsided: bool = False
    count: int = 8  # 5 and 7 leave a rank with only repeats, and with one repeat, in the last batch
    source: str = "disk"  # or "memory" or "stream"
    scores: bool = False  # before and after training, and evaluates
    resumed: bool = False  # after one step, by a trainer that is given other weights
    settings: dict = field(default_factory=dict)

    @property
    def recipe(self):
        return {"sft_reduction": self.sft_reduction, "eta": 0.5, "beta": 0.001 if self.lopsided else 0.1}

    def pairs(self):
        return pairs_of_lengths(LOPSIDED) if self.lopsided else make_pairs(self.count)

    def base_model(self):
        return make_model(tie_word_embeddings=self.tied, num_hidden_layers=1 if self.lopsided else 2)

    def model(self):
        if not self.lora_targets:
            return self.base_model()
        model = with_adapter(self.base_model(), target_modules=self.lora_targets)
        return disturb(model) if self.trained_adapter else model


CACHED = {"precompute_ref_log_probs": True}
WITH_STATE = {"optim_args": "momentum=1e-12"}  # FSDP2 cannot load an optimizer that has no state
SCENARIOS = {
    "ddp_sum": Scenario("ddp", "sum", count=7, scores=True),
    "ddp_mean": Scenario(
        "ddp", "mean", tied=True, count=5, source="stream", scores=True, settings={"share_prompts": False}
    ),
    "ddp_token_mean": Scenario("ddp", count=5, resumed=True, settings={"ddp_find_unused_parameters": True}),
    "ddp_lora_cached": Scenario("ddp", lora_targets=("q_proj", "lm_head"), settings=CACHED),
    "ddp_lopsided": Scenario("ddp", lopsided=True),
    "ddp_static": Scenario("ddp", "sum", lopsided=True, settings={"ddp_static_graph": True}),
    "fsdp_untied": Scenario("fsdp", "sum", count=5, scores=True),
    "fsdp_tied": Scenario("fsdp", "mean", tied=True, resumed=True, settings=WITH_STATE),
    "fsdp_root": Scenario(
        "fsdp", head_in_root=True, settings={"fsdp_config": {"version": 2, "auto_wrap_policy": "NO_WRAP"}}
    ),
    "fsdp_cached": Scenario("fsdp", source="memory", settings=CACHED),
    "fsdp_lora": Scenario("fsdp", lora_targets=("q_proj", "lm_head")),
    "fsdp_trained_lora": Scenario("fsdp", lora_targets=("q_proj", "lm_head"), trained_adapter=True, scores=True),
    "fsdp_lopsided": Scenario("fsdp", lopsided=True),
    "fsdp_bf16": Scenario("fsdp", settings={"bf16": True}),
    "tensor_parallel": Scenario(
        "tp", scores=True, settings={"gradient_accumulation_steps": 4}
    ),  # both ranks see every pair
    "zero3_untied": Scenario("zero3", "sum", count=5, scores=True),
    "zero3_tied": Scenario("zero3", "mean", tied=True, resumed=True),
    "zero3_cached": Scenario("zero3", settings=CACHED),
    "zero3_lora": Scenario("zero3", lora_targets=("q_proj", "lm_head"), trained_adapter=True),
    "zero3_regrouped": Scenario("zero3", count=7, settings={"tokens_per_pass": 24}),
    "zero3_lopsided": Scenario("zero3", lopsided=True),
    "zero3_bf16": Scenario("zero3", settings={"bf16": True}),
}

TWO_BY_TWO = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SAMPLED = TWO_BY_TWO | {"temperature": 0.7, "beta": 0.1}
OTHER_TRAINERS = {
    "sft_ddp": ("ddp", Run("SFT", TWO_BY_TWO)),
    "kto_ddp_lora": ("ddp", Run("KTO", TWO_BY_TWO, lora=True)),
    "grpo_ddp": ("ddp", Run("GRPO", SAMPLED)),
    "grpo_ddp_entropy": ("ddp", Run("GRPO", SAMPLED | {"entropy_coef": 0.5}, lora=True)),
    "rloo_ddp_lora": ("ddp", Run("RLOO", SAMPLED, lora=True)),
    "sft_ddp_one_rank_keeps": ("ddp", Run("SFT", TWO_BY_TWO)),
    "grpo_ddp_one_rank_keeps": ("ddp", Run("GRPO", SAMPLED)),
    "sft_fsdp": ("fsdp", Run("SFT", TWO_BY_TWO)),
    "kto_fsdp_precomputed": ("fsdp", Run("KTO", TWO_BY_TWO | CACHED)),
    "kto_fsdp": ("fsdp", Run("KTO", TWO_BY_TWO)),
    "grpo_fsdp_entropy": ("fsdp", Run("GRPO", SAMPLED | {"entropy_coef": 0.5})),
}

BFLOAT16_CASES = {"fsdp_adamw": "adamw_torch_fused", "fsdp_rmsprop": "rmsprop"}

ENGINE_SETTINGS = {
    "ddp": {},
    "tp": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero3": {
        "use_cpu": False,
        "deepspeed": {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "zero_allow_untested_optimizer": True,
            # Small weights would otherwise stay whole on every rank.
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "stage3_gather_16bit_weights_on_model_save": True,
            },
        },
    },
}


def allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on for accelerators only, though all that follows runs over gloo too."""
    initialize = AcceleratorState.__init__

    def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    return patch.object(AcceleratorState, "__init__", initialize_with_fsdp)


@contextmanager
def allow_deepspeed_on_a_cpu():
    """DeepSpeed needs use_cpu=False. Without an accelerator, that counts one process and refuses bfloat16."""
    with (
        patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)),
        patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        yield


def allow_tensor_parallelism_on_a_cpu():
    return patch.object(ParallelismConfig, "_validate_accelerator")


ON_A_CPU = {
    "ddp": nullcontext,
    "fsdp": allow_fsdp_on_a_cpu,
    "tp": allow_tensor_parallelism_on_a_cpu,
    "zero3": allow_deepspeed_on_a_cpu,
}


def gather_full_tensor(parameter):
    if hasattr(parameter, "ds_id"):
        from deepspeed import utils, zero

        if parameter.requires_grad:
            return utils.safe_get_full_fp32_param(parameter).clone()
        with zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    return (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().clone()


def run(name, directory):
    scenario = SCENARIOS[name]
    # Two ranks, each accumulating two batches if there are that many pairs.
    size = 1 if scenario.lopsided else 2
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": size, "max_length": None}
    path = str(directory / name / "model")
    if scenario.lora_targets:
        unset_hf_deepspeed_config()  # left by an earlier scenario, it would change the random weights
        model = scenario.model()
    elif scenario.engine == "tp":
        model = AutoModelForCausalLM.from_pretrained(path, distributed_config=DistributedConfig(tp_size=2))
    else:
        # From a path, ZeRO-3 shards the policy while it loads.
        model, settings["model_init_kwargs"] = path, {"device_map": None}
    settings |= scenario.recipe | ENGINE_SETTINGS[scenario.engine] | scenario.settings
    pairs = load_from_disk(directory / name / "pairs") if scenario.source == "disk" else scenario.pairs()
    settings["pairs"] = pairs.to_iterable_dataset() if scenario.source == "stream" else pairs
    checkpoint = str(directory / name / "checkpoint-1") if scenario.resumed else None
    if checkpoint:
        make_trainer(directory / name, model, **settings | {"max_steps": 1, "save_strategy": "epoch"}).train()
        torch.distributed.barrier()
        model = str(directory / name / "other")
    trainer = make_trainer(directory / name, model, per_device_eval_batch_size=2, **settings)
    model = trainer.model
    if scenario.head_in_root:
        for module in (*model.model.layers, model):
            fully_shard(module)
    first_scores = trainer.score(pairs).to_dict() if scenario.scores else None
    trainer.train(checkpoint)
    head = model.get_output_embeddings()
    result = {
        "weights": {
            key: gather_full_tensor(value) for key, value in model.named_parameters() if "ref" not in key.split(".")
        },
        "loss": logged(trainer, "loss"),
        "sft_loss": logged(trainer, "sft_loss"),
        "packed": last_route(model).packed,
        "head_is_sharded": all(isinstance(value, DTensor) or hasattr(value, "ds_id") for value in head.parameters()),
        "head_is_a_unit": isinstance(head, FSDPModule),
    }
    if scenario.scores:
        result["scores"] = first_scores, trainer.score(pairs).to_dict()
        result["evaluation"] = select_metrics(trainer.evaluate(settings["pairs"]), without=["epoch", "num_tokens"])
    ids = torch.arange(3, 23).view(2, 10)
    with torch.no_grad():
        return result | {"log_probs": trainer.model_wrapped(input_ids=ids, labels=ids, fused_lm_head=True).log_probs}


def run_beside_stock(name, directory):
    """TRL's own trainer runs under DDP, whatever ours does."""
    engine, run = OTHER_TRAINERS[name]
    results, keeping = [], nullcontext()
    if name.endswith("one_rank_keeps") and os.environ["RANK"] == "1":  # as if only its rows reached a dynamic RoPE
        keeping = patch("rpo_kernels.trl.fast_step.eligibility._get_rope_threshold", lambda _: 1)
    # On several ranks, TRL precomputes only for a data set that is on a disk.
    options = {"train_dataset": load_from_disk(directory / name / "rows")}
    for package, each in ((trl, "ddp"), (rpo_kernels.trl, engine)):
        with patch.dict(os.environ), ON_A_CPU[each](), keeping:
            trainer = run.train(package, directory / name / "model", options=options, **ENGINE_SETTINGS[each])
            weights = {key: gather_full_tensor(value) for key, value in trainer.model.named_parameters()}
            results.append(
                {"weights": weights, "log": [select_metrics(entry) for entry in trainer.state.log_history[:-1]]}
            )
            AcceleratorState._reset_state(reset_partial_state=True)
    return results


def run_beside_plain(name, directory):
    engine, results = name.split("_")[0], []
    for fast_step in (None, False):
        with patch.dict(os.environ), ON_A_CPU[engine]():
            model, log, passes = run_fast_step(name, directory, fast_step, ENGINE_SETTINGS[engine])
            results.append(
                (
                    {
                        "weights": {key: gather_full_tensor(value) for key, value in model.named_parameters()},
                        "log": log,
                    },
                    passes,
                )
            )
    return results


def run_bfloat16_weights(name, directory):
    """Train bfloat16 shards without mixed precision, and resume from checkpoints with and without residuals."""
    optim, results = BFLOAT16_CASES[name], {}
    fsdp_config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    settings = {"optim": optim, "learning_rate": 3e-4, "max_steps": 3, "per_device_train_batch_size": 2, "fsdp": True}
    runs = {
        "unbroken": (None, {"save_strategy": "steps", "save_steps": 2}),
        "resumed": ("unbroken", {}),
        "rounded": (None, {"save_strategy": "steps", "save_steps": 2, "master_weights": False}),
        "upgraded": ("rounded", {}),
    }
    for run_name, (source, more_settings) in runs.items():
        with patch.dict(os.environ), ON_A_CPU["fsdp"]():
            model = make_model(num_hidden_layers=1).bfloat16()
            trainer = make_trainer(
                directory / name / run_name, model, fsdp_config=dict(fsdp_config), **settings | more_settings
            )
            trainer.train(source and str(directory / name / source / "checkpoint-2"))
            results[run_name] = torch.cat([gather_full_tensor(value).flatten() for value in model.parameters()])
            torch.distributed.barrier()
    return results


def main(directory, *names):
    gc.freeze()  # accelerate collects garbage in each run, and the imported modules make that slow
    for name in names:
        if name in OTHER_TRAINERS:
            result = run_beside_stock(name, Path(directory))
        elif name in BFLOAT16_CASES:
            result = run_bfloat16_weights(name, Path(directory))
        elif name in FAST_STEP_CASES:
            result = run_beside_plain(name, directory)
        else:
            with patch.dict(os.environ), ON_A_CPU[SCENARIOS[name].engine]():
                result = run(name, Path(directory))
        torch.save(result, Path(directory, f"{name}.{os.environ['RANK']}.pt"))
    gc.collect()  # a model that outlives its process group can abort the interpreter as it exits
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

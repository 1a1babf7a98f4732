"""Tiny models and pairs, a trainer factory, and training from full logits without TRL."""

import copy
import random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig

from rpo_kernels.trl import RPOConfig, RPOTrainer
from tests.reference import reference_loss

WORDS = ["<pad>", "<eos>", "<image>", *(f"w{index}" for index in range(61))]
LEARNING_RATE = 0.02
STEPS = 2
# transformers 5.23 renamed the setting.
CHECKPOINTING = f"{'activation' if hasattr(DPOConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"
TOLERANCE = 1e-5
TIMINGS = ("_runtime", "_per_second", "_time")
# Plain, unclipped SGD, so that the weights show each gradient at its true scale.
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": STEPS,
    "per_device_train_batch_size": 8,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def make_tokenizer(**options):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", **options)


def make_config(model_type="llama", **options):
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    return AutoConfig.for_model(model_type, **sizes | options)


def make_model(model_type="llama", seed=0, **options):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(make_config(model_type, **options))


def disturb(model, seed=0):
    """Changes the trainable weights, as training would."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def with_adapter(model, name="default", **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options), adapter_name=name)


def pairs_of_lengths(lengths):
    """From (prompt, chosen, rejected) word counts. TRL ends each response with <eos>, one more token."""
    generator = random.Random(0)

    def text(words):
        return "".join(f" {word}" for word in generator.choices(WORDS[3:], k=words))

    return Dataset.from_list(
        [dict(zip(("prompt", "chosen", "rejected"), map(text, row), strict=True)) for row in lengths]
    )


def make_pairs(count=8):
    lengths = [(3, 11, 2), (9, 1, 7), (1, 4, 4), (6, 14, 9), (12, 2, 1), (2, 8, 13), (5, 5, 3), (7, 0, 6)]
    return pairs_of_lengths(lengths[:count])


def make_trainer(output_dir, model, ref_model=None, *, kind=RPOTrainer, pairs=None, trainer_options=None, **settings):
    args = (RPOConfig if issubclass(kind, RPOTrainer) else DPOConfig)(str(output_dir), **SETTINGS | settings)
    options = {"train_dataset": pairs or make_pairs(), "processing_class": make_tokenizer()} | (trainer_options or {})
    return kind(model, ref_model, args, **options)


def train(*args, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(model):
    """Without the copy of an adapter that TRL may add as the reference."""
    return {name: value.detach().clone() for name, value in model.named_parameters() if "ref" not in name.split(".")}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)


def select_metrics(entry, without=()):
    return {name: value for name, value in entry.items() if not name.endswith((*TIMINGS, *without))}


def assert_same_run(ours, theirs, without=()):
    """Every figure that `theirs` logged, timings apart, and the weights."""
    for our_entry, their_entry in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        expected = select_metrics(their_entry, without)
        assert_close({name: our_entry[name] for name in expected}, expected)
    assert_close(weights(ours.model), weights(theirs.model))


def sequence_logps(model, pairs, max_length=None):
    """Each response alone, from the model's own logits: sums and token counts, chosen then rejected."""
    sums, counts = [], []
    for side in ("chosen", "rejected"):
        for pair in pairs:
            start = len(pair["prompt"].split())
            words = [*pair["prompt"].split(), *pair[side].split(), "<eos>"]
            ids = torch.tensor([WORDS.index(word) for word in words][:max_length])
            log_probs = model(input_ids=ids[None], use_cache=False).logits[0, -len(ids) : -1].double().log_softmax(-1)
            scored = log_probs.gather(1, ids[1:, None])[max(start - 1, 0) :]
            sums.append(scored.sum())
            counts.append(len(scored))
    return torch.stack(sums), torch.tensor(counts)


def train_from_full_logits(model, ref_model, pairs=None, *, max_length=None, **recipe):
    """What `train` should give when each update sees all the pairs: the weights, losses and SFT terms."""
    model, pairs = copy.deepcopy(model).eval(), pairs or make_pairs()
    with torch.no_grad():
        ref_logps, _ = sequence_logps(ref_model.eval(), pairs, max_length)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    losses, sft_losses = [], []
    for _ in range(STEPS):
        logps, counts = sequence_logps(model, pairs, max_length)
        preference, sft = reference_loss(logps, ref_logps, counts, **recipe)
        optimizer.zero_grad()
        (preference + sft).backward()
        optimizer.step()
        losses.append((preference + sft).item())
        sft_losses.append(sft.item())
    return {"weights": weights(model), "loss": losses, "sft_loss": sft_losses}


def outcome(trainer):
    return {"weights": weights(trainer.model), "loss": logged(trainer, "loss"), "sft_loss": logged(trainer, "sft_loss")}

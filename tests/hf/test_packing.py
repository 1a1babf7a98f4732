"""A packed row gives the padded batch's result. On a GPU these tests also cover flash attention."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode

from rpo_kernels import TokenLogprobs
from rpo_kernels.hf import last_route, model_logprobs, trust
from rpo_kernels.logprobs import STATS
from tests.hf.compare import assert_matches_own_logits, assert_same_result, batch_on, flat, gradients_of
from tests.hf.trees import assert_packed_equals_padded, draw_trees, rows_to_batch
from tests.reference import relative_error
from tests.small_models import WINDOW, enable_checkpointing, own_logprobs, small_model

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
needs_flash = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.version.hip is not None or torch.cuda.get_device_capability() < (8, 0),
    reason="needs an NVIDIA GPU with flash attention",
)

SLIDING = {
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "layer_types": ["full_attention", "sliding_attention"] * 2,
}
# Long RoPE switches on only because of the batch's last column, which nothing scored depends on.
LONG_ROPE = {
    "sliding_window": WINDOW,
    "original_max_position_embeddings": 47,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama-eager": ("llama", {"attention": "eager"}),
    "qwen2": ("qwen2", SLIDING),
    "qwen3": ("qwen3", SLIDING),
    "mistral": ("mistral", {}),
    "gemma2": ("gemma2", {}),
    "gemma2-capped": ("gemma2", {"attention": "eager", "attn_logit_softcapping": 0.02}),
    "gemma3": ("gemma3_text", {}),
    "phi3": ("phi3", LONG_ROPE),
    "gpt2": ("gpt2", {}),
}


def build(name, device="cpu"):
    model_type, overrides = ARCHITECTURES[name]
    return small_model(model_type, **copy.deepcopy(overrides)).to(device)


def packed(model, batch, **options):
    tokens = model_logprobs(model, **batch, **options)
    assert last_route(model).packed, last_route(model).reason
    return tokens


class Operations(TorchDispatchMode):
    """Counts operators by name, and notes the most elements that any of them returns."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__.split(".")[0])
        if self.names[-1] == "embedding":
            self.embedded = args[1].numel()
        for part in result if isinstance(result, tuple) else [result]:
            self.largest = max(self.largest, part.numel() if isinstance(part, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_equals_padded_in_float32(name, device):
    model, batch = build(name, device), batch_on(device)
    tokens, padded = packed(model, batch, stats=STATS), model_logprobs(model, **batch, stats=STATS, share_prompts=False)
    torch.testing.assert_close(tuple(tokens), tuple(padded), rtol=0, atol=1e-5)
    assert_same_result(model, lambda: tokens.logprobs, lambda: padded.logprobs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral", "gemma2", "gemma3", "gpt2"])
def test_packed_is_as_accurate_as_padded_in_bfloat16(name, autocast, device):
    model, batch = build(name, device).bfloat16(), batch_on(device)
    exact = copy.deepcopy(model).float()
    expected = own_logprobs(exact, **batch)
    expected_gradient = flat(gradients_of(exact, expected))
    model = exact if autocast else model

    def errors(share_prompts):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logprobs = model_logprobs(model, **batch, share_prompts=share_prompts).logprobs
        assert last_route(model).packed == share_prompts, last_route(model).reason
        return relative_error(logprobs, expected), relative_error(
            flat(gradients_of(model, logprobs)), expected_gradient
        )

    for packed_error, padded_error in zip(errors(True), errors(False), strict=True):
        assert packed_error < 1.5 * padded_error


@needs_flash
def test_a_gpu_layer_makes_one_flash_call_and_a_batch_on_the_host_waits_for_nothing():
    model, batch = build("mistral", "cuda").bfloat16(), batch_on("cpu")
    packed(model, batch).logprobs.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Operations() as operations:
            packed(model, batch).logprobs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    attention, layers = [name for name in operations.names if "attention" in name], len(model.model.layers)
    assert attention == ["_flash_attention_forward"] * layers + ["_flash_attention_backward"] * layers


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2-capped"])
def test_no_value_is_read_once_the_model_runs(name):
    model, batch = build(name), batch_on()
    packed(model, batch)
    with (
        Operations() as operations,
        mock.patch("rpo_kernels.hf.head.routes.score_fused", lambda *args: scored(args[2])),
    ):
        packed(model, batch).logprobs.sum().backward()
    after_the_plan = operations.names[operations.names.index("embedding") :]
    assert not {"_local_scalar_dense", "nonzero", "equal", "allclose", "is_nonzero"} & set(after_the_plan)


def scored(rows):
    """In place of the head, whose CPU backend reads values where that costs nothing."""
    return TokenLogprobs(rows.sum(1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row", [0, 4])
def test_changing_one_response_changes_no_other(row, device):
    model, batch = build("mistral", device).to(torch.float32 if device == "cpu" else torch.bfloat16), batch_on(device)
    before = packed(model, batch).logprobs
    response = batch["labels"][row] != -100
    batch["input_ids"][row, response] = batch["labels"][row, response] = 40
    changed = (packed(model, batch).logprobs != before).any(1)
    assert changed.nonzero().flatten().tolist() == [row]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_layer_on_its_own_batch(reentrant, device):
    model = build("qwen2", device)
    batches = batch_on(device), batch_on(device, [(4, 30, 31)], seed=1)

    def both():
        return torch.cat([packed(model, batch).logprobs.flatten() for batch in batches])

    expected = flat(gradients_of(model, both()))
    enable_checkpointing(model, reentrant)
    assert relative_error(flat(gradients_of(model, both())), expected) < 1e-5
    assert model.config._attn_implementation == "sdpa"


def test_checkpointing_by_torchs_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build("mistral")
    for layer in model.model.layers:
        layer.self_attn = checkpoint_wrapper(layer.self_attn)
    assert_matches_own_logits(model)
    assert last_route(model).packed


@pytest.mark.parametrize(
    ("model_type", "settings"), [("gpt_oss", {}), ("gemma2", {"attention": "eager", "attn_logit_softcapping": 0.02})]
)
def test_sinks_and_soft_caps_do_not_need_the_eager_function(model_type, settings):
    model = small_model(model_type, **settings)
    assert_matches_own_logits(model)
    with mock.patch("rpo_kernels.hf.attention._attend_eagerly", side_effect=AssertionError):
        packed(model, batch_on())


def test_an_eager_function_that_treats_its_soft_cap_differently_is_kept(monkeypatch):
    from transformers.models.gemma2 import modeling_gemma2

    def attend(*args, softcap, own_function=modeling_gemma2.eager_attention_forward, **kwargs):
        return own_function(*args, softcap=softcap / 2, **kwargs)

    trust(attend)
    monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", attend)
    model = build("gemma2-capped")
    assert_matches_own_logits(model)
    assert last_route(model).packed


def test_each_prompt_runs_once_and_no_padding_runs():
    model, batch = build("llama"), batch_on(lengths=[(30, 18, 7), (3, 9, 40)])
    packed(model, batch)
    # A response's last token predicts nothing, and one extra token holds the batch's largest position.
    assert last_route(model)[3:] == ((30 + 17 + 6) + (3 + 8 + 39) + 1, 4 * 48)
    with Operations() as operations:
        packed(model, batch)
    assert operations.embedded == last_route(model).positions


def test_a_system_message_runs_once_for_rows_in_any_order():
    system, questions = list(range(40, 90)), [[100 + question] * 20 for question in range(3)]
    rows = [(system + question, [110 + answer] * 6) for question in questions for answer in range(5)]
    batch = rows_to_batch([rows[index] for index in torch.randperm(15, generator=torch.Generator().manual_seed(0))])
    model = build("llama")
    assert_matches_own_logits(model, batch)
    assert last_route(model)[3:] == (50 + 3 * 20 + 15 * 5 + 1, 15 * 76)


@pytest.mark.parametrize("name", ["qwen2", "gemma2-capped", "gpt2"])
def test_any_tree_of_rows(name):
    model = build(name)

    @settings(max_examples=12)
    @given(draw_trees())
    def check(batch):
        assert_packed_equals_padded(model, batch)

    check()


def test_many_short_rows_share_a_few_attention_calls():
    model, batch = build("llama"), batch_on(lengths=[(3, 3, 1 + pair % 3) for pair in range(300)])
    packed(model, batch)
    with Operations() as operations:
        packed(model, batch)
    assert sum("attention" in name for name in operations.names) == len(model.model.layers)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "gemma2-capped"])
# Where the `kernels` package is installed, it sets a variable in each attention module, packed or not.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@shape_config.patch(use_duck_shape=False)  # Sizes that are equal in the first batch need not be in the next.
def test_a_decoder_layer_compiles_whole_and_for_all_lengths(name, checkpointed):
    model = build(name)
    if checkpointed:
        enable_checkpointing(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    packed(model, batch_on())
    torch.compiler.reset()
    layer = model.model.layers[1]
    layer.compile(backend=backend, fullgraph=True, dynamic=True)
    for lengths in ([(30, 18, 7), (3, 9, 40)], [(9, 5, 31)] * 3, [(4, 30, 2), (8, 2, 3), (7, 3, 9), (2, 2, 2)]):
        batch = batch_on(lengths=lengths)
        actual = packed(model, batch).logprobs
        gradients = flat(gradients_of(model, actual))
        with torch.compiler.set_stance("force_eager"):
            expected = own_logprobs(model, **batch)
            assert relative_error(gradients, flat(gradients_of(model, expected))) < 1e-5
        assert relative_error(actual, expected) < 1e-5
    assert len(graphs) == 1


def test_nothing_grows_with_the_square_of_the_row():
    model, batch = build("mistral"), batch_on(lengths=[(30, 18, 9)] * 40)
    with torch.no_grad():
        packed(model, batch)
        with Operations() as operations:
            packed(model, batch, workspace_bytes=2**17)
    assert operations.largest <= 40 * 57 * model.config.hidden_size


def left_padded(batch):
    shifts = batch["attention_mask"].shape[1] - batch["attention_mask"].sum(1)
    return {
        name: torch.stack([row.roll(int(by)) for row, by in zip(rows, shifts, strict=True)])
        for name, rows in batch.items()
    }


def with_positions(batch):
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def prompts_that_part(batch):
    batch["input_ids"][3, 10] += 1
    batch["input_ids"][4, 0] += 1
    return batch


def several_turns(batch):
    batch["labels"][:, 33:36] = -100
    return batch


BATCHES = {
    "left-padded": left_padded,
    "given positions": lambda batch: with_positions(left_padded(batch)),
    "prompts that part": prompts_that_part,
    "several turns": several_turns,
    "odd number of rows": lambda batch: {name: rows[:5] for name, rows in batch.items()},
    "equal responses": lambda batch: {name: rows[:3].repeat(2, 1) for name, rows in batch.items()},
    "no mask": lambda batch: {"input_ids": batch["input_ids"], "labels": batch["input_ids"]},
    "int32": lambda batch: (
        batch | {"input_ids": batch["input_ids"].int(), "attention_mask": batch["attention_mask"].bool()}
    ),
}


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])  # positions by column, and by the count of real tokens
@pytest.mark.parametrize("kind", BATCHES)
def test_any_padded_batch(kind, model_type):
    model = small_model(model_type, num_hidden_layers=2)
    assert_matches_own_logits(model, BATCHES[kind](batch_on()))
    assert last_route(model).packed


def test_autocast_inside_the_forward_keeps_packing():
    """accelerate's mixed precision wraps the forward, so the start-up check cannot see it from outside."""
    model = small_model("llama", num_hidden_layers=8)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model_logprobs(model, **batch_on())
    assert last_route(model).packed

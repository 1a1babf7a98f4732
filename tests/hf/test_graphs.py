"""`compile_model` with graphs that run no Python. Without a GPU, `TapeRecorder` takes the place of CUDA's."""

import copy
import gc
import weakref

import pytest
import torch

from rpo_kernels.hf import compile_model, last_route, model_logprobs
from rpo_kernels.hf.compiling import graphs
from tests.hf.compare import assert_matches_own_logits, batch_on, flat, gradients_of
from tests.hf.compiling import DEVICE, Counting, TapeRecorder, llama, with_lora
from tests.reference import relative_error
from tests.small_models import own_logprobs, small_model

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture
def replayed(monkeypatch):
    """Gives a model graphs, and a backend that counts the layers which Python runs."""
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)

    def make(model, **options):
        backend = Counting()
        compiler = compile_model(model, cuda_graphs=True, backend=backend, **options)
        for _ in range(2):
            model_logprobs(model, **one_bucket(0)).logprobs.sum().backward()
        backend.calls.clear()
        return compiler, backend

    return make


def one_bucket(seed, device="cpu"):
    return batch_on(device, [(20 + seed % 7, 18 - seed % 5, 7), (3, 9 + seed % 3, 30)], seed=seed)


def test_replays_follow_new_batches_and_new_weights_and_accumulate(replayed):
    model = llama(tie_word_embeddings=True)
    twin = copy.deepcopy(model)
    compiler, backend = replayed(model)
    for step in range(2):
        for each, score in (
            (model, lambda batch: model_logprobs(model, **batch).logprobs),
            (twin, lambda batch: own_logprobs(twin, **batch)),
        ):
            each.zero_grad()
            for part in range(3):
                score(one_bucket(1 + 3 * step + part)).sum().backward()
        gradients = [torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, twin)]
        assert relative_error(*gradients) < 1e-5
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.data.copy_(weight.data.sub_(1e-3 * weight.grad))
    assert not backend.calls
    assert compiler.description == "compiled layers in CUDA graphs"
    assert last_route(model).positions == 128
    assert (compiler.graphs.capture_count, compiler.graphs.replay_count) == (1, 7)
    assert backend.graphs == 1  # Compiling during a capture would wait for the device.


def test_the_reference_is_replayed_between_the_policys_two_passes(replayed):
    model = with_lora(llama(), init_lora_weights=False)
    _, backend = replayed(model)
    for seed in range(4):
        backend.calls.clear()
        batch = one_bucket(seed)
        logprobs = model_logprobs(model, **batch).logprobs
        with torch.no_grad(), model.disable_adapter():
            assert relative_error(model_logprobs(model, **batch).logprobs, own_logprobs(model, **batch)) < 1e-5
        actual, expected = (flat(gradients_of(model, each)) for each in (logprobs, own_logprobs(model, **batch)))
        assert relative_error(actual, expected) < 1e-5
    assert not backend.calls


def test_a_second_pass_before_the_backward_pass_does_not_overwrite_the_first(replayed):
    model = llama()
    replayed(model)
    batches = [one_bucket(1), one_bucket(2)]
    actual = torch.cat([model_logprobs(model, **batch).logprobs.flatten() for batch in batches])
    expected = torch.cat([own_logprobs(model, **batch).flatten() for batch in batches])
    assert relative_error(flat(gradients_of(model, actual)), flat(gradients_of(model, expected))) < 1e-5
    loss = model_logprobs(model, **batches[0]).logprobs.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


def first_lora(model):
    return model.base_model.model.model.layers[0].mlp.up_proj


CHANGES = {
    "a scale": lambda model: first_lora(model).scale_layer(3.0),
    "a weight's memory": lambda model: setattr(first_lora(model).weight, "data", first_lora(model).weight * 2),
    "what is trained": lambda model: first_lora(model).weight.requires_grad_(),
    "a plain setting": lambda model: setattr(model.base_model.model.model.norm, "variance_epsilon", 0.1),
    "a hook": lambda model: first_lora(model).register_forward_hook(lambda _, __, output: 2 * output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_run_is_noticed(change, replayed):
    model = with_lora(llama(), init_lora_weights=False)
    replayed(model)
    CHANGES[change](model)
    assert_matches_own_logits(model, one_bucket(1))


def test_the_graphs_of_an_outdated_model_are_freed(replayed):
    model = with_lora(llama(), init_lora_weights=False)
    compiler, _ = replayed(model)
    for _ in range(3):
        CHANGES["a weight's memory"](model)
        assert_matches_own_logits(model, one_bucket(1))
    assert (compiler.graphs.capture_count, len(compiler.graphs._graphs)) == (4, 1)


def test_a_model_that_changes_in_every_call_stops_being_captured(replayed, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_COUNT", 2)
    model = with_lora(llama(), init_lora_weights=False)
    compiler, _ = replayed(model)
    for _ in range(2):
        CHANGES["a weight's memory"](model)
        assert_matches_own_logits(model, one_bucket(1))
    assert compiler.description.startswith("compiled layers, because") and "too often" in compiler.description


@pytest.mark.parametrize("corrupted_index", [0, 1], ids=["forward", "backward"])
def test_a_corrupted_replay_is_detected(corrupted_index, replayed, monkeypatch):
    capture, replays = TapeRecorder.capture, []

    def capture_corrupted(recorder, function):
        replay, result = capture(recorder, function)
        replays.append(replay)
        return (lambda: None) if len(replays) == corrupted_index + 1 else replay, result

    monkeypatch.setattr(TapeRecorder, "capture", capture_corrupted)
    compiler, _ = replayed(model := llama())
    assert compiler.description.startswith("compiled layers, because a replay differs from the compiled call")
    twin = llama()
    (2 * own_logprobs(twin, **one_bucket(0))).sum().backward()
    assert relative_error(model.model.norm.weight.grad, twin.model.norm.weight.grad) < 1e-5


def test_attention_that_reads_the_segments_is_not_replayed(replayed):
    model = llama()
    model.set_attn_implementation("eager")
    compiler, _ = replayed(model)
    assert compiler.description.startswith("compiled layers, because")
    assert_matches_own_logits(model, one_bucket(3))


def test_layerdrop_is_not_captured(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    model = small_model("opt", num_hidden_layers=2, layerdrop=1e-9).train().to(DEVICE)
    compiler = compile_model(model, cuda_graphs=True, backend=Counting())
    model_logprobs(model, **batch_on(DEVICE))
    assert compiler.description.startswith("compiled layers, because it cannot be captured")


def test_dropout_draws_new_numbers_in_each_replay(replayed):
    model = with_lora(llama(), init_lora_weights=False, lora_dropout=0.5)
    _, backend = replayed(model)
    assert not torch.equal(*(model_logprobs(model, **one_bucket(0)).logprobs.detach() for _ in range(2)))
    assert not backend.calls


def test_a_model_that_reads_a_value_keeps_its_compiled_layers(replayed):
    model = llama(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0})
    compiler, _ = replayed(model)
    assert compiler.description.startswith("compiled layers, because it cannot be captured")
    assert_matches_own_logits(model)


def test_the_model_can_be_freed(replayed):
    compiler, _ = replayed(model := llama())
    compiler.remove()
    torch.compiler.reset()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@needs_gpu
@pytest.mark.parametrize("lora", [False, True])
def test_real_graphs_equal_the_compiled_layers_in_flat_memory(lora):
    torch.compiler.reset()
    model = llama().bfloat16()
    model = (with_lora(model, init_lora_weights=False) if lora else model).cuda()
    twin = copy.deepcopy(model)
    compiler = compile_model(model, cuda_graphs=True)
    compile_model(twin, cuda_graphs=True).stop_capturing()
    reserved = []
    for seed in range(200):
        batch = batch_on(lengths=[(20 + seed % 50, 18 + seed % 90, 7), (3, 9 + seed % 3, 30)], seed=seed)
        actual, expected = (model_logprobs(each, **batch).logprobs for each in (model, twin))
        assert torch.equal(actual, expected)
        # The embedding's backward pass adds in no fixed order.
        assert relative_error(flat(gradients_of(model, actual)), flat(gradients_of(twin, expected))) < 2**-7
        reserved.append(torch.cuda.memory_reserved())
    assert compiler.description == "compiled layers in CUDA graphs"
    assert reserved[-1] == reserved[100]


@needs_gpu
def test_a_pool_takes_the_memory_of_its_largest_graph():
    model = llama(hidden_size=512, intermediate_size=4096).bfloat16().cuda()
    pool_bytes = []
    for lengths in ([4000], range(400, 4001, 400)):
        compiler = compile_model(model, cuda_graphs=True)
        for length in lengths:
            model_logprobs(model, **batch_on(lengths=[(10, length, length)])).logprobs.sum().backward()
        pool_bytes.append(compiler.graphs.pool_bytes)
    assert pool_bytes[0] <= pool_bytes[1] < 1.3 * pool_bytes[0]
    assert not torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]

"""Test the data that each of the five trainers passes to its model."""

import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image
from transformers import CLIPImageProcessorPil, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

import rpo_kernels.trl as package
from rpo_kernels.trl import DataError, load_pairs
from tests.trl.support import SETTINGS, make_config, make_model

from .support import (
    CHAT,
    make_byte_tokenizer,
    make_call_message,
    make_messages,
    make_pair,
    make_template_tokenizer,
    read_template,
    to_sharegpt,
    write_jsonl,
)

QUESTION, ANSWER = CHAT["prompt"], CHAT["chosen"]
TOOL_USE = make_messages("a:Look.", "t:ZEBRA", "a:Two.")
SHAREGPT = {"conversations": to_sharegpt(QUESTION + ANSWER), "system": "Be brief."}


def compute_reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


@pytest.fixture
def build_trainer(tmp_path):
    def build(method, rows, tokenizer=None, module=package, model=None, keywords=None, **settings):
        tokenizer, keywords = tokenizer or make_byte_tokenizer(), dict(keywords or {})
        model = model or make_model(vocab_size=len(tokenizer))
        if method in ("GRPO", "RLOO"):
            keywords["reward_funcs"] = compute_reward
            settings |= {"num_generations": 2, "max_completion_length": 2, "beta": 0.0}
        elif method != "SFT":
            keywords["ref_model"] = type(model)(model.config)
        settings = SETTINGS | {"max_steps": 1, "per_device_train_batch_size": 2} | settings
        args = getattr(package if method == "RPO" else trl, f"{method}Config")(str(tmp_path), **settings)
        dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
        trainer_class = getattr(module, f"{method}Trainer")
        return trainer_class(model, args=args, train_dataset=dataset, processing_class=tokenizer, **keywords)

    return build


def decode_batch(trainer, prefix=""):
    """Return the input text and the scored text of each row of the first batch, as sets."""
    batch = next(iter(trainer.get_train_dataloader()))
    ids = batch[f"{prefix}input_ids"]
    scored = batch["labels"] != -100 if "labels" in batch else batch[f"{prefix}completion_mask"]
    masks = (batch[f"{prefix}attention_mask"], scored)
    return [
        {trainer.processing_class.decode(row[keep.bool()]) for row, keep in zip(ids, mask, strict=True)}
        for mask in masks
    ]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [("SFT", {}, None), ("SFT", {"assistant_only_loss": True}, "Yes.<|im_end|>\n"), ("KTO", {}, "Yes.<|im_end|>\n")],
)
def test_sharegpt_rows(build_trainer, method, settings, expected, streaming):
    dataset = Dataset.from_list([SHAREGPT | {"label": True}] * 2)
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    texts, scored = decode_batch(build_trainer(method, dataset, make_template_tokenizer("qwen2_5"), **settings))
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in ("system\nBe brief.", "user\nHi.", "assistant\nYes."))
    assert (texts, scored) == ({text}, {expected or text})


@pytest.mark.parametrize("name", ["qwen3_5_think", "tinyllama", "llama3_1"])
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_sft_labels_equal_trls(build_trainer, name, assistant_only_loss):
    history = make_messages("s:Be brief.", "u:A", "a:B") + QUESTION
    completion = {"prompt": history, "completion": make_messages("a:Two.", "u:Sure?", "a:Yes.")}
    for row, completion_only_loss in (({"messages": history + ANSWER}, None), (completion, None), (completion, False)):
        settings = {"assistant_only_loss": assistant_only_loss, "completion_only_loss": completion_only_loss}
        actual, expected = (
            build_trainer("SFT", [row], make_template_tokenizer(name), module, **settings).train_dataset[0]
            for module in (package, trl)
        )
        assert (actual["input_ids"], actual["labels"]) == (expected["input_ids"], expected["labels"])


@pytest.mark.parametrize("streaming", [False, True])
def test_kto_rows_equal_trls(build_trainer, streaming):
    dataset = Dataset.from_list(
        [CHAT | {"chosen": make_messages(f"a:{index}"), "id": str(index)} for index in range(3)]
    )
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    names = ["prompt_ids", "completion_ids", "label", "id"]
    actual, expected = (
        sorted([row[name] for name in names] for row in build_trainer("KTO", dataset, module=module).train_dataset)
        for module in (package, trl)
    )
    assert actual == expected


@pytest.mark.parametrize("is_paired", [False, True])
def test_kto_excludes_tool_results_from_both_terms(build_trainer, is_paired):
    rows = [{"messages": QUESTION + response, "label": True} for response in (TOOL_USE, CHAT["rejected"])]
    trainer = build_trainer("KTO", [CHAT | {"chosen": TOOL_USE}] if is_paired else rows)
    for prefix in ("", "KL_"):
        assert decode_batch(trainer, prefix)[1] == {"Look.<|im_end|>\nTwo.<|im_end|>\n", "No.<|im_end|>\n"}


@pytest.mark.parametrize("method", ["RPO", "SFT", "KTO"])
def test_as_chat(build_trainer, method):
    row = (
        make_pair("Hi.", "Yes.", "Yes.") if method == "RPO" else {"prompt": "Hi.", "completion": "Yes.", "label": True}
    )
    with pytest.raises(DataError, match="as_chat"):
        build_trainer(method, [row] * 2)
    for as_chat, expected in ((True, "Yes.<|im_end|>\n"), (False, "Yes.</s>")):
        options = {"as_chat": as_chat} if method == "RPO" else {"keywords": {"as_chat": as_chat}}
        assert decode_batch(build_trainer(method, [row] * 2, **options))[1] == {expected}


def test_sft_prefers_formatted_text_as_trl_does(build_trainer):
    trainer = build_trainer("SFT", [{"conversations": QUESTION + ANSWER, "text": "Formatted."}])
    assert decode_batch(trainer)[0] == {"Formatted.</s>"}


def test_saved_tokenizer_keeps_its_template(build_trainer, tmp_path):
    trainer = build_trainer("SFT", [{"messages": QUESTION + ANSWER}], make_template_tokenizer("glm4moe"))
    assert decode_batch(trainer)[1].pop().rstrip().endswith("Yes.<|user|>")
    trainer.save_model()
    assert (tmp_path / "chat_template.jinja").read_text(encoding="utf-8") == read_template("glm4moe")


def test_score_of_a_stream_keeps_late_columns(build_trainer, tmp_path):
    trainer = build_trainer("RPO", [CHAT], make_template_tokenizer("qwen2_5"))
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT, CHAT | {"tools": [{"name": "f"}]}])
    expected, actual = (trainer.score(load_pairs(path, "train", streaming=flag)).to_list() for flag in (False, True))
    assert actual == expected
    assert actual[0]["chosen_logps"] != actual[1]["chosen_logps"]


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
@pytest.mark.parametrize("layout", ["sharegpt", "tools"])
def test_generation_prompts(build_trainer, monkeypatch, method, layout):
    rows = [{"conversations": to_sharegpt(QUESTION), "system": "Be brief."}]
    expected = ["<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi.<|im_end|>\n<|im_start|>assistant\n"]
    if layout == "tools":
        rows = [
            {"prompt": [*QUESTION, make_call_message({key: 1}), *make_messages("t:7")], "tools": '[{"name": "sum"}]'}
            for key in ("days", "unit")
        ]
        expected = ['{"name": "sum"}', '"arguments": {"days": 1}']
    trainer, prompts = build_trainer(method, rows, make_template_tokenizer("qwen2_5"), shuffle_dataset=False), []
    generate = trainer._generate_single_turn

    def record_prompts(prompt_ids, *args):
        prompts.extend(trainer.processing_class.decode(ids) for ids in prompt_ids)
        return generate(prompt_ids, *args)

    monkeypatch.setattr(trainer, "_generate_single_turn", record_prompts)
    trainer.train()
    assert [text for text in expected if text in prompts[0]] == expected
    assert trainer.processing_class.convert_tokens_to_ids("<|im_end|>") in trainer.eos_token_ids
    with pytest.raises(DataError, match="train data set, row 2: the chat template drops the tool result"):
        build_trainer(
            method, [{"prompt": QUESTION}, {"prompt": QUESTION + TOOL_USE[:2]}], make_template_tokenizer("phi3")
        )


@pytest.mark.parametrize("method", ["RPO", "SFT", "KTO", "GRPO"])
def test_sharegpt_rows_with_images(build_trainer, method):
    tokenizer = make_byte_tokenizer(None, added_tokens=["<image>"])
    image_processor = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(image_processor, tokenizer, chat_template=read_template("llava_next"), **options)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = LlavaConfig(
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        text_config=make_config(vocab_size=len(tokenizer)),
        image_token_index=processor.image_token_id,
    )
    question = to_sharegpt(make_messages("u:<image>Is it red?"))
    row = {"conversations": question + to_sharegpt(ANSWER), "label": True}
    if method == "RPO":
        row = {"conversations": question, "chosen": to_sharegpt(ANSWER)[0], "rejected": "No."}
    elif method == "GRPO":
        row = {"conversations": question}
    rows = [row | {"images": [Image.new("RGB", (8, 8), "red")]}] * 2
    settings = {"generation_kwargs": {"suppress_tokens": [processor.image_token_id]}} if method == "GRPO" else {}
    trainer = build_trainer(method, rows, processor, model=LlavaForConditionalGeneration(config), **settings)
    if method != "GRPO":
        assert {text.count("<image>") for text in decode_batch(trainer)[0]} == {4}
    assert torch.tensor(trainer.train().training_loss).isfinite()
    with pytest.raises(DataError, match="row 2: the text has 1 <image> placeholders for 2 images"):
        build_trainer(method, [rows[0], row | {"images": rows[0]["images"] * 2}], processor, model=trainer.model)

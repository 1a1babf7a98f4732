"""Which tokens are scored, and what is said about `max_length`."""

import json
from types import SimpleNamespace

import pytest
from datasets import Dataset, DatasetDict
from transformers import ByT5Tokenizer
from trl import DPOTrainer

from rpo_kernels.trl import DataError, load_pairs
from rpo_kernels.trl.data import Truncation
from rpo_kernels.trl.data.layouts import PairReader
from tests.trl.support import assert_close, logged, make_model, make_trainer

from .support import (
    CHAT,
    CHATML,
    decode_scored,
    make_byte_tokenizer,
    make_call_message,
    make_messages,
    make_pair,
    make_template_tokenizer,
    prepare_rows,
    read_template,
    write_jsonl,
)

IDS = ["prompt_ids", "chosen_ids", "rejected_ids"]
WITH_TOOL = CHAT | {
    "chosen": make_messages("a:Look.", "t:ZEBRA", "t:OKAPI", "a:Two.", "u:Sure?", "a:Yes.", "u:Thanks.")
}


def get_trl_ids(rows, tokenizer):
    args = SimpleNamespace(dataset_num_proc=None, max_length=None)
    stock = DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=tokenizer), Dataset.from_list(rows), tokenizer, args, ""
    )
    return stock.select_columns(IDS)[:]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "phi3", "gemma", "deepseekv3"])
def test_clean_chats_get_trls_ids(name):
    tools = '[{"type": "function", "function": {"name": "f", "description": "Adds."}}]'
    rows = [
        CHAT | {"tools": None, "chat_template_kwargs": {"enable_thinking": True}},
        CHAT
        | {
            "tools": tools if name.startswith(("llama", "qwen")) else None,
            "chat_template_kwargs": {"enable_thinking": False},
        },
        CHAT | {"prompt": make_messages("u:A", "a:B", "u:D"), "chat_template_kwargs": {"enable_thinking": True}},
    ]
    tokenizer = make_byte_tokenizer(read_template(name), post_processor="<s> $A")
    ours, _ = prepare_rows(rows, tokenizer)
    assert ours.select_columns(IDS)[:] == get_trl_ids(rows, tokenizer)
    assert not any([*ours["chosen_context"], *ours["rejected_context"]])


def test_clean_text_gets_trls_ids():
    rows = [
        make_pair("A b", " c", " d</s>"),
        make_pair("A", "", "\n"),
        make_pair("", "x", "y"),
        make_pair("Hi", "Hi you", "Hi me"),
    ]
    tokenizer = make_byte_tokenizer(post_processor="<s> $A")
    assert prepare_rows(rows, tokenizer)[0].select_columns(IDS)[:] == get_trl_ids(rows, tokenizer)


@pytest.mark.parametrize(
    "prompt",
    [
        "\n\nHuman: A\n\nAssistant: B\n\nHuman: What is 2 plus 2?\n\nAssistant:",
        "<|im_start|>user\nQuote this:\n\nHuman: A\n\nAssistant: B<|im_end|>\n<|im_start|>assistant\n",
        "[INST] What is 2 plus 2? [/INST]",
        "### Instruction:\nAdd.\n\n### Response:\n",
        "Question: What is 2 plus 2?\nAnswer:",
        "User: What is 2 plus 2?\nAssistant:",
        "<user>What is 2 plus 2?</s><assistant>",
    ],
)
def test_an_implicit_prompt_ends_where_the_last_reply_starts(prompt):
    tokenizer = make_byte_tokenizer("{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}")
    replies = [f" Sure.\nIt comes to {number}." for number in (4, 5)]
    row = {"chosen": prompt + replies[0], "rejected": prompt + replies[1]}
    assert decode_scored([row], tokenizer) == [reply + "</s>" for reply in replies]


@pytest.mark.parametrize(
    ("prompt", "replies"), [("The sky is", [" blue.", " black."]), ("What is 2 plus 2?", [" It is 4.", " It is 5."])]
)
def test_without_markers_the_reply_starts_with_its_sentence_or_word(prompt, replies):
    row = {"chosen": prompt + replies[0], "rejected": prompt + replies[1]}
    assert decode_scored([row]) == [reply + "</s>" for reply in replies]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, "Look.<|im_end|>\nTwo.<|im_end|>\nYes.<|im_end|>\n"),
        ("qwen2_5", "Look.<|im_end|>\nTwo.<|im_end|>\nYes.<|im_end|>\n"),
        ("qwen3", "Look.<|im_end|>\nTwo.<|im_end|>\nYes.<|im_end|>\n"),  # drops the reasoning of earlier turns
        ("llama3_1", "Look.<|eot_id|>Two.<|eot_id|>Yes.<|eot_id|>"),
    ],
)
def test_tool_results_and_user_turns_are_context(name, expected):
    assert decode_scored([WITH_TOOL], make_byte_tokenizer(read_template(name) if name else CHATML))[0] == expected


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_templates_that_move_or_drop_the_text_beside_a_tool_call(name):
    call = {"tool_calls": [{"type": "function", "function": {"name": "count", "arguments": {"x": "Y"}}}]}
    look, *rest = make_messages("a:Look.", "t:ZEBRA", "a:Two.")
    rows = Dataset.from_list([CHAT | {"chosen": [look | call, *rest]}])
    scored = decode_scored(rows, make_byte_tokenizer(read_template(name)))[0]
    assert ("count" in scored, "Y" in scored, "ZEBRA" in scored, "Two." in scored) == (True, True, False, True)


def test_a_template_that_ends_every_rendering():
    row = CHAT | {"chosen": make_messages("a:Two.", "u:Sure?", "a:Yes.")}
    assert decode_scored([row], make_byte_tokenizer(read_template("phi3")))[0] == "Two.<|end|>\nYes.<|end|>\n</s>"


def test_prompt_that_renders_differently_before_a_response_is_not_scored():
    source = "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ 'last:' if loop.last }}{{ m.content }}[/INST]"
    source += "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    assert decode_scored([CHAT], make_byte_tokenizer(source)) == ["Yes.</s>", "No.</s>"]


def test_turns_within_a_transcripts_response_are_context():
    row = make_pair("\n\nHuman: Hi.\n\nAssistant:", " Two.\n\nHuman: Sure?\n\nAssistant: Yes.", " No.")
    assert decode_scored([row]) == [" Two. Yes.</s>", " No.</s>"]


def test_a_user_turn_that_ends_a_transcript_is_context():
    row = make_pair("\n\nHuman: Hi.\n\nAssistant:", " Two.\n\nHuman: Thanks.", " No.")
    assert decode_scored([row])[0] == " Two."
    assert PairReader(as_chat=True).read_pair(row).chosen == make_messages("a:Two.", "u:Thanks.")


def test_a_list_of_text_parts_is_its_text():
    parts = [{"type": "text", "text": text} for text in ("Ye", "s.")]
    assert decode_scored([CHAT | {"chosen": [{"role": "assistant", "content": parts}]}]) == decode_scored([CHAT])


def test_what_the_template_leaves_out_is_refused():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    tokenizer = make_byte_tokenizer(read_template("phi3"))
    for row, what in ((CHAT | {"chosen": [call]}, "tool call"), (WITH_TOOL, "tool result")):
        with pytest.raises(DataError, match=f"pair 2: the chat template drops the {what}"):
            prepare_rows([CHAT, row], tokenizer)


def test_a_data_set_with_splits_is_refused():
    with pytest.raises(DataError, match=r"has the splits \['train'\]"):
        prepare_rows(DatasetDict(train=Dataset.from_list([CHAT])))


def test_context_follows_truncation():
    row = CHAT | {"chosen": make_messages("a:Look.", "t:ZEBRA", "a:Two.")}
    assert decode_scored([row], max_length=34)[0] == "Look.<|im_end|>\n"
    assert decode_scored([row], max_length=34, truncation_mode="keep_end")[0] == "k.<|im_end|>\nTwo.<|im_end|>\n"
    assert decode_scored([row], max_length=20, truncation_mode="keep_end")[0] == "Two.<|im_end|>\n"


@pytest.mark.parametrize("end", ["</s>", "</s>\n", "<|im_end|>", "<|im_end|>\n"])
def test_templated_text_gets_no_second_end_token(end):
    assert decode_scored([make_pair("A", "B" + end, "C")]) == ["B" + end, "C</s>"]
    assert decode_scored([CHAT | {"chosen": make_messages("a:B" + end)}])[0] == "B<|im_end|>\n"


def test_templated_text_gets_no_second_start_token():
    ours, _ = prepare_rows(
        [make_pair("<s>A", "B", "C"), make_pair("A", "B", "C")], make_byte_tokenizer(post_processor="<s> $A")
    )
    assert [ids.count(0) for ids in ours["prompt_ids"]] == [1, 1]


def test_a_tokenizer_that_appends_its_end_token():
    assert decode_scored([make_pair("A", "B", "C")], make_byte_tokenizer(post_processor="<s> $A </s>")) == [
        "B</s>",
        "C</s>",
    ]


def test_a_templates_refusal_names_the_pair():
    with pytest.raises(DataError, match=r"train data set, pair 2: the chat template .* System role"):
        prepare_rows(
            [CHAT, CHAT | {"prompt": make_messages("s:A", "u:B")}], make_byte_tokenizer(read_template("gemma"))
        )


LENGTHS = [
    make_pair("1", "a", "b"),
    make_pair("123456", "a", "b"),
    make_pair("1", "abcdefg", "b"),
    make_pair("123", "abcd", "abce"),
]
REPORT = "Of the 4 train pairs, max_length=6 drops 1 whose prompt fills it and cuts 2. The cut makes the two "
REPORT += "responses equal in 1 of them."


@pytest.mark.parametrize("streaming", [False, True])
def test_max_length_is_reported(streaming):
    dataset = Dataset.from_list([row | {"id": index} for index, row in enumerate(LENGTHS)])
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    kept, report = prepare_rows(dataset, truncation=Truncation(6))
    assert ([row["id"] for row in kept], report) == ([0, 2, 3], REPORT)
    assert [row["id"] for row in prepare_rows(dataset, truncation=Truncation(1), keep_all=True)[0]] == [0, 1, 2, 3]
    assert (
        prepare_rows(dataset, truncation=Truncation(6, "keep_end"))[1] == "Of the 4 train pairs, max_length=6 cuts 3."
    )
    assert prepare_rows(dataset, truncation=Truncation(9))[1] is None
    with pytest.raises(DataError, match="max_length=1 leaves none of the 4 train pairs"):
        prepare_rows(dataset, truncation=Truncation(1))


def test_prepared_and_tokenized_data_pass_through():
    dataset = Dataset.from_list([WITH_TOOL | {"ref_chosen_logps": -1.5}, CHAT | {"ref_chosen_logps": -2.5}])
    once, _ = prepare_rows(dataset.select([1, 0]).with_format("torch"))
    assert once.select_columns(dataset.column_names).to_list() == dataset.to_list()[::-1]
    assert prepare_rows(once)[0].to_list() == once.to_list()
    only_tokens = once.remove_columns(list(CHAT))
    assert prepare_rows(only_tokens)[0].to_list() == only_tokens.to_list()


@pytest.mark.parametrize(("cached", "streaming"), [(True, False), (False, True)])
def test_the_trainer_scores_only_the_replies_and_reports_once(tmp_path, caplog, cached, streaming):
    tokenizer, rows = make_byte_tokenizer(), [CHAT | {"chosen": make_messages("a:Look.", "t:ZEBRA", "a:Two.")}]
    model, reference = (make_model(vocab_size=len(tokenizer)) for _ in range(2))
    ids = tokenizer.apply_chat_template(rows[0]["prompt"] + rows[0]["chosen"], return_tensors="pt")["input_ids"]
    logps = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].detach()
    start = len(tokenizer.apply_chat_template(CHAT["prompt"], add_generation_prompt=True)["input_ids"]) - 1
    expected = logps[start : start + 7].sum() + logps[-6:].sum()

    pairs = Dataset.from_list([*rows, CHAT | {"prompt": make_messages("u:" + "long " * 20)}])
    pairs = pairs.to_iterable_dataset() if streaming else pairs
    settings = {"max_length": 80, "max_steps": 1, "precompute_ref_log_probs": cached}
    trainer = make_trainer(
        tmp_path, model, reference, pairs=pairs, trainer_options={"processing_class": tokenizer}, **settings
    )
    trainer.train()
    assert_close(logged(trainer, "logps/chosen") + logged(trainer, "rewards/chosen"), [expected.item(), 0.0])
    for _ in range(2):
        trainer.evaluate(pairs)
    reports = [record.message for record in caplog.records if "max_length" in record.message]
    assert reports == [
        f"Of the 2 {name} pairs, max_length=80 drops 1 whose prompt fills it." for name in ("train", "eval")
    ]


def test_qwen3_tool_calls_give_different_tokens():
    chosen, rejected = ([make_call_message({"unit": unit}), *make_messages("t:7", "a:Seven.")] for unit in ("km", "kg"))
    texts = decode_scored([CHAT | {"chosen": chosen, "rejected": rejected}], make_template_tokenizer("qwen3"))
    call = '<tool_call>\n{"name": "convert", "arguments": {"unit": "%s"}}\n</tool_call><|im_end|>\n'
    assert texts == [call % unit + "<think>\n\n</think>\n\nSeven.<|im_end|>\n" for unit in ("km", "kg")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("glm4moe", "Yes.", "Yes.<|user|>"),
        ("deepseek_r1_distill", "<think>\nAdd.\n</think>\n\nYes.", "Add.\n</think>\n\nYes."),
        ("gemma4", "<|channel>thought\nAdd.\n<channel|>Yes.", "Add.\n<channel|>Yes.<turn|>"),
    ],
)
def test_training_variant_is_reported_once_and_not_saved(caplog, name, content, expected):
    tokenizer = make_template_tokenizer(name)
    assert expected in decode_scored([CHAT | {"chosen": make_messages(f"a:{content}")}] * 3, tokenizer)[0]
    assert sum("training variant" in record.message for record in caplog.records) == 1
    assert tokenizer.chat_template == read_template(name)


def test_training_variant_does_not_affect_other_rows():
    plain = CHAT | {"prompt": make_messages("u:A", "a:B", "u:C")}
    reasoned = CHAT | {"prompt": make_messages("u:A", "a:<think>Add.</think>B", "u:C")}
    tokenizer = make_template_tokenizer("qwen3")
    first, second = prepare_rows([reasoned, plain], tokenizer)[0]["prompt_ids"]
    assert "Add." in tokenizer.decode(first)
    assert [second] == get_trl_ids([plain], tokenizer)["prompt_ids"]


@pytest.mark.parametrize(
    ("source", "row", "message"),
    [
        # The dropped text also occurs in another message, so a substring search would find it.
        (read_template("mistral_nemo"), CHAT | {"prompt": make_messages("s:Hi.", "u:Hi.")}, "the system message 'Hi.'"),
        (CHATML.replace("m.content", "m.content[:12]"), CHAT | {"chosen": make_messages("a:" + "x" * 13)}, "drops"),
        (CHATML, CHAT | {"tools": [{"function": {"name": "user"}}]}, "drops the 'tools' entry 'user'"),
        (CHATML.replace("<|im_end|>", ""), CHAT, "no stop token"),
        (CHATML.replace("in messages", "in messages | reverse"), CHAT, "out of order|no stop token"),
        (
            CHATML.replace("m.tool_calls | tojson", "m.tool_calls[0].function.name"),
            CHAT | {"chosen": [make_call_message({"amount": 7})]},
            "drops the tool call argument 'amount'",
        ),
        (read_template("qwen2_5"), CHAT | {"chosen": [make_call_message('{"unit": ')]}, "unparsed tool call arguments"),
        (None, CHAT, "no chat template"),
    ],
    ids=range(8),
)
def test_invariant_violation_names_the_cause(source, row, message):
    with pytest.raises(DataError, match=f"pair 1: .*({message})"):
        prepare_rows([row], make_byte_tokenizer(source))


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5", "llama3_1"])
def test_empty_messages_keep_their_boundaries(name):
    call = make_call_message({})
    row = CHAT | {"chosen": [call, *make_messages("t:", "a:", "u:", "a:Yes.")], "rejected": make_messages("a:")}
    chosen, rejected = decode_scored([row], make_template_tokenizer(name))
    assert ("convert" in chosen, "Yes." in chosen, "user" in chosen, "ipython" in chosen) == (True, True, False, False)
    assert rejected.rstrip().endswith(("<|im_end|>", "<|return|>", "<turn|>", "<|eot_id|>"))


ARGUMENTS = [
    {"unit": "é", "x": 0.3},
    {"y": None, "z": {"a": [1, 2.0]}},
    {"x": 0.1234567890123456, "n": 2**70},
    {"x": 2},
]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_arguments_arrive_as_written(tmp_path, encode, streaming):
    rows = [CHAT | {"chosen": [make_call_message(encode(arguments))]} for arguments in ARGUMENTS]
    pairs = load_pairs(write_jsonl(tmp_path / "a.jsonl", rows), "train", streaming=streaming)
    for text, arguments in zip(decode_scored(pairs, make_template_tokenizer("qwen2_5")), ARGUMENTS, strict=False):
        assert f'"arguments": {json.dumps(arguments, ensure_ascii=False)}}}' in text


@pytest.mark.parametrize("streaming", [False, True])
def test_arrow_structs_add_no_keys(streaming):
    rows = [
        CHAT
        | {
            "chosen": [make_call_message({key: 1})],
            "tools": [{"name": "f", "parameters": {"properties": {key: {"type": "integer"}}}}],
        }
        for key in ("days", "unit")
    ]
    dataset, tokenizer = Dataset.from_list(rows), make_template_tokenizer("qwen2_5")
    first = next(iter(prepare_rows(dataset.to_iterable_dataset() if streaming else dataset, tokenizer)[0]))
    text = tokenizer.decode(first["prompt_ids"] + first["chosen_ids"])
    assert (text.count("days"), text.count("unit"), text.count("null")) == (2, 0, 0)


def test_results_without_ids_keep_their_function_names():
    calls = [{"name": name, "arguments": {}} for name in ("first", "second")]
    row = CHAT | {"chosen": [{"role": "assistant", "tool_calls": calls}, *make_messages("t:1", "t:2", "a:3")]}
    tokenizer = make_template_tokenizer("gemma4")
    text = tokenizer.decode(prepare_rows([row], tokenizer)[0]["chosen_ids"][0])
    assert text.index("response:first") < text.index("response:second")


def test_rendered_message_count_is_linear(monkeypatch):
    tokenizer, counts = make_byte_tokenizer(), []
    apply = type(tokenizer).apply_chat_template

    def count_messages(self, messages, **options):
        counts.append(len(messages))
        return apply(self, messages, **options)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", count_messages)
    prepare_rows([CHAT | {"chosen": make_messages("a:Look.", "t:7") * 200}], tokenizer)
    assert sum(counts) < 10 * 400


PLAIN = make_pair("What is 3 times 4?", "It is 12.", "It is 7.")


def test_as_chat(tmp_path):
    with pytest.raises(DataError, match=r"pair 1: .*4\?It is.*as_chat=True.*as_chat=False"):
        prepare_rows([PLAIN], as_chat=None)
    assert decode_scored([PLAIN], as_chat=True)[0] == "It is 12.<|im_end|>\n"
    assert decode_scored([PLAIN], as_chat=False)[0] == "It is 12.</s>"
    assert decode_scored([PLAIN], make_byte_tokenizer(None), as_chat=None)[0] == "It is 12.</s>"
    path = write_jsonl(tmp_path / "a.jsonl", [PLAIN])
    for streaming in (False, True):
        pairs = load_pairs(path, "train", as_chat=False, streaming=streaming).shuffle(seed=0)
        assert decode_scored(pairs, as_chat=None)[0] == "It is 12.</s>"
        with pytest.raises(DataError, match="as_chat"):
            prepare_rows(load_pairs(path, "train", streaming=streaming), as_chat=None)


@pytest.mark.parametrize(
    ("prompt", "as_chat"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", True),
        ("<\uff5cUser\uff5c>Hi<\uff5cAssistant\uff5c>", True),
        ("[INST] Hi [/INST]", None),
        ("User: Hi\nAssistant:", None),
        ("Hi\n", None),
    ],
)
def test_formatted_text_is_unchanged(prompt, as_chat):
    assert decode_scored([make_pair(prompt, "Yes.", "No.")], as_chat=as_chat) == ["Yes.</s>", "No.</s>"]


def test_tokens_do_not_depend_on_other_rows():
    rows = [make_pair("Say so.", "Say so. Yes.", "Say so. No."), PLAIN]
    assert decode_scored(rows)[0] == decode_scored(rows[:1])[0] == " Yes.</s>"


def test_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer(chat_template=CHATML.replace("<|im_end|>", "</s>"))
    assert decode_scored([WITH_TOOL], tokenizer)[0] == "Look.</s>Two.</s>Yes.</s>"

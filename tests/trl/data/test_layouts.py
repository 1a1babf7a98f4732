"""Each published layout gives the same prompt and responses, or a message."""

import pytest

from rpo_kernels.trl import DataError
from rpo_kernels.trl.data.layouts import PairReader

from .support import make_messages, make_pair, to_sharegpt

ASK, YES, NO = make_messages("u:Is it so?"), make_messages("a:Yes."), make_messages("a:No.")
REPLIES = {"chosen": "Yes.", "rejected": "No."}
SYSTEM, EARLIER = make_messages("s:Be brief."), make_messages("u:Hi.", "a:Hello.")


def read_pair(row, as_chat=True):
    return PairReader(as_chat).read_pair(row)


def make_transcripts(start, chosen=" Yes.", rejected=" No."):
    return {"chosen": start + chosen, "rejected": start + rejected}


CHATS = {
    "explicit": (make_pair(ASK, YES, NO), ASK),
    "text": (make_pair("Is it so?", "Yes.", "No."), ASK),
    "text_prompt": (make_pair("Is it so?", YES, NO), ASK),
    "text_responses": (make_pair(ASK, "Yes.", "No."), ASK),
    "implicit": (make_transcripts(EARLIER + ASK, YES, NO), EARLIER + ASK),
    "ultrafeedback": (make_pair("Is it so?", ASK + YES, ASK + NO, messages=ASK + YES), ASK),
    "first_turn_as_prompt": (make_pair("Hi.", EARLIER + ASK + YES, EARLIER + ASK + NO), EARLIER + ASK),
    "repeated": (make_pair(ASK, ASK + YES, ASK + NO), ASK),
    "repeated_without_system": (make_pair(SYSTEM + ASK, ASK + YES, ASK + NO), SYSTEM + ASK),
    "repeated_with_system": (make_pair(ASK, SYSTEM + ASK + YES, SYSTEM + ASK + NO), SYSTEM + ASK),
    "repeated_in_one": (make_pair(ASK, ASK + YES, NO), ASK),
    "conversation_runs_on": ({"conversations": ASK + YES, **REPLIES}, ASK),
    "conversation_is_chosen": ({"messages": ASK + YES, **make_transcripts(ASK, YES, NO)}, ASK),
    "sharegpt": (
        {"conversations": to_sharegpt(ASK), "chosen": to_sharegpt(YES)[0], "rejected": to_sharegpt(NO)[0]},
        ASK,
    ),
    "sharegpt_whole": (make_transcripts(to_sharegpt(SYSTEM + ASK), to_sharegpt(YES), to_sharegpt(NO)), SYSTEM + ASK),
    "messages": ({"messages": ASK, "chosen": YES[0], "rejected": NO[0]}, ASK),
    "alpaca": (
        {"instruction": "Add.", "input": "1", "system": "Be brief.", "history": [["Hi.", "Hello."]], **REPLIES},
        SYSTEM + EARLIER + make_messages("u:Add.\n1"),
    ),
    "alpaca_empty_fields": ({"instruction": "Is it so?", "input": "", "system": "", "history": [], **REPLIES}, ASK),
    "orca": ({"system": "Be brief.", "question": "Is it so?", **REPLIES}, SYSTEM + ASK),
    "orca_input": ({"system": "Be brief.", "input": "Is it so?", **REPLIES}, SYSTEM + ASK),
    "same_system_twice": (make_pair(SYSTEM + ASK, YES, NO, system="Be brief.", question="Is it so?"), SYSTEM + ASK),
    "input_that_occurs_by_chance": (make_pair("Add 1", "Yes.", "No.", input="1"), make_messages("u:Add 1\n1")),
    "openai": ({"input": {"messages": ASK}, "preferred_output": YES, "non_preferred_output": NO}, ASK),
    "question_names_a_later_turn": (
        make_transcripts(EARLIER + ASK, YES, NO) | {"prompt": "Hi.", "question": "Is it so?"},
        EARLIER + ASK,
    ),
    "messages_lead_up_to_prompt": (
        make_pair("Is it so?", YES, NO, messages=SYSTEM + EARLIER + ASK),
        SYSTEM + EARLIER + ASK,
    ),
    "messages_precede_text_prompt": (make_pair("Is it so?", "Yes.", "No.", messages=EARLIER), EARLIER + ASK),
    "messages_precede_prompt": (make_pair(ASK, YES, NO, messages=SYSTEM + EARLIER), SYSTEM + EARLIER + ASK),
    "messages_end_with_response": (make_pair("Is it so?", "Yes.", "No.", messages=EARLIER + ASK + YES), EARLIER + ASK),
    "context_list": ({"query": "Is it so?", "context": ["A.", "B."], **REPLIES}, make_messages("u:Is it so?\nA.\nB.")),
    "context": ({"question": "Is it so?", "context": "It is.", **REPLIES}, make_messages("u:Is it so?\nIt is.")),
    "null_fillers": (make_pair([ASK[0] | {"tool_calls": None}], YES, NO, system=None), ASK),
    "hh": (make_transcripts("\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Is it so?\n\nAssistant:"), EARLIER + ASK),
    "hh_stripped": (make_transcripts("Human: Is it so?\n\nAssistant:"), ASK),
    "hh_with_preamble": (make_transcripts("Be brief.\n\nHuman: Is it so?\n\nAssistant:"), SYSTEM + ASK),
    "hh_explicit": (make_pair("\n\nHuman: Is it so?\n\nAssistant:", " Yes.", " No."), ASK),
}


@pytest.mark.parametrize(("row", "prompt"), CHATS.values(), ids=CHATS)
def test_layouts_of_one_chat(row, prompt):
    assert read_pair(row) == (prompt, YES, NO)


def test_plain_text_keeps_every_part_once():
    row = make_pair("Add.", " 2", " 3", system="Be very brief.", input="1 and 1", history=[["Hi.", "Hello."]])
    prompt = "Be very brief.\n\nHi.\n\nHello.\n\nAdd.\n1 and 1"
    assert read_pair(row, as_chat=False) == read_pair(row | {"prompt": prompt}, as_chat=False) == (prompt, " 2", " 3")


def test_a_reply_may_quote_the_assistants_marker():
    replies = [f" It says:\n\nAssistant: {word}" for word in ("yes", "no")]
    row = make_transcripts("\n\nHuman: Write a script.\n\nAssistant:", *replies)
    assert read_pair(row, as_chat=False) == ("\n\nHuman: Write a script.\n\nAssistant:", *replies)
    assert read_pair(row) == (
        make_messages("u:Write a script."),
        *(make_messages(f"a:{reply.strip()}") for reply in replies),
    )
    cut_at_last_marker = make_pair(row["chosen"].removesuffix(" yes"), " yes", " no")
    assert read_pair(cut_at_last_marker) == read_pair(row)


def test_equal_conversations_keep_their_last_reply():
    assert read_pair(make_transcripts(EARLIER + ASK, YES, YES)) == (EARLIER + ASK, YES, YES)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (make_pair("Say hi", "Say hi!", "Say hi?"), ("Say hi", "!", "?")),
        (make_pair("Say hi", "Say hi!", "No."), ("Say hi", "Say hi!", "No.")),
        (make_pair("Hi", "Hi you", "Hi me"), ("Hi", "Hi you", "Hi me")),
    ],
)
def test_prompt_is_removed_if_both_responses_repeat_it(row, expected):
    assert read_pair(row, as_chat=False) == expected


def test_image_placeholders_become_parts():
    row = {"conversations": to_sharegpt(EARLIER + make_messages("u:<image>\nSame as <image>?")), **REPLIES}
    first, _, last = read_pair(row | {"images": ["a.png", "b.png"]}).prompt
    assert first["content"] == [{"type": "text", "text": "Hi."}]
    assert [part.get("text", part["type"]) for part in last["content"]] == ["image", "Same as ", "image", "?"]
    assert read_pair(row).prompt[-1]["content"] == "<image>\nSame as <image>?"
    with pytest.raises(DataError, match="2 <image> placeholders for 1 images"):
        read_pair(row | {"images": ["a.png"]})


def test_templated_text_is_not_turned_into_a_chat():
    row = make_pair("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Yes.<|im_end|>\n", "No.<|im_end|>\n")
    assert read_pair(row) == tuple(row.values())


@pytest.mark.parametrize("system", ["Be brief.", "<|im_start|>system\nBe brief.<|im_end|>\n"])
def test_a_templated_prompt_has_its_system_text_once(system):
    opening, rest = (
        "<|im_start|>system\nBe brief.<|im_end|>\n",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
    )
    assert read_pair(make_pair(opening + rest, "a", "b", system=system)).prompt == opening + rest
    assert read_pair(make_pair(rest, "a", "b", system=opening)).prompt == opening + rest


def test_sharegpt_tool_calls():
    call = [{"from": "function_call", "value": '{"name": "f", "arguments": {}}'}, {"from": "observation", "value": "7"}]
    calling, result = read_pair({"conversations": to_sharegpt(ASK) + call, **REPLIES}).prompt[1:]
    assert calling == make_messages("a:")[0] | {
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    }
    assert [result] == make_messages("t:7")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, r"needs the fields 'chosen' and 'rejected', and has \['prompt', 'comp"),
        ({"prompt": "a", "chosen": "b"}, "'rejected' is missing"),
        (make_pair("a", 42, "c"), "'chosen' must be text or a list of messages, not 42"),
        (make_pair(ASK, ["b"], NO), "not a message"),
        (make_pair(ASK, [{"role": "assistant", "content": None}], NO), "assistant message in 'chosen' must be text"),
        (make_pair([{"role": "user.", "content": "a"}], YES, NO), "the role 'user.'"),
        (make_pair(ASK, YES, []), "'rejected' has no message with the role 'assistant'"),
        (make_pair(SYSTEM + ASK, YES, NO, system="Talk like a pirate."), "'system' differs"),
        (make_pair("Is it so?", "b", "c", question="Is it not?"), "different prompts"),
        (make_pair("Why?", ASK + YES, ASK + NO), "lack the prompt 'Why"),
        (make_pair(make_messages("u:Why?"), ASK + YES, ASK + NO), "start differently from the prompt"),
        ({"chosen": ASK + YES, "rejected": make_messages("u:Why?") + NO}, "same user message"),
        (make_pair("a", "b", "c", history=["Hi."]), "'history' must hold"),
        ({"conversations": ASK + make_messages("a:Maybe."), **REPLIES}, "neither of the two responses"),
        (
            {"messages": ASK + make_messages("a:Maybe."), **make_transcripts(ASK, YES, NO)},
            "neither of the two responses",
        ),
        (make_pair(None, "Yes.", "No."), "its prompt is missing"),
        (make_pair("Is it so?", YES, NO, messages=make_messages("u:Why?")), "'messages' ends with a user message"),
        (make_pair(ASK, [{"role": "assistant", "tool_calls": [{"function": {}}]}], NO), "has no 'name'"),
        (REPLIES, "needs a field 'prompt', or responses"),
        ({"problem": "What is 1 + 1?", "chosen": "It is 2.", "rejected": "It is 3."}, "If 'problem' is the prompt"),
        (make_transcripts("The sky is"), "convert its text to messages"),
    ],
)
def test_invalid_or_ambiguous_row_raises(row, message):
    with pytest.raises(DataError, match=message):
        read_pair(row)

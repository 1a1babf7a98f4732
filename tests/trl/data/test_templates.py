"""Cross every chat template that TRL ships with generated conversations, for RPO, SFT and KTO.

Each piece of a conversation is a unique word, so the decoded tokens show whether it is rendered and scored.
`pytest -rP` prints the counts.
"""

import itertools
import re
from collections import Counter
from functools import partial

from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from rpo_kernels.trl import DataError
from rpo_kernels.trl.data import PairCollator, Truncation, kto, preparation, sft
from rpo_kernels.trl.data.collator import UnpairedCollator
from rpo_kernels.trl.data.tokens import ExampleTokenizer

from .support import TEMPLATE_DIRECTORY, make_template_tokenizer, read_template

TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
# "prompt | response". s, u, a and t are roles. r has reasoning in a field and i in its content. c is a tool call, k one
# with reasoning, x one with text, y one with both, and p two parallel calls.
CONVERSATIONS = {
    "plain": "u|a",
    "system": "su|a",
    "several_turns": "uau|aua",
    "reasoning": "u|r",
    "inline_reasoning": "u|i",
    "earlier_reasoning": "uru|rur",
    "call": "u|c",
    "result": "u|ctcta",
    "result_in_prompt": "suct|a",
    "reasoning_and_call": "u|ktr",
    "text_and_call": "u|xta",
    "reasoning_text_and_call": "u|yta",
    "parallel_calls": "u|ptta",
}
TEXT_ONLY = {"plain", "system", "several_turns", "inline_reasoning"}
SINGLE_CALLS = {"call", "result", "result_in_prompt"}
# The conversations that each family's format can express.
REQUIRED = {
    r"qwen3(_v2|_5_.*think|_6.*)?": set(CONVERSATIONS),
    r"llama3(_1_v2)?": TEXT_ONLY,
    r"llama3_[12]": TEXT_ONLY | SINGLE_CALLS,  # One message is either text or one call, and has no reasoning field.
    r"gemma3": TEXT_ONLY,
    r"gemma4(_v\d+)?": set(CONVERSATIONS),
    r"gptoss": set(CONVERSATIONS) - {"parallel_calls"},  # Generation stops at the first call.
}
STOP_TOKEN = re.compile(
    r"(</s>|<\|im_end\|>|<\|eot(_id)?\|>|<\|(end|return|call|user|observation|END_OF_TURN_TOKEN)\|>|<end_of_\w+>"
    r"|<turn\|>|<\|tool_response>|</assistant>|<\|content_model_end_sampling\|>|<\uff5cend\u2581of\u2581sentence\uff5c>)"
)
HEADER = re.compile(r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|assistant\|>|\[/?INST\]|<\|turn>user")
REFUSAL_CAUSES = r"system message|reasoning|tool call|tool result|tool message|tools"


def generate_conversation(pattern):
    """Return the prompt, the response and the tools. Words with S must be scored, and words with N must not."""
    counter, sides = itertools.count(), []

    def make_word(is_scored):
        return f"{'S' if is_scored else 'N'}{next(counter)}word"

    def make_message(code, is_response):
        role = {"s": "system", "u": "user", "t": "tool"}.get(code, "assistant")
        is_scored = is_response and role == "assistant"
        message = {"role": role, "content": "" if code in "ckp" else make_word(is_scored)}
        if code in "rky":
            message["reasoning_content"] = make_word(is_scored)
        if code == "i":
            message["content"] = f"<think>\n{make_word(is_scored)}\n</think>\n\n{message['content']}"
        if code in "ckxyp":
            arguments = [{"unit": make_word(is_scored), "amount": 7} for _ in range(1 + (code == "p"))]
            functions = [{"name": "convert", "arguments": item} for item in arguments]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message

    for index, codes in enumerate(pattern.split("|")):
        sides.append([make_message(code, index == 1) for code in codes])
    properties = {
        "unit": {"type": "string", "description": "Unit."},
        "amount": {"type": "integer", "description": "N."},
    }
    function = {
        "name": "convert",
        "description": make_word(False),
        "parameters": {"type": "object", "properties": properties},
    }
    return *sides, [{"type": "function", "function": function}] if set(pattern) & set("ckxyp") else None


def tokenize_row(method, tokenizer, prompt, response, tools):
    """Return the ids of the prompt and the response, and which of them the trainer scores."""
    row = {"prompt": prompt, "completion": response, "tools": tools, "label": True}
    if method == "RPO":
        row = {
            "prompt": prompt,
            "chosen": response,
            "rejected": [{"role": "assistant", "content": "No."}],
            "tools": tools,
        }
    render_row, build_columns, collate = {
        "RPO": (preparation.render_pair, partial(preparation.build_columns, Truncation()), PairCollator(0)),
        "KTO": (kto.render_row, kto.build_columns, UnpairedCollator(0)),
        "SFT": (partial(sft.render_row, True, True), partial(sft.build_columns, True, True), None),
    }[method]
    columns = build_columns(row, tokenizer.tokenize_examples(render_row(tokenizer, row)))
    if collate is None:
        return columns["input_ids"], [label != -100 for label in columns["labels"]]
    batch = collate([row | columns])
    length = int(batch["attention_mask"][0].sum())
    return batch["input_ids"][0, :length].tolist(), batch["completion_mask"][0, :length].bool().tolist()


def decode_scored_runs(tokenizer, ids, mask):
    groups = itertools.groupby(zip(ids, mask, strict=True), lambda item: item[1])
    return [tokenizer.decode([token for token, _ in group]) for is_scored, group in groups if is_scored]


def assert_invariant(tokenizer, conversation, ids, mask):
    text, runs = tokenizer.decode(ids), decode_scored_runs(tokenizer, ids, mask)
    words = re.findall(r"[SN]\d+word", str(conversation))
    assert sorted(re.findall(r"[SN]\d+word", text)) == sorted(words)
    assert sorted(re.findall(r"[SN]\d+word", "".join(runs))) == sorted(word for word in words if word[0] == "S")
    stop_count = sum(bool(re.search(rf"{STOP_TOKEN.pattern}\s*\Z", run)) for run in runs)
    assert stop_count == sum(message["role"] == "assistant" for message in conversation[1])
    call_count = sum(len(message.get("tool_calls", ())) for message in conversation[1])
    assert "".join(runs).count("amount") == call_count <= "".join(runs).count("convert")
    assert not HEADER.search("".join(runs))


def check_template(name):
    """Return, for each trainer and conversation, None if the tokens are correct or else the refusal."""
    tokenizer, results = ExampleTokenizer(make_template_tokenizer(name)), {}
    sft_tokenizer = tokenizer
    if has_generation_markers(read_template(name)):  # `trl.SFTTrainer` replaces tags that are known to be wrong.
        source = get_training_chat_template(tokenizer.tokenizer, require_prefix_preservation=False)
        sft_tokenizer = ExampleTokenizer(tokenizer.tokenizer, chat_template=source) if source else tokenizer
    for (kind, pattern), method in itertools.product(CONVERSATIONS.items(), ("RPO", "SFT", "KTO")):
        conversation = generate_conversation(pattern)
        try:
            ids, mask = tokenize_row(method, sft_tokenizer if method == "SFT" else tokenizer, *conversation)
        except DataError as error:
            results[method, kind] = str(error)
        else:
            assert_invariant(tokenizer.tokenizer, conversation, ids, mask)
            results[method, kind] = None
    return results


def test_every_template_is_correct_or_refuses_by_name(subtests):
    counts = Counter()
    for name in TEMPLATE_NAMES:
        with subtests.test(name):
            results = check_template(name)
            required = next((kinds for pattern, kinds in REQUIRED.items() if re.fullmatch(pattern, name)), {"plain"})
            for (method, kind), refusal in results.items():
                counts[method, "refused" if refusal else "correct"] += 1
                assert not refusal or (kind not in required and re.search(REFUSAL_CAUSES, refusal)), (kind, refusal)
    print(f"{len(TEMPLATE_NAMES)} templates, {len(CONVERSATIONS)} conversations: {dict(counts)}")
    assert counts.total() == len(TEMPLATE_NAMES) * len(CONVERSATIONS) * 3

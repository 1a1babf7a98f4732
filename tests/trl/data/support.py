"""Build lossless tokenizers and short rows. All rows in these tests are model-labelled."""

import json
import re
from pathlib import Path

import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rpo_kernels.trl.data import PairCollator, Truncation, prepare_pairs

TEMPLATE_DIRECTORY = Path(trl.__file__).parent / "chat_templates"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|user|>", "<|assistant|>"]


def make_byte_tokenizer(chat_template=CHATML, post_processor="$A", added_tokens=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(list(added_tokens))
    special_tokens = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing(single=post_processor, special_tokens=special_tokens)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")


def make_template_tokenizer(name):
    """Make a tokenizer for one of TRL's templates, in which each control token and a blank line is one token."""
    source = read_template(name)
    tokens = set(re.findall(r"<[/|\uff5c]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]", source))
    return make_byte_tokenizer(source, added_tokens=[*sorted(tokens), "\n\n"])


def make_messages(*items):
    """Make messages from "u:text", with s, u, a or t for the role."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[item[0]], "content": item[2:]} for item in items]


def make_call_message(*arguments, **fields):
    calls = [{"type": "function", "function": {"name": "convert", "arguments": item}} for item in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def to_sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system", "tool": "observation"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


def make_pair(prompt, chosen, rejected, **fields):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **fields}


CHAT = make_pair(make_messages("u:Hi."), make_messages("a:Yes."), make_messages("a:No."))


def encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jsonl(rows))
    return str(path)


def prepare_rows(rows, tokenizer=None, truncation=None, as_chat=False, **options):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    tokenizer, truncation = tokenizer or make_byte_tokenizer(), truncation or Truncation()
    return prepare_pairs(dataset, tokenizer, truncation, name="train", as_chat=as_chat, **options)


def decode_scored(rows, tokenizer=None, as_chat=False, **collator_options):
    """Return the scored text of each chosen response, and then of each rejected one."""
    tokenizer = tokenizer or make_byte_tokenizer()
    batch = PairCollator(0, **collator_options)(list(prepare_rows(rows, tokenizer, as_chat=as_chat)[0]))
    masks = batch["completion_mask"].bool()
    return [tokenizer.decode(ids[mask]) for ids, mask in zip(batch["input_ids"], masks, strict=True)]

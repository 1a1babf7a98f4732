"""`load_pairs` on files as people save them."""

import bz2
import csv
import gzip
import io
import json
import os
import zipfile
from pathlib import Path

import pytest
from datasets import Dataset, IterableDataset
from PIL import Image

from rpo_kernels.trl import DataError, load_pairs
from rpo_kernels.trl.data import materialize_stream

from .support import (
    CHAT,
    decode_scored,
    encode_jsonl,
    make_byte_tokenizer,
    make_messages,
    make_pair,
    prepare_rows,
    write_jsonl,
)

AWKWARD = ["007", "1.50", "NA", "null", "true", '{"a": 1}', "[1]", "", " ¿x?\u2028 ", 'a,"b";\r\nc\n']
ROWS = [make_pair("2024-01-01", text, "1e3") for text in AWKWARD]


def format_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES.encode(),
    "lines.json": LINES.encode(),
    "windows.JSONL": LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "array.json": ("\n" + json.dumps(ROWS, indent=2)).encode("utf-8-sig"),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "quoted.csv": format_csv(ROWS, quoting=csv.QUOTE_ALL).encode(),
    "a [v2].jsonl.gz": gzip.compress(LINES.encode()),
    "a [v2].json.zip": make_zip(
        {"1.json": json.dumps(ROWS[:3]), "b/2.json": json.dumps(ROWS[3:]), "b/._2.json": "junk"}
    ),
    "a.csv": format_csv(ROWS).encode(),
    "excel.csv": (format_csv(ROWS, delimiter=";").replace("prompt", "Prompt") + ";;\r\n").encode("utf-8-sig"),
    "title.csv": ("Pairs, chosen by Bo,,\n,,\n\n" + format_csv(ROWS)).encode(),
    "sep.csv": ("sep=;\r\n" + format_csv(ROWS, delimiter=";")).encode("utf-8-sig"),
    "sep_and_title.csv": ("sep=^\nPairs\n" + format_csv(ROWS, delimiter="^")).encode(),
    "concatenated.csv": (format_csv(ROWS[:3]) + format_csv(ROWS[3:])).encode(),
    "a.tsv.bz2": bz2.compress(format_csv(ROWS, delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_text_arrives_as_it_was_written(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    for streaming in (False, True):
        assert list(load_pairs(tmp_path / name, "ignored", streaming=streaming)) == ROWS


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["pairs", "pairs [v2]"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_directory_has_splits(tmp_path, name, suffix, streaming):
    (directory := tmp_path / name).mkdir()
    for split, rows in {"train": ROWS[:4], "test": ROWS[4:]}.items():
        path = directory / f"{split}.{suffix}"
        write_jsonl(path, rows) if suffix == "jsonl" else Dataset.from_list(rows).to_parquet(
            path.open("wb", buffering=0)
        )
    pairs = load_pairs(str(directory), "test", streaming=streaming)
    assert isinstance(pairs, IterableDataset if streaming else Dataset)
    assert list(pairs) == ROWS[4:]
    with pytest.raises(DataError, match="validation"):
        load_pairs(str(directory), "validation", streaming=streaming)


def test_other_columns_survive(tmp_path):
    others = [
        {"ref_chosen_logps": -1, "ref_rejected_logps": -2.123456789012345, "id": "42", "meta": {"a": "1"}},
        {"ref_chosen_logps": -1.5, "ref_rejected_logps": -3.0, "id": 7, "meta": {"b": [2]}},
    ]
    rows = [ROWS[0] | each for each in others]
    pairs = load_pairs(write_jsonl(tmp_path / "a.jsonl", rows), "train")
    assert list(pairs) == rows
    assert pairs.cache_files, "ranks share cached reference log-probabilities through the data set's directory"
    (tmp_path / "a.csv").write_text(format_csv(rows))
    assert load_pairs(tmp_path / "a.csv", "train")["ref_chosen_logps"] == [-1.0, -1.5]
    orca = {"System": "Be brief.", "question": "Hi.", "chosen": "Yes.", "rejected": "No.", "ref_chosen_logps": -3}
    Dataset.from_list([orca | {"score": 3}]).to_parquet(tmp_path / "a.parquet")
    expected = CHAT | {"prompt": make_messages("s:Be brief.", "u:Hi."), "ref_chosen_logps": -3.0, "score": 3}
    for streaming in (False, True):
        assert list(load_pairs(tmp_path / "a.parquet", "train", as_chat=True, streaming=streaming)) == [expected]


def test_layouts_may_be_mixed_in_a_file(tmp_path):
    transcript = {side: f"\n\nHuman: Hi.\n\nAssistant: {CHAT[side][0]['content']}" for side in ("chosen", "rejected")}
    path = write_jsonl(
        tmp_path / "a.jsonl", [CHAT, {"instruction": "Hi.", "chosen": "Yes.", "rejected": "No."}, transcript]
    )
    assert list(load_pairs(path, "train", as_chat=True)) == [CHAT] * 3
    with pytest.raises(DataError, match=r"pair 2: plain text and messages are mixed.*as_chat"):
        load_pairs(path, "train")


def test_tool_calls_keep_their_own_arguments(tmp_path):
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"x": 0.3}, {"y": "42"})]
    rows = [
        CHAT | {"chosen": [{"role": "assistant", "tool_calls": call}, *make_messages("t:7", "a:7")]} for call in calls
    ]
    scored = decode_scored(load_pairs(write_jsonl(tmp_path / "a.jsonl", rows), "train"))
    assert scored[:2] == [f"{json.dumps(call)}<|im_end|>\n7<|im_end|>\n" for call in calls]


def test_openais_tools_are_kept(tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    row = {"input": {"messages": CHAT["prompt"], "tools": tools}, "preferred_output": CHAT["chosen"]}
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"non_preferred_output": CHAT["rejected"]}])
    assert list(load_pairs(path, "train")) == [CHAT | {"tools": tools}]


@pytest.mark.parametrize("order", [1, -1])
def test_only_some_implicit_prompts_have_markers(tmp_path, order):
    rows = [{"chosen": f"{prompt} blue.", "rejected": f"{prompt} red."} for prompt in ("It is", "Q: Which?\nA:")]
    pairs = load_pairs(write_jsonl(tmp_path / "a.jsonl", rows[::order]), "train")
    assert decode_scored(pairs) == [" blue.</s>"] * 2 + [" red.</s>"] * 2


def test_images_stay_with_their_pairs(tmp_path):
    parts = [{"type": "image"}, {"type": "text", "text": "42"}]
    prompt = [{"role": "user", "content": parts}]
    row = CHAT | {"prompt": prompt, "images": [Image.new("RGB", (3, 2))]}
    Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    (loaded,) = load_pairs(tmp_path / "a.parquet", "train")
    assert (loaded["prompt"], loaded["images"][0].size) == (prompt, (3, 2))


def test_token_ids_pass_through(tmp_path):
    rows = [{"prompt_ids": [7, 8], "chosen_ids": [9], "rejected_ids": [10, 11]}]
    assert list(load_pairs(write_jsonl(tmp_path / "a.jsonl", rows), "train")) == rows


def test_the_manuals_sample(monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[3])
    code = (root / "docs/data.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    exec(code, names := {})
    assert names["pairs"].column_names == list(CHAT)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zip", "a.parquet"])
def test_changed_file_is_not_served_from_a_cache(tmp_path, name):
    path = tmp_path / name
    for prompt in ("old", "new"):
        rows = [make_pair(prompt, " a", " b")]
        if name.endswith("parquet"):
            Dataset.from_list(rows).to_parquet(path)
        else:
            compress = {".gz": gzip.compress, ".zip": lambda data: make_zip({"a": data})}.get(path.suffix, bytes)
            path.write_bytes(compress(encode_jsonl(rows)))
        os.utime(path, (0, 0))
        assert list(pairs := load_pairs(path, "train")) == rows
        assert make_byte_tokenizer().decode(prepare_rows(pairs)[0]["prompt_ids"][0]) == prompt
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match="cannot be read"):
        load_pairs(path, "train")


def test_stream_has_the_same_rows_and_columns(tmp_path):
    late = {"tools": [{"name": "f"}], "digest": "007", "Context": "1e3"}
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT] * 150 + [CHAT | late])
    pairs, stream = (load_pairs(path, "train", streaming=streaming) for streaming in (False, True))
    assert pairs.column_names == stream.column_names
    assert list(pairs) == list(stream) == list(materialize_stream(stream))
    assert pairs[-1] == CHAT | late
    assert materialize_stream(IterableDataset.from_generator(lambda: iter([CHAT, CHAT | late])))[1] == CHAT | late


def test_stream_defers_late_errors(tmp_path):
    stream = load_pairs(write_jsonl(tmp_path / "a.jsonl", [CHAT] * 120 + [{"chosen": "a"}]), "train", streaming=True)
    with pytest.raises(DataError, match="pair 121: 'rejected' is missing"):
        list(stream)


def test_string_columns_survive_preparation(tmp_path):
    rows = [CHAT | {"digest": digest, "mixed": mixed} for digest, mixed in (("1e3", "42"), ("007", 42))]
    for streaming in (False, True):
        prepared, _ = prepare_rows(load_pairs(write_jsonl(tmp_path / "a.jsonl", rows), "train", streaming=streaming))
        assert [{name: row[name] for name in rows[0]} for row in prepared] == rows


def test_field_names_are_case_insensitive(tmp_path):
    row = {"Question": "Who won?", "Context": "Bo won.", "Chosen": " Bo.", "Rejected": " Al."}
    expected = make_pair("Who won?\nBo won.", " Bo.", " Al.", Context="Bo won.")
    assert list(load_pairs(write_jsonl(tmp_path / "a.jsonl", [row]), "train")) == [expected]
    assert prepare_rows([row])[0]["prompt_ids"][0] == prepare_rows([expected])[0]["prompt_ids"][0]


GOOD = json.dumps(make_pair("Say so.", "It is.", "It is not.")) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "There is no file"),
        ("a.xlsx", "x", "must end in one of"),
        ("a.jsonl", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", GOOD + "\n{oops\n", "line 3 is not valid JSON"),
        ("a.json", f"[\n{GOOD}{GOOD}]", "line 3 is not valid JSON"),
        ("a.jsonl", GOOD + "7\n", "pair 2 is 7"),
        ("a.jsonl", GOOD.replace("rejected", "chosen"), "'chosen' is given twice"),
        ("a.jsonl", GOOD + GOOD.replace("so", "\\ud83d"), "pair 2: the text has the unpaired surrogate"),
        ("a.jsonl", GOOD * 116 + GOOD.replace('"It is."', "null"), "pair 117: 'chosen' is missing or null"),
        ("a.jsonl", GOOD + GOOD.replace('"Say so."', "null"), "pair 2: its prompt is missing"),
        ("a.jsonl", GOOD.encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:30], "cannot be read"),
        ("a.parquet", GOOD, "cannot be read"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\nd,e\n", "line 3: it has 2 cells"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\nd,e,f,g\n", "line 3"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n,d,d\n", "pair 2: its prompt is missing"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\nTotal,,\n", "line 3: both responses are empty"),
        ("a.csv", "My pairs\na,b,c\n", "no header names the columns"),
        ("a.csv", "My pairs\nprompt,chosen,rejected\nd,e\n", "line 3: it has 2 cells"),
        ("a.jsonl", GOOD.replace("}", ', "x": ' + "[" * 65 + "]" * 65 + "}"), "pair 1: the nesting depth .* 64"),
        ("a.jsonl", GOOD.replace("}", ', "x": ' + "[" * 10**6 + "]" * 10**6 + "}"), "the nesting depth .* 64"),
        ("a.jsonl", json.dumps(CHAT | {"tools": "[" * 10**6}), "pair 1: the nesting depth .* 64"),
        ("a.csv", "prompt, chosen, rejected, Ref Chosen Logps\na, b, c, n/a", "pair 1: 'ref_chosen_logps'.* 'n/a'"),
        ("a.jsonl", json.dumps(CHAT | {"chat_template_kwargs": [1]}), "pair 1: 'chat_template_kwargs' must be"),
        ("a.csv", format_csv([make_pair(CHAT["prompt"], "a", "b")]), "'prompt' holds messages written as text"),
        ("a.csv", format_csv([CHAT]), "messages written as text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_gets_one_short_message(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(DataError, match=message) as raised:
        load_pairs(tmp_path / name, "train")
    assert name in str(raised.value)
    assert "\n" not in str(raised.value)

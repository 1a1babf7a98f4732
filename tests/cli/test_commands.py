"""The `rpo-kernels` command, on tiny models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rpo_kernels.cli import main
from rpo_kernels.cli.arguments import parse_arguments
from rpo_kernels.trl import RPOTrainer, load_pairs
from tests.small_models import small_model, small_vision_model
from tests.trl.support import make_model, make_pairs, make_tokenizer
from tests.trl.test_distributed import run_ranks

ROOT = Path(__file__).parents[2]
TEMPLATE = "{% for message in messages %}{{ message.content }} <eos> {% endfor %}"
INPUTS = "--model_name_or_path model --dataset_name pairs.jsonl"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("rpo_kernels.cli.arguments.has_fast_bfloat16", lambda: False)
    make_model().save_pretrained("model")
    make_tokenizer(chat_template=TEMPLATE).save_pretrained("model")
    make_pairs().to_json("pairs.jsonl")


def run_command(line):
    main(shlex.split(line))


def write_rows(path, *rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_training_arguments(directory):
    return torch.load(f"{directory}/training_args.bin", weights_only=False)


def load_adapter(directory):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), directory)


def test_preview_train_resume_score_and_merge(monkeypatch, capsys):
    run_command(f"preview {INPUTS}")
    assert "<eos>]]" in capsys.readouterr().out
    train = f"train {INPUTS} --eval_dataset_name pairs.jsonl --use_peft --max_steps 5 --output_dir"
    run_command(f"{train} unbroken")
    table = capsys.readouterr().out.split("Held-out rows:\n")[1].splitlines()
    assert table[0].split() == ["update", "reward", "margin", "reward", "accuracy", "chosen", "NLL"]
    assert float(table[1].split()[1]) == 0 < float(table[6].split()[1])
    assert Path("unbroken/evaluation.png").stat().st_size > 0
    args = read_training_arguments("unbroken")
    assert (args.learning_rate, args.bf16) == (5e-5, False)

    training_step = RPOTrainer.training_step

    def interrupt_third_update(trainer, *args, **kwargs):
        if trainer.state.global_step == 2:
            raise KeyboardInterrupt
        return training_step(trainer, *args, **kwargs)

    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="130"):
        patches.setattr(RPOTrainer, "training_step", interrupt_third_update)
        run_command(f"{train} adapter")
    run_command(f"{train} adapter --resume_from_checkpoint true")
    torch.testing.assert_close(load_adapter("adapter").state_dict(), load_adapter("unbroken").state_dict())
    assert read_training_arguments("adapter").eval_steps == 1

    run_command("score --model_name_or_path adapter --dataset_name pairs.jsonl --output adapter.jsonl")
    run_command("merge adapter --output_dir merged")
    flags = "--model_name_or_path merged --ref_model_name_or_path model --dataset_name pairs.jsonl"
    run_command(f"score {flags} --output merged.parquet")
    expected, actual = load_pairs("adapter.jsonl", "train"), Dataset.from_parquet("merged.parquet")
    assert all(expected["chosen_rewards"])
    for name in ("chosen_logps", "rejected_logps", "ref_chosen_logps", "chosen_rewards"):
        assert actual[name][:] == pytest.approx(expected[name][:], abs=1e-4)
    run_command("train --model_name_or_path model --dataset_name adapter.jsonl --max_steps 1")


def test_two_ranks_train_like_one_process(tmp_path):
    train = f"train --model_name_or_path {tmp_path}/model --dataset_name {tmp_path}/pairs.jsonl --use_peft --use_cpu"
    train += f" --eval_dataset_name {tmp_path}/pairs.jsonl --bf16 false --max_steps 2 --output_dir {tmp_path}"
    process = run_ranks("rpo_kernels", *shlex.split(f"{train}/two --per_device_train_batch_size 2"))
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Held-out rows:") == 1
    run_command(f"{train}/one --per_device_train_batch_size 4")
    actual, expected = (json.loads(Path(name, "eval_results.json").read_text()) for name in ("two", "one"))
    assert expected["eval_rewards/margins"] > 1e-4
    assert actual["eval_rewards/margins"] == pytest.approx(expected["eval_rewards/margins"], abs=1e-6)
    assert Path("two/evaluation.png").is_file()


@pytest.mark.parametrize(("model_type", "flags"), [("llama", "--lora_target_modules q_proj"), ("qwen3_moe", "")])
def test_a_resumed_adapter_keeps_its_targets(model_type, flags):
    small_model(model_type).save_pretrained("model")
    train = f"train {INPUTS} --use_peft --max_steps 2"
    run_command(f"{train} {flags} --output_dir unbroken")
    run_command(f"{train} --resume_from_checkpoint unbroken/checkpoint-1 --output_dir resumed")
    torch.testing.assert_close(*(load_file(f"{name}/adapter_model.safetensors") for name in ("resumed", "unbroken")))


def test_a_saved_adapter_continues_to_train():
    get_peft_model(make_model(), LoraConfig(init_lora_weights=False)).save_pretrained("first")
    config = Path("first/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "model"}))
    run_command("train --model_name_or_path first --dataset_name pairs.jsonl --use_peft --max_steps 1")
    before, after = (load_adapter(name).state_dict() for name in ("first", "outputs/rpo"))
    assert max((after[name] - before[name]).abs().max() for name in before) == pytest.approx(5e-5, rel=0.01)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_text", "qwen3_moe", "falcon_h1", "jamba"])
def test_the_default_adapter_trains_all_its_weights_and_merges(model_type, monkeypatch):
    monkeypatch.setattr("rpo_kernels.cli.models.AutoProcessor", AutoTokenizer)
    (small_vision_model if model_type == "gemma3" else small_model)(model_type).save_pretrained("model")
    run_command(f"train {INPUTS} --use_peft --max_steps 1")
    weights = load_file("outputs/rpo/adapter_model.safetensors")
    assert len(weights) >= 8
    assert [name for name, weight in weights.items() if not weight.any()] == []
    run_command("merge outputs/rpo --output_dir merged")


@pytest.mark.parametrize(
    ("trainer", "layout"), [("rpo", "pairs"), ("sft", "pairs"), ("kto", "pairs"), ("sft", "chat"), ("kto", "labeled")]
)
def test_each_trainer_previews_and_trains_a_whole_model(trainer, layout, capsys):
    for_layout = {
        "pairs": lambda pair, _: pair,
        "chat": lambda pair, _: {
            "conversations": [{"from": "human", "value": pair["prompt"]}, {"from": "gpt", "value": pair["chosen"]}]
        },
        "labeled": lambda pair, index: {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 2 > 0},
    }
    write_rows("rows.jsonl", *(for_layout[layout](pair, index) for index, pair in enumerate(make_pairs())))
    flags = f"--trainer {trainer} --model_name_or_path model --dataset_name rows.jsonl --as_chat"
    run_command(f"preview {flags}")
    assert capsys.readouterr().out.count("<eos>]]") == (6 if trainer == "rpo" else 3)
    run_command(f"train {flags} --eval_fraction 0.25 --max_steps 1 --learning_rate 1e-3")
    trained = AutoModelForCausalLM.from_pretrained(f"outputs/{trainer}")
    assert not torch.equal(trained.lm_head.weight, make_model().lm_head.weight)
    assert json.loads(Path(f"outputs/{trainer}/eval_results.json").read_text())["eval_loss"] > 0


def test_preview_marks_the_scored_tokens_and_needs_no_weights(capsys):
    Path("model/model.safetensors").unlink()
    first, second, third = make_tokenizer().convert_ids_to_tokens([5, 6, 7])
    short = {"prompt": f"{first} {first}", "chosen": f" {second}", "rejected": f" {third} {third} {third}"}
    write_rows("pairs.jsonl", short, short | {"prompt": " ".join([first] * 4)})
    run_command(f"preview {INPUTS} --max_length 4 --row_count 1")
    output = capsys.readouterr().out
    assert f"chosen: 4 tokens\n{first} {first}[[{second} <eos>]]\n" in output
    assert f"rejected: 6 tokens, of which max_length cuts 2\n{first} {first}[[{third} {third}]]\n" in output
    assert re.search(r"longest +8 +8 +8 +8\nmax_length=4 cuts 1 rows, and drops 1 ", output)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "not a command"),
        ("train", "--dataset_name is required"),
        (f"train {INPUTS} --lerning_rate 1", "Did you mean --learning_rate?"),
        (f"train {INPUTS} --eta x", "invalid float value"),
        (f"train {INPUTS} --eta -1", "eta"),
        (f"train {INPUTS} --trainer sft --eta 1", "--eta is not a setting"),
        (f"train {INPUTS} --trainer ppo", "--trainer must be"),
        (f"train {INPUTS} --config none", "zephyr-7b-beta"),
        (f"train {INPUTS} --config pairs.jsonl", "not valid YAML"),
        (f"train {INPUTS} --eval_strategy epoch", "--eval_dataset_name"),
        (f"train {INPUTS} --eval_fraction 2", "between 0 and 1"),
        (f"train {INPUTS} --resume_from_checkpoint true", "checkpoint"),
        (f"train {INPUTS} --resume_from_checkpoint model", "not a checkpoint"),
        (f"train {INPUTS} --max_length 1", "leaves none"),
        (f"train {INPUTS} --dataset_name null.jsonl", "pair 1: 'rejected' is missing or null"),
        (f"train {INPUTS} --dataset_name joined.jsonl", "as_chat"),
        (f"train {INPUTS} --model_name_or_path ./a/b/c", "cannot be read"),
        (f"score {INPUTS} --output scores.csv", ".jsonl or .parquet"),
        ("merge model --output_dir merged", "not an adapter"),
        ("merge model", "--output_dir"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_are_loaded(line, message):
    Path("model/model.safetensors").unlink()
    write_rows("null.jsonl", {"prompt": "a", "chosen": "b", "rejected": None})
    write_rows("joined.jsonl", {"prompt": "12?", "chosen": "It is", "rejected": "No"})
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{re.escape(message)}[^\n]*$"):
        run_command(line)


def test_a_merge_that_changes_the_model_is_refused():
    make_model(tie_word_embeddings=True).save_pretrained("tied")
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained("tied"), config).save_pretrained("adapter")
    make_tokenizer().save_pretrained("adapter")
    with pytest.raises(SystemExit, match="tied weights"):
        run_command("merge adapter --output_dir merged")
    assert not any(Path("merged").iterdir())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zephyr-7b-beta", ("sum", 0.005, 0.01)),
        ("zephyr-7b-gemma", ("sum", 0.005, 0.05)),
        ("zephyr-7b-gemma-mean", ("mean", 0.2, 0.5)),
    ],
)
def test_the_papers_configs(name, expected):
    args = parse_arguments("train", ["--config", name]).build_trainer_config()
    assert (args.sft_reduction, args.eta, args.beta, args.learning_rate) == (*expected, 5e-7)
    assert 8 * args.per_device_train_batch_size * args.gradient_accumulation_steps == 128


def test_flags_override_a_config_file():
    Path("run.yaml").write_text("trainer: kto\nlearning_rate: 5e-7\nbeta: 0.3\nfast_step: false")
    arguments = parse_arguments("train", ["--config", "run.yaml", "--beta", "0.2", "--deepspeed", "zero3"])
    assert Path(arguments.given.pop("deepspeed")).is_file()
    assert (arguments.trainer, arguments.given) == ("kto", {"learning_rate": 5e-7, "beta": 0.2, "fast_step": False})


def test_the_small_config_trains_on_the_sample():
    shutil.copytree(ROOT / "examples", "examples")
    run_command("train --config examples/configs/smollm2-lora.yaml --model_name_or_path model --max_steps 1")
    assert json.loads(Path("outputs/smollm2-rpo-lora/eval_results.json").read_text())["eval_sft_loss"] > 0
    run_command("train --model_name_or_path model --dataset_name examples/sample --max_steps 1 --eval_strategy no")
    assert not Path("outputs/rpo/eval_results.json").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_manuals_commands(page):
    shutil.copy("pairs.jsonl", "held_out.jsonl")
    manual = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", "")
    lines = re.findall(r"^ *rpo-kernels (.*?)(?: +#.*)?$", manual, re.MULTILINE)
    for line in lines:
        run_command(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"))
    assert not torch.equal(
        AutoModelForCausalLM.from_pretrained("merged").model.layers[0].self_attn.q_proj.weight,
        make_model().model.layers[0].self_attn.q_proj.weight,
    )


def test_help_imports_no_dependency_and_a_lazy_name_compiles():
    code = """
import sys, rpo_kernels, rpo_kernels.cli
rpo_kernels.cli.main(["train", "--help"])
assert "torch" not in sys.modules
import torch
call = lambda hidden, weight, labels: rpo_kernels.token_logprobs(hidden, weight, labels).logprobs
inputs = torch.randn(2, 3, 8), torch.randn(5, 8), torch.ones(2, 3, dtype=torch.int64)
torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs), call(*inputs))
"""
    assert "--eval_fraction" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)

"""Test splits, slices and lists of sources, on local files and on a mock of the Hub."""

import gzip
import hashlib
import json
from types import SimpleNamespace

import pytest
from datasets import Dataset, DatasetDict
from huggingface_hub.errors import RevisionNotFoundError
from PIL import Image

from rpo_kernels.trl import DataError, load_pairs
from rpo_kernels.trl.data.sources import files, hub

from .support import encode_jsonl, make_pair, write_jsonl

ROWS = [make_pair(f"2024-01-{index + 1:02}", "007", "1.50") for index in range(14)]
TRAIN, TEST = ROWS[:10], ROWS[10:]
SLICES = {
    "train[:80%]": TRAIN[:8],
    "train[80%:]": TRAIN[8:],
    "train[3:7]": TRAIN[3:7],
    "train[-2:] + train[:1]": TRAIN[-2:] + TRAIN[:1],
}
CARD = """---
configs:
- config_name: small
  data_files:
  - split: train_prefs
    path: data/a*
- config_name: large
  data_dir: data
---
"""


def write_files(directory, contents):
    for name, rows in contents.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(rows, str):
            path.write_text(rows)
        elif path.suffix in (".csv", ".parquet"):
            getattr(Dataset.from_list(rows), f"to_{path.suffix[1:]}")(path)
        else:
            path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(encode_jsonl(rows)))
    return directory


class MockHub:
    """Serve the directories in `revisions`, and download into the layout of the Hub's cache."""

    def __init__(self, directory):
        self.directory, self.revisions, self.error, self.downloads = directory, {}, None, []

    def add_revision(self, contents, revision=None):
        self.revisions[revision] = commit = hashlib.sha1(str(contents).encode()).hexdigest()
        write_files(self.directory / commit, contents)

    def dataset_info(self, repo_id, revision, timeout):
        if self.error:
            raise self.error
        if revision not in self.revisions:
            response = SimpleNamespace(status_code=404, headers={}, request=None)
            raise RevisionNotFoundError(f"Invalid rev id: {revision}", response=response)
        root = self.directory / self.revisions[revision]
        names = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        return SimpleNamespace(sha=root.name, siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download(self, repo_id, file_name, repo_type, revision):
        if self.error:
            raise self.error
        path = self.directory / "cache" / f"datasets--{repo_id.replace('/', '--')}" / "snapshots" / revision / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((self.directory / revision / file_name).read_bytes())
        self.downloads.append(file_name)
        return str(path)

    def open(self, url, mode):
        if self.error:
            raise self.error
        return (self.directory / url.partition("@")[2]).open(mode)


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch, tmp_path):
    mock = MockHub(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(mock.directory / "cache"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "HfApi", lambda: mock)
    monkeypatch.setattr(hub, "hf_hub_download", mock.download)
    monkeypatch.setattr(files, "HfFileSystem", lambda: mock)
    return mock


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["file", "list", "saved", "directory", "saved_dict", "hub"])
def test_slices_and_joins(tmp_path, mock_hub, kind, streaming):
    contents = {
        "train-1.jsonl.gz": TRAIN[:4],
        "train-2.parquet": TRAIN[4:6],
        "train-3.csv": TRAIN[6:],
        "test.json": TEST,
    }
    source = write_files(tmp_path / "data", contents)
    if kind == "file":
        source = write_jsonl(tmp_path / "a.jsonl", TRAIN)
    elif kind == "list":
        source = [source / name for name in list(contents)[:3]]
    elif kind == "hub":
        mock_hub.add_revision(contents)
        source = "team/pairs"
    elif kind != "directory":
        saved = DatasetDict(train=Dataset.from_list(TRAIN), test=Dataset.from_list(TEST))
        (saved["train"] if kind == "saved" else saved).save_to_disk(source := tmp_path / "saved")
    for split, expected in SLICES.items():
        assert list(load_pairs(source, split, streaming=streaming)) == expected
    if kind in ("file", "list", "saved"):
        with pytest.raises(DataError, match="joins different splits"):
            load_pairs(source, "train+test", streaming=streaming)
    else:
        assert list(load_pairs(source, "train[8:]+test[:50%]", streaming=streaming)) == ROWS[8:12]


@pytest.mark.parametrize(
    ("split", "message"),
    [("train[a:]", "invalid slice"), ("train[:120%]", "invalid slice"), ("train[50:]", "is empty")],
)
def test_invalid_slice(tmp_path, split, message):
    with pytest.raises(DataError, match=message):
        load_pairs(write_jsonl(tmp_path / "a.jsonl", TRAIN), split)


@pytest.mark.parametrize(
    "names",
    [
        ("Train.jsonl", "TEST.JSONL"),
        ("train/a.csv", "Test/b.jsonl"),
        ("myTrainSet.jsonl", "testset.jsonl"),
        ("latest_train.jsonl", "held-out.jsonl"),
        ("data/train-00000-of-00001.parquet", "extra_test.jsonl"),
    ],
)
def test_file_names_select_splits(tmp_path, caplog, names):
    others = {"stats.json": '{"count": 1}', "README.md": "Pairs.", "train.py": "", ".git/train.json": "", "a.csv.1": ""}
    directory = write_files(tmp_path / "test", dict(zip(names, (TRAIN, TEST), strict=True)) | others)
    assert [list(load_pairs(directory, split)) for split in ("train", "test")] == [TRAIN, TEST]
    assert "are not read: a.csv.1, stats.json" in caplog.text


@pytest.mark.parametrize("name", ["extra.jsonl", "train_test.jsonl", "test/train.jsonl", "train-2.xlsx", "train-2.txt"])
def test_ambiguous_or_unsupported_file_is_named(tmp_path, name):
    with pytest.raises(DataError, match=name):
        load_pairs(write_files(tmp_path / "data", {"train.jsonl": TRAIN, name: TEST}), "train")


def test_eval_beside_test_is_a_separate_split(tmp_path):
    directory = write_files(tmp_path / "data", {"eval.jsonl": TRAIN, "test.jsonl": TEST})
    assert [list(load_pairs(directory, split)) for split in ("eval", "test")] == [TRAIN, TEST]


def test_dataset_card_selects_files(tmp_path, mock_hub):
    contents = {"README.md": CARD, "data/a.jsonl": TRAIN, "data/b.jsonl": TEST}
    mock_hub.add_revision(contents)
    for source in (write_files(tmp_path / "data", contents), "team/pairs"):
        assert list(load_pairs(source, "train_prefs", config="small")) == TRAIN
        assert list(load_pairs(source, "train", config="large")) == ROWS
        with pytest.raises(DataError, match=r"config=None must be one of \['small', 'large'\]"):
            load_pairs(source, "train")


def test_image_directory_keeps_its_images(tmp_path):
    write_jsonl(tmp_path / "data/train/metadata.jsonl", [make_pair("Hi.", " a", " b", file_name="a.png")])
    Image.new("RGB", (3, 2)).save(tmp_path / "data/train/a.png")
    assert load_pairs(tmp_path / "data", "train")[0]["image"].size == (3, 2)


def test_revision(tmp_path, mock_hub):
    mock_hub.add_revision({"train.jsonl": TRAIN})
    mock_hub.add_revision({"train.jsonl": TEST}, "v1")
    path = write_jsonl(tmp_path / "a.jsonl", TRAIN)
    assert list(load_pairs("team/pairs", "train")) == TRAIN
    assert list(load_pairs([path, "team/pairs"], "train", revision="v1")) == ROWS
    for source, message in (("team/pairs", "Invalid rev id: v2"), (path, "only to a data set on the Hub")):
        with pytest.raises(DataError, match=message):
            load_pairs(source, "train", revision="v2")


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("is_offline_mode", [False, True])
def test_offline_after_one_download(monkeypatch, mock_hub, suffix, is_offline_mode):
    mock_hub.add_revision({f"train.{suffix}": TRAIN, f"test.{suffix}": TEST})
    assert list(load_pairs("team/pairs", "train")) == TRAIN
    assert mock_hub.downloads == [f"train.{suffix}"]
    mock_hub.error = ConnectionError("no route")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", is_offline_mode)
    for streaming in (False, True):
        assert list(load_pairs("team/pairs", "train", streaming=streaming)) == TRAIN
        with pytest.raises(DataError, match="no route"):
            load_pairs("team/pairs", "train+test", streaming=streaming)


@pytest.mark.parametrize("error", [ConnectionError("refused"), type("ReadTimeout", (Exception,), {})("timed out")])
def test_hub_error_names_the_cause(mock_hub, error):
    mock_hub.error = error
    with pytest.raises(DataError, match=f"team/pairs cannot be read: {type(error).__name__}: {error}"):
        load_pairs("team/pairs", "train")


def test_dataset_script_is_rejected(tmp_path, mock_hub):
    mock_hub.add_revision({"pairs.py": ""})
    for source in ("team/pairs", write_files(tmp_path / "pairs", {"pairs.py": ""})):
        with pytest.raises(DataError, match=r"script.*pairs\.py"):
            load_pairs(source, "train")


def test_remote_stream_rejects_a_late_column(mock_hub):
    mock_hub.add_revision({"train.json": json.dumps(TRAIN * 100 + [TRAIN[0] | {"source": "a"}])})
    stream = load_pairs("team/pairs", "train", streaming=True)
    with pytest.raises(DataError, match=r"pair 1001: 'source' is absent.*streaming=False"):
        list(stream)
    assert not mock_hub.downloads

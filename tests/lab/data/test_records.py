"""Records in JSONL, CSV, Parquet and data sets' folders give the text that they hold."""

import csv
import gzip
import json
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import transformers
from run_files import snapshot_of, summary_of

from tightfit.lab.data.batches import Encoding
from tightfit.lab.data.text import HubData, TextFile
from tightfit.lab.errors import UsageError
from tightfit.lab.parts import earlier_run
from tightfit.lab.runs.upgrade import Versions

pytestmark = pytest.mark.usefixtures("write_module")
TEXTS = ["Café, s'il vous plaît", "NA", "007", 'He said "no".\nThen; he left.']
RECORDS = [{"id": at, "text": text} for at, text in enumerate(TEXTS)]
TINY = "model=gpt model.depth=1 model.width=8 data.context=4 train.batch_size=2"


def write_jsonl(path, records=RECORDS, end="\n", encoding="utf-8"):
    lines = (json.dumps(record, ensure_ascii=False) + end for record in records)
    path.write_bytes("".join(lines).encode(encoding))


def write_csv(path, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([("id", "text"), *enumerate(TEXTS)])


def in_a_folder(write, name):
    return lambda path: (path.mkdir(), write(path / name))


def spelled(data):
    text = data.read()
    return "".join(text.characters[token] for token in text.tokens)


JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
FILES = {
    "a [1].jsonl": (write_jsonl, {}),
    "windows.JSONL": (lambda path: write_jsonl(path, end="\r\n", encoding="utf-8-sig"), {}),
    "a.jsonl.gz": (lambda path: path.write_bytes(gzip.compress(JSONL)), {}),
    "a.json": (lambda path: path.write_text(json.dumps(RECORDS, indent=1)), {}),
    "lines.json": (write_jsonl, {}),
    "excel.csv": (lambda path: write_csv(path, "utf-8-sig"), {}),
    "german.csv": (
        lambda path: write_csv(path, "cp1252", delimiter=";"),
        {"delimiter": ";", "encoding": "cp1252"},
    ),
    "a.tsv": (lambda path: write_csv(path, delimiter="\t"), {}),
    "a.parquet": (lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path), {}),
    "saved": (lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path), {}),
    "of_csv": (in_a_folder(write_csv, "train.csv"), {}),
    "of_jsonl": (in_a_folder(write_jsonl, "part.jsonl"), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_text(tmp_path, name):
    write, keys = FILES[name]
    write(tmp_path / name)
    expected = "".join(f"{text}\n\n" for text in TEXTS)
    assert spelled(TextFile(path=name, field="text", **keys)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"id": 1, "body": "a"}', "has no 'text'; its fields are 'id', 'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"id": 1}', "record 2 of a.jsonl has no 'text'"),
        ("a.jsonl", b'{"text": [{"role": "user"}]}', "record 1 of a.jsonl has a list"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ("a.jsonl", '{"text": "é"}'.encode("cp1252"), "not utf-8; set data.encoding"),
        ("a.jsonl", '{"text": "é"}'.encode("utf-16"), "not utf-8; set data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n"b"', "record 2 is not an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "record 1 of a.jsonl has .* half of a character"),
        ("a.json", b'[{"text": "a"},\n{"text": }]', "line 2 is not JSON"),
        ("a.json", b"[]", "it has no records"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "null characters .* utf-16-le"),
        ("a.csv", "text\na".encode("utf-16-le"), "null characters .* utf-16-le"),
        ("a.csv", "text\né".encode("cp1252"), "not utf-8; set data.encoding"),
        ("a.csv", b"id;text\n1;a", "if ';' separates them, set data.delimiter"),
        ("a.csv", b"text\nyes, and no\n", "more cells than the first"),
        ("a.csv", b"text\nyes\nyes, and no\n", "line 3"),
        ("a.tsv", b'text\n"Hello" she said\n', "line 2 of .*starts with a quote"),
        ("a.tsv", b'text\n"so\nthen\na "b" c\n', "line 4 of .*starts with a quote"),
        ("a.csv", b"id,text\n", "it has no records"),
        ("a.csv", b"id,text\n1,\n", "is blank"),
        ("a.parquet", b"text", "cannot read a.parquet"),
        ("a.txt", b"text", "not known to hold records"),
    ],
)
def test_a_file_that_cannot_be_used_is_one_line_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"^.*{message}.*$"):
        TextFile(path=name, field="text").read()


@pytest.mark.parametrize("path", ["set", "set/train.jsonl"])
def test_a_text_that_looks_like_a_date_keeps_its_spelling(tmp_path, path):
    dates = ["2024-01-02", "2024-01-02T03:04:05Z", "2024-01-02 03:04"]
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set" / "train.jsonl", [{"text": date} for date in dates])
    assert spelled(TextFile(path=path, field="text")).split("\n\n") == [*dates, ""]


def test_a_data_set_that_the_hub_cannot_give_is_one_line(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=r"^data\.path: cannot read owner/name: .*$"):
        HubData(path="owner/name", field="text").read()


def test_each_record_is_a_document_and_the_validation_split_is_kept_apart(tmp_path):
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set" / "train.jsonl", [{"text": "a a"}, {"text": " "}] * 9)
    write_jsonl(tmp_path / "set" / "test.jsonl", [{"text": "b b b"}, {"text": "b"}])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"$": 0, "a": 1, "b": 2}, "$"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$")
    beside = TextFile(path="set/train.jsonl", validation="set/test.jsonl", field="text", context=5)
    for data in HubData(path="set", field="text", context=5), beside:
        batches = data.load(1, 0, torch.device("cpu"), Encoding(tokenizer))
        ((inputs, targets),) = batches.validation()
        assert (inputs.tolist(), targets.tolist()) == ([[2, 2, 2, 0, 2]], [[2, 2, 0, 2, 0]])
        assert all(inputs.max() == 1 for inputs, _ in batches.training(0))
    with pytest.raises(UsageError, match="no split 'dev'; it has train, test"):
        HubData(path="set", field="text", validation="dev").read()


def test_records_are_not_taken_for_a_plain_text_but_a_stored_run_goes_on(
    start, tmp_path, monkeypatch
):
    write_jsonl(tmp_path / "a.jsonl")
    with pytest.raises(UsageError, match=r"set data\.field .* its fields are 'id', 'text'"):
        start(f"{TINY} data.path=a.jsonl")
    assert "{" not in snapshot_of(start(f"{TINY} data.path=a.jsonl data.field=text"))["labels"]
    shutil.rmtree(tmp_path / "run")

    with monkeypatch.context() as patch:
        patch.setattr(earlier_run, "Versions", lambda: Versions(rules=2))
        start(f"{TINY} data.path=a.jsonl", stop_in=2)
    assert summary_of(run := start("resume=run"))["status"] == "finished"
    assert "{" in snapshot_of(run)["labels"]

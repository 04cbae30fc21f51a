"""Texts and image folders, as people have them."""

import functools
import hashlib
import http.server
import io
import itertools
import sys
import threading
import tracemalloc
import unicodedata
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tightfit.lab.data import characters
from tightfit.lab.data import text as texts
from tightfit.lab.data.batches import Encoding
from tightfit.lab.data.characters import Text
from tightfit.lab.data.image_folder import ImageFolder
from tightfit.lab.data.text import Shakespeare, TextFile
from tightfit.lab.data.text_batches import TextBatches
from tightfit.lab.errors import UsageError

CLEAN = "Où est le café?\nLà-bas, señor.\n"
CPU = torch.device("cpu")


def read(tmp_path, content, **settings):
    (tmp_path / "text.txt").write_bytes(content)
    return TextFile(path=str(tmp_path / "text.txt"), **settings).read()


def spelled(text):
    return "".join(text.characters[token] for token in text.tokens.tolist())


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN.encode(), "utf-8"),
        (CLEAN.encode("utf-8-sig"), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (("\ufeff" + CLEAN).encode("utf-16-be"), "utf-16"),
        (unicodedata.normalize("NFD", CLEAN).encode(), "utf-8"),
        (CLEAN.encode("cp1252"), "cp1252"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        (("\ufeff" + CLEAN).encode("utf-32-be"), "utf-32"),
    ],
)
def test_a_text_gives_the_same_tokens_however_it_was_saved(tmp_path, content, encoding):
    text, distinct = read(tmp_path, content, encoding=encoding), sorted(set(CLEAN))
    assert text.characters == distinct
    assert text.tokens.tolist() == list(map(distinct.index, CLEAN))


@given(st.text("e\u0301\u0323\u00e9\r\n\ufeff\u1100\u1161\u11a8\u09c7\u09be🙂"), st.integers(1, 7))
def test_the_cuts_between_chunks_make_no_difference(text, chunk):
    lines = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    with mock.patch.object(characters, "_CHUNK_CHARACTERS", chunk):
        found = characters.tokenize("text", io.BytesIO(f"-{text}".encode()), "utf-8")
    assert spelled(found) == unicodedata.normalize("NFC", f"-{lines}")


@pytest.mark.parametrize("rare", ["", "".join(map(chr, range(0x4E00, 0x5000)))], ids=len)
def test_loading_takes_under_three_times_the_file(tmp_path, monkeypatch, rare):
    content = ("The quick brown fox. " * 400_000 + rare).encode()
    (path := tmp_path / "text.txt").write_bytes(content)
    monkeypatch.setattr(characters, "_CHUNK_CHARACTERS", 2**15)  # to the scale of this small file
    monkeypatch.setattr(sys, "maxunicode", 0xFFFF)
    tracemalloc.start()
    try:
        batches = TextFile(path=str(path)).load(4, 0, CPU)
        next(batches.training(0))
        assert tracemalloc.get_traced_memory()[1] < (2.4 if rare else 1.4) * len(content)
    finally:
        tracemalloc.stop()
    # Snapshots store the checksum of the tokens as bytes, or else as 32-bit numbers.
    tokens = TextFile(path=str(path)).read().tokens.astype(np.int32 if rare else np.uint8)
    assert batches.checksum == zlib.crc32(tokens)


@pytest.mark.parametrize("saved_as", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["\ufeff" + CLEAN, "\ufeff日本語", CLEAN, "plain"])
def test_a_wider_encoding_is_not_guessed(tmp_path, text, saved_as):
    with pytest.raises(
        UsageError, match=r"text.txt .*utf-8.*as UTF-8, or set data.encoding.*utf-16"
    ):
        read(tmp_path, text.encode(saved_as))


def test_the_byte_order_of_a_text_without_a_mark_is_not_guessed(tmp_path):
    with pytest.raises(UsageError, match=r"not utf-16 .* utf-16-le"):
        read(tmp_path, CLEAN.encode("utf-16-be"), encoding="utf-16")


def test_more_characters_than_a_byte_holds(tmp_path):
    wide = "".join(map(chr, range(0x4E00, 0x5000)))[::-1] + "🙂"
    assert spelled(read(tmp_path, wide.encode())) == wide


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (("plain\n" + CLEAN).encode("cp1252"), r"not utf-8 \(it has the bytes .*xf9 est.*cp1252"),
        ("plain".encode("utf-16-le"), "null characters .* utf-16-le"),
        (b"", "text.txt is empty"),
        ("\r\n".encode("utf-8-sig"), "text.txt is empty"),
        (CLEAN.encode(), "too short: it has 31 characters"),
    ],
)
def test_a_text_that_cannot_be_used_is_one_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"^.*{message}.*$"):
        TextBatches(read(tmp_path, content), 64, 0.1, 4, 0, CPU)


def test_a_wrong_path_or_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match="unknown text encoding 'ansi7'"):
        read(tmp_path, b"text", encoding="ansi7")
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UsageError, match=f"cannot read {path}"):
            TextFile(path=str(path)).read()


def test_the_default_text_is_at_hand():
    assert 'The "assert" statement' in spelled(TextFile().read())


@pytest.mark.parametrize("count", [46, 100, 203, 410])
def test_batches_keep_the_last_tenth_for_validation_and_repeat_nothing(count):
    text = Text("numbers", [""] * count, np.arange(count))
    served, cut = TextBatches(text, 8, 0.1, 4, 0, CPU), int(0.9 * count)
    epochs = [list(served.training(epoch)) for epoch in (0, 0, *range(1, 20))]
    for batches in epochs:
        inputs, targets = map(torch.stack, zip(*batches, strict=True))
        assert inputs.shape == (served.per_epoch, 4, 8)
        assert torch.equal(targets, inputs + 1)
        assert len(targets.unique()) == targets.numel()
        assert targets.max() < cut
    assert torch.equal(epochs[0][0][0], epochs[1][0][0])
    assert not torch.equal(epochs[0][0][0], epochs[2][0][0])
    held = torch.cat([targets.flatten() for _, targets in served.validation()])
    assert held.tolist() == list(range(cut + 1, count))


def test_shakespeare_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    (tmp_path / "right").write_bytes(CLEAN.encode())
    (tmp_path / "wrong").write_text("Sign in to this network")
    monkeypatch.setattr(texts, "SHAKESPEARE_SHA256", hashlib.sha256(CLEAN.encode()).hexdigest())
    settings = Shakespeare(root=str(tmp_path / "cache"), download=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:

        def load(name):
            url = f"http://127.0.0.1:{server.server_port}/{name}"
            monkeypatch.setattr(texts, "SHAKESPEARE_URL", url)
            return spelled(settings.read())

        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for name, message in (("wrong", "wrong checksum"), ("missing", "cannot download")):
                with pytest.raises(UsageError, match=f"{message}.*data.path"):
                    load(name)
            assert not (tmp_path / "cache").exists()
            assert load("right") == load("missing") == CLEAN
        finally:
            server.shutdown()


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (5, 5), (len(list(path.parent.iterdir())), 0, 0))).save(
        path, **options
    )


def folder(path, **settings):
    return ImageFolder(path=str(path), size=4, **settings).read()


def test_images_of_every_kind_become_the_colour_that_they_show(tmp_path, capsys):
    palette = Image.new("P", (3, 3), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    wide = Image.new("RGB", (90, 10), "red")
    wide.paste((0, 0, 200), (30, 0, 60, 10))
    kinds = {
        "a.PNG": (Image.new("L", (9, 31), 70), (70, 70, 70)),
        "b.png": (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        "c.png": (Image.fromarray(np.full((6, 6), 0x4040, np.uint16)), (64, 64, 64)),
        "d.gif": (palette, (10, 20, 30)),
        "e.JPG": (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        "f/nested.bmp": (wide, (0, 0, 200)),
    }
    for name, (image, _) in kinds.items():
        save(tmp_path / "Train" / "things" / name, image)
    save(tmp_path / "Train" / "zebras" / "1.png")
    save(tmp_path / "valid" / "zebras" / "1.png")
    for litter in (".DS_Store", "things/._a.PNG", "things/Thumbs.db", "things/notes.txt"):
        (tmp_path / "Train" / litter).write_text("litter")
    for litter in (".ipynb_checkpoints", "__MACOSX"):
        (tmp_path / "Train" / litter).mkdir()

    data = folder(tmp_path)
    assert data.labels == ["things", "zebras"]
    assert (data.train.labels.tolist(), data.validation.labels.tolist()) == ([0] * 6 + [1], [1])
    for pixels, (name, (_, colour)) in zip(data.train.images, kinds.items(), strict=False):
        assert (pixels.permute(1, 2, 0).int() - torch.tensor(colour)).abs().max() <= 2, name
    assert "skipping 1 files" in capsys.readouterr().out


def test_a_photograph_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    (exif := Image.Exif())[0x0112] = 6
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        save(tmp_path / name, upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert folder(tmp_path).train.images[0].permute(1, 2, 0).flatten().tolist() == list(range(48))


def test_without_a_validation_folder_a_share_of_each_class_is_held_out(tmp_path, run):
    for name, count in (("bus", 30), ("train", 10), ("test", 1)):  # classes, despite their names
        for index in range(count):
            save(tmp_path / "photos" / name / f"{index}.png")
    data = folder(tmp_path / "photos")
    assert data.validation.labels.tolist() == [0, 0, 0, 2]
    buses = torch.cat([s.images[s.labels == 0, 0, 0, 0] for s in (data.train, data.validation)])
    assert sorted(buses.tolist()) == list(range(30))
    path = f"data.path={tmp_path / 'photos'}"
    run_folder, _ = run("model=convnet", "data=image_folder", path, "data.size=8")
    assert torch.load(run_folder / "snapshot.pt")["labels"] == ["bus", "test", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("", "is not a folder"),
        ("1.png 2.png", "two or more classes"),
        ("a/1.png b/notes.txt", "b holds no images"),
        ("a/1.png b/1.png", "too few images"),
        ("a/1.png a/2.png b/empty.jpg", "b/empty.jpg: it is damaged"),
        ("a/1.png a/2.png b/cut.png", "b/cut.png: .*truncated"),
        ("train/a/1.png train/b/1.png val/c/1.png", "val/c is not a class of"),
        ("train/a/1.png train/b/1.png val/1.png", "val holds no images in class folders"),
    ],
)
def test_a_folder_that_cannot_be_used_is_one_line(tmp_path, files, message):
    for path in (tmp_path / "photos" / name for name in files.split()):
        save(path, Image.effect_noise((32, 32), 50), format="png")
        if path.stem in ("empty", "cut"):
            path.write_bytes(path.read_bytes()[: 300 * (path.stem == "cut")])
    with pytest.raises(UsageError, match=f"^.*{message}.*$"):
        folder(tmp_path / "photos")


def save_classes(root, splits):
    for split, name, number in itertools.product(splits, ("cats", "dogs"), range(5)):
        save(root / split / name / f"{number}.png")


@pytest.mark.parametrize("splits", ["train val", "Training Testing", "training_set test_set"])
def test_splits_under_the_usual_names_are_found(tmp_path, splits):
    save_classes(tmp_path, splits.split())
    training, validation, _, labels = folder(tmp_path)
    assert (len(training.labels), len(validation.labels), labels) == (10, 10, ["cats", "dogs"])


UNUSUAL_SPLITS = [
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("archive/train", "archive/val"),
    ("big", "small"),
]


@pytest.mark.parametrize(("train", "held"), UNUSUAL_SPLITS)
def test_splits_under_other_names_must_be_named(tmp_path, train, held):
    save_classes(tmp_path, [train, held])
    with pytest.raises(UsageError, match=r"would be read as the classes.* with data\.train="):
        folder(tmp_path)
    assert folder(tmp_path, train=train, validation=held).labels == ["cats", "dogs"]


@pytest.mark.parametrize(
    ("leaves", "train"),
    [
        ("pets/cats pets/dogs trees/oaks", "."),
        ("train/a/cats train/a/dogs train/b/cats train/b/dogs", "train"),
        ("train_images test_images", "."),
    ],
)
def test_what_may_be_splits_are_classes_only_if_the_user_says_so(tmp_path, leaves, train):
    for leaf, number in itertools.product(leaves.split(), range(5)):
        save(tmp_path / leaf / f"{number}.png")
    with pytest.raises(UsageError, match=f"would be read as the classes.*data.train={train}$"):
        folder(tmp_path)
    classes = sorted(entry.name for entry in (tmp_path / train).iterdir())
    assert folder(tmp_path, train=train).labels == classes


def test_a_class_may_keep_its_images_in_one_folder(tmp_path):
    for name, number in itertools.product(("cats", "dogs"), range(5)):
        save(tmp_path / name / "images" / f"{number}.png")
    assert folder(tmp_path).labels == ["cats", "dogs"]


@pytest.mark.parametrize(
    ("splits", "train", "held"),
    [
        *((f"{train} {held}", train, held) for train, held in UNUSUAL_SPLITS),
        ("all/big all/small", "all", ""),
        ("train unseen", "train", ""),
    ],
)
def test_a_stored_run_keeps_splits_that_are_now_refused(tmp_path, splits, train, held):
    for shade, (split, name, number) in enumerate(
        itertools.product(splits.split(), ("cats", "dogs"), range(5))
    ):
        save(tmp_path / split / name / f"{number}.png", Image.new("L", (4, 4), shade))
    had = ImageFolder(path=str(tmp_path), size=4, train=train, validation=held).load(2, 0, CPU)
    refused = ImageFolder(path=str(tmp_path), size=4)
    with pytest.raises(UsageError):
        refused.load(2, 0, CPU)
    stored = Encoding(checksum=had.checksum, labels=had.labels)
    assert refused.load(2, 0, CPU, stored).checksum == had.checksum


def test_a_named_training_folder_is_validated_on_the_folder_beside_it(tmp_path):
    save_classes(tmp_path, ["train_full", "train_small", "val"])
    assert len(folder(tmp_path, train="train_full").validation.labels) == 10
    assert len(folder(tmp_path, train="train_full", validation="").validation.labels) == 2
    assert len(folder(tmp_path / "val", train=".", validation=".").validation.labels) == 10


@pytest.mark.parametrize(("train", "held"), [("train", "unseen"), UNUSUAL_SPLITS[0]])
def test_an_unused_folder_with_the_same_classes_is_refused(tmp_path, train, held):
    save_classes(tmp_path, [train, held])
    with pytest.raises(UsageError, match=f"are also in {held};"):
        folder(tmp_path, train=train)
    assert len(folder(tmp_path, train=train, validation=held).validation.labels) == 10

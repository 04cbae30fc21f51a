"""`model=huggingface`, on tiny models that are saved as the hub's are."""

import pytest
import torch
from PIL import Image
from run_files import assert_same_run, rows_of, summary_of, weights_of
from tiny_pretrained import SIZES, TEXT, WORDS, save_language_model

from tightfit.lab import load_model
from tightfit.lab.errors import UsageError
from tightfit.lab.export.exporting import export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("write_module")]


def test_a_language_model_starts_from_its_weights_and_learns_under_a_plan(start):
    saved = save_language_model("llama")
    still = load_model(start(f"{TEXT} train.batch_size=4 optim.lr=1e-30", "still"))
    torch.testing.assert_close(still.state_dict(), saved.state_dict())

    overrides = f"{TEXT} train.batch_size=4 optim.lr=0.02 train.validate_every=1"
    plain, planned = start(overrides, "plain"), start(f"{overrides} ckpt=auto", stop_in=3)
    start("resume=run")
    assert_same_run(planned, plain, but=("time/", "memory/"))
    assert summary_of(planned)["val/loss"] < 0.8 * rows_of(planned)[0]["val/loss"]


def test_a_relative_folder_is_found_from_another_directory(start, tmp_path, monkeypatch):
    save_language_model("llama")
    run = start(f"{TEXT} train.batch_size=4", stop_in=2)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    load_model(run)
    start(f"resume={run}", stop_in=2)
    monkeypatch.chdir(tmp_path)
    assert summary_of(start("resume=run"))["status"] == "finished"


def test_a_model_that_sees_later_tokens_is_refused(start):
    save_language_model("bert")
    with pytest.raises(UsageError, match="looks at later tokens"):
        start(f"{TEXT} train.batch_size=4")


def test_a_classifier_gets_its_own_preprocessing_and_a_new_head(start, tmp_path):
    import transformers

    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=7, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained("saved")
    transformers.ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained("saved")
    for number in range(40):
        (folder := tmp_path / "photos" / ("red", "blue")[number % 2]).mkdir(0o755, True, True)
        Image.new("RGB", (40 + number, 30), folder.name).save(folder / f"{number}.png")
    run = start(
        "model=huggingface model.name=saved data=image_folder data.path=photos "
        "train.batch_size=8 optim.lr=0.01"
    )
    assert summary_of(run)["val/accuracy"] == 1
    assert load_model(run)(torch.zeros(1, 3, 12, 12)).logits.shape == (1, 2)
    export(str(run), tmp_path / "out")
    classify = transformers.pipeline("image-classification", "out", device="cpu")
    assert classify(Image.new("RGB", (30, 30), "red"))[0]["label"] == "red"


def test_no_steps_score_the_saved_model_and_store_no_weights(start):
    saved = save_language_model("llama")
    run = start(f"{TEXT} train.batch_size=4 train.max_steps=0 data.context=16")
    words = ("the quick brown fox jumps over the lazy dog . " * 9).split()
    held_out = torch.tensor([[WORDS.index(word) for word in words[81:]]])
    expected = saved.eval()(held_out, labels=held_out).loss.item()
    assert summary_of(run)["val/loss"] == pytest.approx(expected)
    assert (summary_of(run)["status"], rows_of(run)[0]["step"]) == ("finished", 0)
    assert not list(run.glob("*.pt"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_and_stores_the_adapters_alone(start, family):
    saved = save_language_model(family)
    overrides = f"{TEXT} train.batch_size=4 optim.lr=0.02 lora.rank=2 precision.weights=int8"
    unbroken, resumed = start(overrides, "unbroken"), start(overrides, stop_in=3)
    start("resume=run")
    assert_same_run(resumed, unbroken)
    assert all(".lora_" in name for name in weights_of(resumed))
    assert all(weight.any() for weight in weights_of(resumed).values())
    scored = start("evaluate=run", "scored")
    assert summary_of(scored)["val/loss"] == summary_of(resumed)["val/loss"]

    loaded = load_model(resumed).state_dict()
    base = {k.replace("base_layer.", ""): x for k, x in loaded.items() if ".lora_" not in k}
    torch.testing.assert_close(base, saved.state_dict(), rtol=0, atol=0)
    save_language_model(family)
    with pytest.raises(UsageError, match="the model beneath them has changed"):
        start("evaluate=run", "other")


def test_adapters_on_a_trained_run_keep_its_weights(start):
    save_language_model("llama")
    first = start(f"{TEXT} train.batch_size=4 optim.lr=0.02", "first")
    loaded = load_model(start("init=first lora.rank=2 lora.layers=q_proj")).state_dict()
    base = {k.replace("base_layer.", ""): x for k, x in loaded.items() if ".lora_" not in k}
    torch.testing.assert_close(base, weights_of(first), rtol=0, atol=0)
    assert len(loaded) == len(base) + 2 * SIZES["num_hidden_layers"]

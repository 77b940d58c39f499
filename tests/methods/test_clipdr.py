import copy
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from drbench.errors import InputError
from drbench.training.pretrained import method_files
from drbench_methods import Task
from drbench_methods.clip_text import TORCH_NAMES, TextTower, load_clip
from drbench_methods.clipdr import KERNEL, ClipDr, Smoothing, clipdr_loss
from support import assert_golden, f64, features_of, golden, plan, train_here

LAPTOP = {"profile": "laptop"}


def files_of(source):
    return method_files("clipdr", "text_weights", str(source), ClipDr.pretrained["text_weights"])


def write_config(folder, text=(), **model):
    text_config = {"width": 16, "heads": 2, "layers": 2, **dict(text)}
    config = {"model_cfg": {"embed_dim": 12, "quick_gelu": True, "text_cfg": text_config, **model}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny CLIP in open_clip's format."""
    (folder := tmp_path / "clip").mkdir()
    visual = {"visual.proj": torch.randn(16, 12), "visual.conv1.weight": torch.randn(16, 3, 16, 16)}
    text = TextTower(16, 2, 2, 12, 64, "gelu").state_dict()
    for theirs, ours in TORCH_NAMES.items():
        text = {name.replace(ours, theirs): tensor for name, tensor in text.items()}
    save_file({**text, **visual}, folder / "open_clip_model.safetensors")
    write_config(folder)
    return folder / "open_clip_model.safetensors"


@golden("clipdr", "loss")
def test_loss_matches_the_authors_code(case):
    similarities, grades = f64(case["inputs"]["logits"], grad=True), torch.tensor(case["inputs"]["labels"])
    terms = clipdr_loss(similarities, grades)
    for name, term in {**terms, "total": sum(terms.values())}.items():
        assert_golden(term, case["expected"][name])
    assert torch.autograd.gradcheck(lambda each: sum(clipdr_loss(each, grades).values()), similarities)


@golden("clipdr", "sms")
def test_smoothing_matches_the_authors_class(case):
    inputs, expected, smoothing = case["inputs"], case["expected"], Smoothing(5).double()
    smoothing.start_epoch(1)
    first = f64(inputs["epoch0_logits"])
    assert torch.equal(smoothing(first, torch.tensor(inputs["epoch0_labels"])), first)
    smoothing.start_epoch(2)
    assert_golden(f64(KERNEL), expected["kernel"])
    assert_golden(smoothing.smoothed(), [expected["smoothed_mean"], expected["smoothed_variance"]])
    assert_golden(
        smoothing(f64(inputs["epoch1_logits"]), torch.tensor(inputs["epoch1_labels"])), expected["calibrated"]
    )
    assert_golden(smoothing.running, [expected["running_mean_after"], expected["running_variance_after"]])


def test_the_rank_term():
    def terms(row, grade):
        return clipdr_loss(f64([row]), torch.tensor([grade]))

    assert_golden(torch.stack([terms([0] * 5, grade)["rank"] for grade in range(5)]) / math.log(5), [4, 5, 6, 5, 4])
    ordered, jumbled = terms([10, 20, 30, 20, 10], 2), terms([20, 10, 30, 10, 20], 2)
    assert ordered["rank"] < jumbled["rank"] / 100
    assert_golden(ordered["cross_entropy"], jumbled["cross_entropy"])


def test_the_kl_term_runs_down_the_columns():
    similarities, grades = torch.randn(4, 5).double(), torch.tensor([0, 1, 1, 3])
    kl = clipdr_loss(similarities, grades)["kl"]
    assert_golden(clipdr_loss(similarities + torch.eye(5)[1], grades)["kl"], kl)
    assert abs(clipdr_loss(similarities + torch.eye(4)[:, 1:2], grades)["kl"] - kl) > 0.01


def test_a_step_moves_the_prompts_and_the_backbone_but_not_the_tower():
    backbone, method = torch.nn.Linear(4, 8), ClipDr(Task(8, 5, stand_ins=True)).train()
    model = torch.nn.ModuleDict({"backbone": backbone, "method": method})
    before = copy.deepcopy(model.state_dict())
    sum(method.loss(features_of(backbone(torch.randn(5, 4))), torch.arange(5)).values()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    moved = {
        key.rpartition(".")[0] if key.endswith(("weight", "bias")) else key
        for key, value in model.state_dict().items()
        if not torch.equal(value, before[key])
    }
    assert moved == {"backbone", "method.project", "method.context", "method.grade_vectors"}


@pytest.mark.parametrize("smoothing", [False, True])
def test_predictions_use_raw_similarities_and_ignore_the_image_vectors_length(smoothing):
    method, features = (
        ClipDr(Task(8, 5, stand_ins=True), ClipDr.Config(smoothing=smoothing)),
        features_of(torch.randn(20, 8)),
    )
    before = method.eval().predict(features)
    for epoch in (1, 2):
        method.train().start_epoch(epoch)
        method.loss(features, torch.randperm(20) % 5)
    assert bool(method.smoothing.running[0].any()) == smoothing
    with torch.no_grad():
        for parameter in method.project.parameters():
            parameter *= 7
    torch.testing.assert_close(method.eval().predict(features).score, before.score)


@pytest.mark.hub
@golden("clip_text")
def test_the_default_tower_gives_the_embeddings_of_open_clip(case):
    tower = ClipDr(Task(8, 5, weights=files_of(ClipDr.Config().text_weights))).tower
    words = tower.token_embedding.weight
    embeddings = tower(words[torch.tensor(case["context"])], words[torch.tensor(case["endings"])])
    assert_golden(embeddings[:, ::16], case["embeddings"], atol=1e-4)
    assert tower.logit_scale.exp().item() == pytest.approx(100)


@pytest.mark.parametrize("length", [1, 3])
def test_sentences_that_are_encoded_together_equal_each_alone(length):
    tower, context, endings = TextTower(16, 2, 2, 12, 64, "gelu"), torch.randn(10, 16), torch.randn(4, length, 16)
    alone = [tower(context[:0], torch.cat([context, ending])[None]) for ending in endings]
    torch.testing.assert_close(tower(context, endings), torch.cat(alone))


@pytest.mark.parametrize(("file", "activation"), [("model.safetensors", "gelu"), ("pytorch_model.bin", "quick_gelu")])
def test_a_checkpoint_of_transformers_gives_that_librarys_embeddings(tmp_path, file, activation):
    from transformers import CLIPConfig, CLIPModel

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = {**sizes, "hidden_act": activation}, {**sizes, "patch_size": 16}
    clip = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)).eval()
    for parameter in clip.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    clip.save_pretrained(tmp_path)
    if file.endswith(".bin"):  # as older releases of transformers wrote it, which is how the hub has CLIP
        torch.save({**clip.state_dict(), "text_model.embeddings.position_ids": torch.arange(77)[None]}, tmp_path / file)
        (tmp_path / "model.safetensors").unlink()
    method = ClipDr(Task(16, 5, backbone="timm:vit_base_patch16_clip_224.openai", weights=files_of(tmp_path)))
    context, endings = torch.randint(1000, (10,)), torch.randint(1000, (5, 1))
    sentences = torch.tensor([[49406, *context, *ending, 269, 49407] + [0] * 63 for ending in endings])
    words = clip.text_model.embeddings.token_embedding
    expected = clip.text_projection(clip.text_model(input_ids=sentences).pooler_output)
    torch.testing.assert_close(method.tower(words(context), words(endings)), expected)
    assert method.tower.logit_scale == clip.logit_scale
    assert torch.equal(method.project.weight, clip.visual_projection.weight)


def test_the_image_encoder_cached_from_the_same_repository_is_not_taken_for_clip(monkeypatch):
    def cached(_repository, name):
        return name if name == "pytorch_model.bin" else None

    monkeypatch.setattr("drbench.training.pretrained.try_to_load_from_cache", cached)
    monkeypatch.setattr("drbench.training.pretrained.hf_hub_download", lambda _repository, name, **_: name)
    assert files_of(ClipDr.Config().text_weights)["text_weights"].name == "open_clip_model.safetensors"
    assert files_of("openai/clip-vit-base-patch16")["text_weights_config"].name == "config.json"


def test_the_config_chooses_the_activation(checkpoint):
    def embeddings(quick_gelu):
        write_config(checkpoint.parent, quick_gelu=quick_gelu)
        return load_clip(*files_of(checkpoint.parent).values())[0](torch.eye(16)[:3], torch.eye(16)[3:5, None])

    assert 1e-4 < (embeddings(True) - embeddings(False)).abs().max() < 0.1


def test_clips_own_image_tower_keeps_its_projection(checkpoint):
    def build(backbone):
        return ClipDr(Task(16, 5, backbone=backbone, weights=files_of(checkpoint.parent)))

    project = build("timm:vit_base_patch16_clip_quickgelu_224.openai").project
    assert torch.equal(project.weight, load_file(checkpoint)["visual.proj"].T) and project.weight.requires_grad
    with pytest.raises(ValueError, match="belongs to another CLIP model"):
        build("timm:vit_base_patch32_clip_quickgelu_224.openai")


def test_a_real_profile_trains_from_a_folder_and_smoke_says_random(places, checkpoint):
    [real] = train_here(places, "clipdr", f"clipdr.text_weights={checkpoint.parent}", "image_size=32", **LAPTOP)
    assert not any("tower" in name for name in load_file(real.weights_file))
    moved = checkpoint.parent.rename(checkpoint.parent.with_name("moved"))
    assert plan(places, "clipdr", f"text_weights={moved}", "image_size=32", **LAPTOP)[0].folder.is_done()
    assert plan(places, "clipdr")[0].spec.description.settings["text_weights"] == "random"


def test_a_real_profile_refuses_weights_that_are_absent_or_not_whole(places, checkpoint, tmp_path):
    def refusal(source):
        with pytest.raises(InputError) as raised:
            plan(places, "clipdr", f"text_weights={source}", **LAPTOP)
        return str(raised.value)

    assert "--set clipdr.text_weights=DIR" in refusal(tmp_path / "absent")
    assert "open_clip_config.json and open_clip_model.safetensors" in refusal(tmp_path)
    for text, cause in (({"pool_type": "last"}, "pool_type"), ({"heads": 3}, "heads")):
        write_config(checkpoint.parent, text)
        assert cause in refusal(checkpoint.parent)
    write_config(checkpoint.parent)
    save_file({key: value for key, value in load_file(checkpoint).items() if key != "text_projection"}, tmp_path / "w")
    (tmp_path / "w").replace(checkpoint)
    assert "text_projection" in refusal(checkpoint.parent)
    checkpoint.write_bytes(b"cut")
    assert str(checkpoint) in refusal(checkpoint.parent)


def test_a_plugins_model_keeps_the_config_of_transformers(tmp_path):
    files = [tmp_path / "model.safetensors", tmp_path / "config.json"]
    for file in files:
        file.touch()
    assert list(method_files("own", "teacher", str(tmp_path), ["model.safetensors"]).values()) == files

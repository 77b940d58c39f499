import copy
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPModel

from drbench.errors import InputError
from drbench_methods import Task
from drbench_methods.clipdr import KERNEL, ClipDr, Smoothing, clipdr_loss
from support import assert_golden, f64, features_of, golden, plan, train_here

LAPTOP = {"profile": "laptop"}


@pytest.fixture(scope="module")
def clip():
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = {**tower, "patch_size": 16}
    return CLIPModel(
        CLIPConfig(text_config=tower, vision_config=vision, projection_dim=12, logit_scale_init_value=4.6)
    ).eval()


@pytest.fixture
def checkpoint(clip, tmp_path):
    clip.save_pretrained(tmp_path / "clip")
    return tmp_path / "clip" / "model.safetensors"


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


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_the_loaded_tower_equals_clip_on_the_padded_sentence(clip, checkpoint, file):
    if file.endswith(".bin"):  # as older releases of transformers wrote it, which is how the hub has CLIP
        position_ids = {"text_model.embeddings.position_ids": torch.arange(77)[None]}
        torch.save({**load_file(checkpoint), **position_ids}, checkpoint.with_name(file))
        checkpoint.unlink()
    tower = ClipDr(Task(8, 5, weights={"text_weights": checkpoint.with_name(file)})).tower
    words = torch.randint(1000, (5, 11))
    sentence = torch.cat([torch.full((5, 1), 49406), words, torch.tensor([269, 49407] + [0] * 63).expand(5, -1)], dim=1)
    expected = clip.text_projection(clip.text_model(input_ids=sentence).pooler_output)
    torch.testing.assert_close(tower(clip.text_model.embeddings.token_embedding(words)), expected)
    assert tower.logit_scale.exp().item() == pytest.approx(99.5, abs=0.1)


def test_clips_own_image_tower_keeps_its_projection(clip, checkpoint):
    def build(backbone):
        return ClipDr(Task(16, 5, backbone=backbone, weights={"text_weights": checkpoint}))

    project = build("timm:vit_base_patch16_clip_quickgelu_224.openai").project
    assert torch.equal(project.weight, clip.visual_projection.weight) and project.weight.requires_grad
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
    assert "must be a folder that holds config.json and model.safetensors" in refusal(tmp_path)
    save_file(
        {key: value for key, value in load_file(checkpoint).items() if key != "text_projection.weight"}, tmp_path / "w"
    )
    (tmp_path / "w").replace(checkpoint)
    assert "such as text_projection.weight" in refusal(checkpoint.parent)
    checkpoint.write_bytes(b"cut")
    assert "not a whole CLIP checkpoint" in refusal(checkpoint.parent)
